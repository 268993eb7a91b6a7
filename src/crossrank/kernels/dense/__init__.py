"""Dense layers: few tokens stream the weight once through our own kernels, many go to BLAS."""

import torch
from torch import Tensor

from crossrank.checks import check, check_apart, output, row_views
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.dense import reference
from crossrank.kernels.weight import Weight, check_weight, operand

_linear = kernel(reference.linear, "out")


def linear(
    x: Tensor,
    weight: Tensor | Weight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    invariant: bool = False,
) -> Tensor:
    """x · weightᵀ + bias, for x [..., K] and weight [N, K]. `out_dtype=torch.float32` keeps the sums unrounded.

    If `invariant`, an element's bits depend only on its row of x and its row of the weight.
    """
    shape, dtype = check("x", x, None), x.dtype
    width = check_weight("weight", weight, (None, shape[-1]), (dtype,))[0]
    if bias is not None:
        check("bias", bias, (width,), (dtype,))
    if out_dtype not in (None, dtype, torch.float32):
        raise TypeError(f"out_dtype must be x's dtype or torch.float32, not {out_dtype}")
    check_apart(out, "x", x)
    out = output(out, x, (*shape[:-1], width), out_dtype or dtype)
    for rows, out_rows in row_views(2, x, out):
        _linear(rows, operand(weight), bias, bool(invariant), out_rows)
    return out
