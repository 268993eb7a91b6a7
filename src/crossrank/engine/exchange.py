"""Small values that the engine's ranks tell each other."""

from typing import Any

import torch

from crossrank.collectives import all_gather
from crossrank.runtime.group import Group


def gather(group: Group, value: Any, call: str) -> list[Any]:
    """Collective: every rank's value, which JSON must be able to hold."""
    return group.internals.turn.run(group.internals.gather, value, call)


def exchange(group: Group, number: int) -> list[int]:
    """Collective: every rank's number, on the host."""
    if group.size == 1:
        return [number]
    numbers = all_gather(torch.tensor([number], device=group.device), group).tolist()
    group.check()
    return numbers


def exchange_on_host(group: Group, number: int) -> list[int]:
    """The same among local ranks, without waiting for the work that is queued on a GPU."""
    if group.size == 1 or group.device.type == "cpu":
        return exchange(group, number)
    with group.internals.health.guard(call := "a step of the LLM"):
        return group.internals.control.gather(number, call)
