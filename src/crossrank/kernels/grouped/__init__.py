"""One matrix product for each expert, with row counts that stay on the device."""

import torch
from torch import Tensor

from crossrank.checks import FLOATS, INTEGERS, as_int32, check, check_apart, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.gating import Activation, gating_of
from crossrank.kernels.grouped import reference
from crossrank.kernels.weight import Weight, check_weight, operand

_grouped_matmul = kernel(reference.grouped_matmul, "out")


def grouped_matmul(
    x: Tensor,
    weight: Tensor | Weight,
    sizes: Tensor,
    *,
    offsets: Tensor | None = None,
    scales: Tensor | None = None,
    swiglu: bool = False,
    out: Tensor | None = None,
    bias: Tensor | None = None,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    """Multiply the `sizes[e]` rows of expert e by weight[e]ᵀ, for weight [E, N, K]. No other row is written.

    x is [E, capacity, K], as low-latency dispatch gives it, or [rows, K] in expert order. There each expert's rows
    follow the previous one's, or start at `offsets[e]` (an entry after the last expert's is ignored).
    x may be float8_e4m3fn, with float32 `scales` [..., ⌈K / 128⌉]; with a Weight the result is then bfloat16,
    or like `out`. `bias` [E, N] is added to the product.
    With `swiglu`, the result is silu of the product's first half times its second half, N / 2 wide. An
    `activation` implies it, and sets its alpha, limit and up_offset. `invariant` is as for `linear`.
    """
    num_experts, width, depth = check_weight("weight", weight, (None, None, None))
    dtypes = FLOATS if isinstance(weight, Weight) else (weight.dtype,)
    shape = check("x", x, None, (*dtypes, torch.float8_e4m3fn))
    dtype = (
        x.dtype if x.dtype in dtypes else out.dtype if isinstance(out, Tensor) and out.dtype in dtypes else dtypes[0]
    )
    gating = gating_of(activation) if swiglu or activation is not None else ()
    if bias is not None:
        check("bias", bias, (num_experts, width), (dtype,))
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
    if gating and width % 2:
        raise ValueError(f"with swiglu each expert's weight holds two halves, so N must be even, not {width}")
    check_apart(out, "x", x)
    out = output(out, x, (*shape[:-1], width // 2 if gating else width), dtype)
    if out.numel() and num_experts:
        _grouped_matmul(x, operand(weight), as_int32(sizes), offsets, scales, bias, gating, bool(invariant), out)
    return out
