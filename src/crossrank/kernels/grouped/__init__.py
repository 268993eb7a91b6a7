"""One matrix product for each expert, with row counts that stay on the device."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check, check_apart, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.grouped import reference

_grouped_matmul = kernel(reference.grouped_matmul, "out")


def grouped_matmul(
    x: Tensor,
    weight: Tensor,
    sizes: Tensor,
    *,
    offsets: Tensor | None = None,
    scales: Tensor | None = None,
    swiglu: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Multiply the `sizes[e]` rows of expert e by weight[e]ᵀ, for weight [E, N, K]. No other row is written.

    x is [E, capacity, K], as low-latency dispatch gives it, or [rows, K] in expert order. There each expert's rows
    follow the previous one's, or start at `offsets[e]` (an entry after the last expert's is ignored).
    x may be float8_e4m3fn, with float32 `scales` [..., ⌈K / 128⌉].
    With `swiglu`, the result is silu of the product's first half times its second half, N / 2 wide.
    """
    num_experts, width, depth = check("weight", weight, (None, None, None))
    shape = check("x", x, None, (weight.dtype, torch.float8_e4m3fn))
    check("x", x, (num_experts, None, depth) if x.ndim == 3 else (None, depth), (x.dtype,))
    check("sizes", sizes, (num_experts,), INTEGERS)
    if offsets is not None:
        if x.ndim == 3:
            raise ValueError("offsets go with x [rows, K], not with the padded layout")
        if check("offsets", offsets, (None,), INTEGERS)[0] not in (num_experts, num_experts + 1):
            raise ValueError(f"offsets must have {num_experts} or {num_experts + 1} entries, not {len(offsets)}")
        offsets = as_int32(offsets[:num_experts])
    if (scales is None) == (x.dtype == torch.float8_e4m3fn):
        raise ValueError(f"scales go with float8_e4m3fn rows, and only with them; x is {x.dtype}")
    if scales is not None:
        check("scales", scales, (*shape[:-1], -(-depth // reference.SCALE_GROUP)), (torch.float32,))
    if swiglu and width % 2:
        raise ValueError(f"with swiglu each expert's weight holds two halves, so N must be even, not {width}")
    check_apart(out, "x", x)
    out = output(out, x, (*shape[:-1], width // 2 if swiglu else width), weight.dtype)
    if out.numel() and num_experts:
        _grouped_matmul(x, weight, as_int32(sizes), offsets, scales, bool(swiglu), out)
    return out
