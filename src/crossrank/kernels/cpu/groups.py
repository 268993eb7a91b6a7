"""What the CPU's products share: which rows belong to each expert, and what is done to their sums."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows
from crossrank.numerics.pointers import int32s, load, store, tagged
from crossrank.toolchain.cpu import simd
from crossrank.toolchain.cpu.jit import jit


class Groups(NamedTuple):
    """Addresses of int32 arrays. Without `sizes`, all rows form one group."""

    num_rows: int  # in all, or of each expert if `padded`
    sizes: int = 0
    offsets: int = 0
    padded: int = 0


@jit
def group_rows(groups: Groups, expert: int, position: int) -> tuple[int, int, int]:
    """An expert's first row, its end, and the `position` to pass for the next expert. The first one's is 0."""
    num_rows, sizes, offsets, padded = groups
    size = max(int32s(sizes)[expert], 0) if sizes else num_rows
    start = int32s(offsets)[expert] if offsets else 0 if padded else position
    return max(start, 0), max(min(start + size, num_rows), start, 0), position + size


class Gating(NamedTuple):
    """SwiGLU's numbers. With an `alpha` of 0 there is none."""

    alpha: float
    limit: float
    up_offset: float

    @staticmethod
    def of(numbers: Sequence[float]) -> "Gating":
        return Gating(*numbers) if numbers else Gating(0.0, math.inf, 0.0)


def bias_rows(bias: Tensor | None) -> Rows:
    """Of [N] or [E, N]."""
    return Rows(tagged(bias), bias.stride(0) if bias is not None and bias.ndim == 2 else 0)


@jit(forceinline=True)
def finish(out: Any, left: Any, right: Any, bias: Any, column: int, half: int, height: int, gating: Gating) -> None:
    """Store the sums of 16 weight rows from `column` on, and of those `half` rows later: gate and up, under SwiGLU."""
    alpha, limit, up_offset = gating
    if bias:
        left, right = left + load(bias, column, half), right + load(bias, half + column, height)
    if alpha == 0:
        store(out, half + column, height, right)
    else:
        if limit < math.inf:
            left = simd.where(limit < left, limit, left)
            right = simd.maximum(simd.where(limit < right, limit, right), -limit)
        if up_offset != 0:
            right = right + up_offset
        left = (simd.silu(left) if alpha == 1 else left * simd.sigmoid(left * alpha)) * right
    store(out, column, half, left)
