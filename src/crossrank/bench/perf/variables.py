"""nccl-tests' environment variables. They are NCCL's, so a value that makes no sense is warned of and left out."""

import math
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

_Value = TypeVar("_Value")

_PREFIX = "NCCL_TESTS_"
_BY_WORD = {"AND": operator.and_, "OR": operator.or_, "MOD": operator.mod, "DIV": operator.floordiv}
_BY_SIGN = dict(zip("&|%/", _BY_WORD, strict=True))


@dataclass(frozen=True)
class Split:
    """Ranks of one color form a group, and the groups run side by side."""

    operation: str
    operand: int

    def color(self, rank: int) -> int:
        return int(_BY_WORD[self.operation](rank, self.operand))


@dataclass(frozen=True)
class Variables:
    split: Split | None
    least_bandwidth: float | None
    gpu: int | None


def read(warn: Callable[[str], None]) -> Variables:
    values = {name.removeprefix(_PREFIX): text for name, text in os.environ.items() if name.startswith(_PREFIX)}

    def take(name: str, parse: Callable[[str], _Value]) -> _Value | None:
        if text := values.pop(name, "").strip():
            try:
                return parse(text)
            except ValueError:
                warn(f"{_PREFIX}{name}={text} can't be read, and is ignored")
        return None

    split = take("SPLIT_MASK", lambda text: Split("AND", int(text, 16))) or take("SPLIT", _split)
    least_bandwidth, gpu = take("MIN_BW", _finite), take("DEVICE", int)
    for name in sorted(values):
        warn(f"{_PREFIX}{name} is ignored")
    return Variables(split, None if least_bandwidth == -1 else least_bandwidth, None if gpu == -1 else gpu)


def c_integer(text: str) -> int | None:
    """A whole number as C writes it: 16, 0x10 or 020."""
    try:
        return int(text, 8 if re.fullmatch(r"0[0-7]+", text) else 10 if text.isdecimal() else 0)
    except ValueError:
        return None


def _split(text: str) -> Split:
    match = re.fullmatch(r"(AND|OR|MOD|DIV|[&|%/])\s*(\w+)", text.upper())
    if not match or (operand := c_integer(match[2])) is None:
        raise ValueError(text)
    split = Split(_BY_SIGN.get(match[1], match[1]), operand)
    if not operand and split.operation in ("MOD", "DIV"):
        raise ValueError(text)
    return split


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
