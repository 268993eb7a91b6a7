"""Rows widened to float32 with each vector's lanes mixed, in the order that is cheapest for their dtype.

A sum of products doesn't mind the order as long as its two rows share it. A word of two bfloat16 gives one by a shift
and the other by a mask, so without AVX-512 a vector is its even elements and then its odd ones.
"""

from typing import Any

from numba import types
from numba.extending import intrinsic

from crossrank.numerics.formats import BFLOAT16
from crossrank.numerics.pointers import Place, lowering, widening
from crossrank.toolchain.cpu.loops import steps
from crossrank.toolchain.cpu.simd import HAS_AVX512, LANES, shuffle
from crossrank.toolchain.cpu.vectors import F32, I32, Vector

_HALF = LANES // 2


def is_mixed(row: Place) -> bool:
    return row.known is BFLOAT16 and not HAS_AVX512


def read(row: Place, count: Any) -> Vector:
    """For intrinsics: as `Place.read`, from a resolved place."""
    if not is_mixed(row):
        return row.read(count=count)
    if count is not None:
        values = row.read(count=count)
        return shuffle(values, values, [*range(0, LANES, 2), *range(1, LANES, 2)])
    words = row.words().read(_HALF).bitcast(I32)
    return shuffle(words << 16, words & -0x10000, list(range(LANES))).bitcast(F32)


widen = widening(read)


@intrinsic
def put_in_order(typing_context: Any, row: Any, src: Any, count: Any) -> Any:
    """Undo the mixing in the whole vectors of a float32 row that was computed from rows like `src`."""

    def emit(row: Place, src: Place, count: Any) -> None:
        if is_mixed(src):
            with steps(row.builder, count, LANES) as i:
                values = (row + i).read()
                (row + i).write(shuffle(values, values, [lane // 2 + lane % 2 * _HALF for lane in range(LANES)]))

    return types.none(row, src, count), lowering(lambda row, src, count: src.resolved(lambda p: emit(row, p, count)))
