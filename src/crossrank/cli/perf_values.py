"""The values of `crossrank perf`'s flags, in the forms that nccl-tests takes."""

import argparse
import math
import re
from collections.abc import Callable
from fractions import Fraction

from crossrank.bench.perf.variables import c_integer
from crossrank.numerics.formats import OPS
from crossrank.runtime.group import LONGEST_TIMEOUT

# Of a unit only the first letter counts, so 1K, 1KB and 1KiB are the same.
_SIZE = re.compile(r"\+?(?:0X([\dA-F]+)|((?:\d+\.?\d*|\.\d+)(?:E[+-]?\d{1,2})?)) *(?:([KMG])[A-Z]*|B)?")


def size(text: str) -> int:
    if not (match := _SIZE.fullmatch(text.strip().upper())):
        raise argparse.ArgumentTypeError(f"{text!r} isn't a size such as 512, 4K, 1.5MB or 1G")
    number = int(match[1], 16) if match[1] else Fraction(match[2])
    if (num_bytes := math.floor(number * 1024 ** [None, "K", "M", "G"].index(match[3]))) >= 1 << 62:
        raise argparse.ArgumentTypeError(f"{text!r} is more than any memory holds")
    return num_bytes


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if (number := c_integer(text)) is None or number < least:
            raise argparse.ArgumentTypeError(f"{text!r} isn't a whole number of at least {least}")
        return number

    return parse


def root(text: str) -> int | None:
    return None if text in ("all", "-1") else at_least(0)(text)


def op(text: str) -> str:
    if text == "mulsum":
        raise argparse.ArgumentTypeError(f"nccl-tests' mulsum isn't supported; the reductions are {', '.join(OPS)}")
    return text


def timeout(text: str) -> float:
    """nccl-tests takes 0 for no limit, and here the longest is over eleven days."""
    seconds = float(text) if (whole := c_integer(text)) is None else whole
    if math.isnan(seconds):
        raise argparse.ArgumentTypeError(f"{text!r} isn't a number of seconds")
    return min(seconds, LONGEST_TIMEOUT) if seconds > 0 else LONGEST_TIMEOUT
