"""Kernels take related arguments as tuples, and machine code takes them one by one."""

from collections.abc import Sequence
from typing import Any


def flatten(arguments: Sequence[Any]) -> list[Any]:
    flat: list[Any] = []
    for argument in arguments:
        if isinstance(argument, tuple):
            flat += flatten(argument)
        else:
            flat.append(argument)
    return flat
