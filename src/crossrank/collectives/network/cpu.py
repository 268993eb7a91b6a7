"""What a call across islands does by itself on the CPU."""

import ctypes
from collections.abc import Callable

from crossrank.collectives.calls import AllReduce, Exchange
from crossrank.numerics.fold.cpu import function_for
from crossrank.numerics.formats import Rule
from crossrank.runtime.island import Island


def prepare_fold(
    island: Island, rule: Rule, num_terms: int, count: int, divisor: int
) -> Callable[[int, tuple[int, ...]], None]:
    fold, terms = function_for(rule), (ctypes.c_int64 * num_terms)()

    def run(dst: int, srcs: tuple[int, ...]) -> None:
        terms[:] = srcs
        fold(dst, ctypes.addressof(terms), num_terms, count, divisor)

    return run


def prepare_spoiling(island: Island, call: AllReduce | Exchange) -> Callable[[int, int], None]:
    """A call that fails raises by itself."""
    return lambda dst, nbytes: None
