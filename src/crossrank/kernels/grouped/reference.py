"""The definition. x is [rows, K] or [E, capacity, K]; weight is [E, N, K]; sizes and offsets are int32 [E]."""

from collections.abc import Sequence

from torch import Tensor

from crossrank.kernels.gating import apply_gating
from crossrank.kernels.weight.storage import Storage

SCALE_GROUP = 128


def grouped_matmul(
    x: Tensor, weight: Tensor | Storage, sizes: Tensor, offsets: Tensor | None, scales: Tensor | None,
    bias: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    """Rows that would lie outside x are left out. FP8 rows are rounded to out's dtype once scaled, or later."""
    values, matrices = x.float(), weight.float()
    if scales is not None:
        values = values * scales.repeat_interleave(SCALE_GROUP, -1)[..., : x.shape[-1]]
    sizes = sizes.clamp(min=0)
    starts = sizes.cumsum(0) - sizes if offsets is None else offsets
    for expert, (start, size) in enumerate(zip(starts.tolist(), sizes.tolist(), strict=True)):
        rows = (expert, slice(size)) if x.ndim == 3 else slice(max(start, 0), max(start + size, 0))
        product = values[rows] @ matrices[expert].T + (0 if bias is None else bias[expert].float())
        out[rows] = apply_gating(product, gating) if gating else product
