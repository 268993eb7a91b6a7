"""Rearrangements of two vectors."""

from collections.abc import Callable
from typing import Any

from numba.extending import intrinsic

from crossrank.numerics.pointers import lowering
from crossrank.toolchain.cpu.simd import LANES, lanes_type, shuffle
from crossrank.toolchain.cpu.vectors import F32, I32, Vector


def _binary(emit: Callable[[Vector, Vector], Vector]) -> Any:
    return intrinsic(lambda typing_context, a, b: (lanes_type(a, b), lowering(emit)))


def _picking(lanes: list[int]) -> Any:
    return _binary(lambda a, b: shuffle(a, b, lanes))


_ZIPPED = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]

evens, odds = _picking(list(range(0, 2 * LANES, 2))), _picking(list(range(1, 2 * LANES, 2)))
zip_low, zip_high = _picking(_ZIPPED[:LANES]), _picking(_ZIPPED[LANES:])
# Words of two bfloat16, from values that were read as such.
paired_words = _binary(lambda a, b: (a.bitcast(I32) >> 16 | b.bitcast(I32)).bitcast(F32))
