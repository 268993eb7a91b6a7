"""What a call across islands does by itself on a GPU."""

import functools
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from crossrank.collectives.calls import AllReduce, Exchange
from crossrank.collectives.cuda import blank_of
from crossrank.collectives.cuda.tiles import blank_out
from crossrank.numerics.fold.cuda import BLOCK, fold_block
from crossrank.numerics.formats import Rule
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import elements
from crossrank.runtime.island import Island
from crossrank.toolchain.cuda.launch import Launch
from crossrank.toolchain.cuda.sizes import cdiv

_BITS = {1: tl.uint8, 2: tl.int16, 4: tl.int32, 8: tl.int64}
_SPOILING_BLOCKS = 2


def prepare_fold(
    island: Island, rule: Rule, num_terms: int, count: int, divisor: int
) -> Callable[[int, tuple[int, ...]], None]:
    link: Any = island.link
    constants = {"RULE": rule.code, "SRC": _BITS[rule.src.itemsize], "DST": _BITS[rule.dst.itemsize], "BLOCK": BLOCK}
    launches = [Launch(_fold, cdiv(count, BLOCK), 4, ALIGNED=aligned, **constants) for aligned in (False, True)]

    def run(dst: int, srcs: tuple[int, ...]) -> None:
        link.run(launches[functools.reduce(int.__or__, srcs, dst | count) & 15 == 0], 0, dst, srcs, count, divisor)

    return run


def prepare_spoiling(island: Island, call: AllReduce | Exchange) -> Callable[[int, int], None]:
    """The last launch of a call, which blanks its output if any of the others has failed."""
    link: Any = island.link
    launch, blank = Launch(_spoil, _SPOILING_BLOCKS, 4), blank_of(call.dtype, call.rule)
    return lambda dst, nbytes: link.run(launch, 0, dst, nbytes, blank) if nbytes else None


@triton.jit
def _fold(
    link, signature, dst, srcs, count, divisor,
    RULE: tl.constexpr, SRC: tl.constexpr, DST: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    src_ptrs = ()
    for term in tl.static_range(len(srcs)):
        src_ptrs += (elements(srcs[term], SRC, ALIGNED),)  # type: ignore[assignment]
    fold_block(src_ptrs, elements(dst, DST, ALIGNED), (count >> 4) * 16 if ALIGNED else count, divisor, RULE, BLOCK)


@triton.jit
def _spoil(link, signature, dst, nbytes, blank):
    if not signals.attach(link, signature).alive:
        blank_out(dst, nbytes, blank, 1, 1, 512)
