"""One token's product with a model's weight, joined with any norm before it. It is private, and only for GPUs.

A launch costs such a step about as much as reading 5 MB, so this does in one what `add_rms_norm` and `linear` do in
two. Those define it, roundings included. It reads the weights before the kernels ahead of it have ended, so none of
those may write them.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.weight import Weight, operand
from crossrank.toolchain import target

_LONGEST_ROW = 8192  # a program holds whole rows


class AddedNorm(NamedTuple):
    """Before the product: the RMS norm of x + residual. Every program reads `residual`, so the sum goes to `total`."""

    residual: Tensor
    weight: Tensor
    eps: float
    offset: float
    total: Tensor
    normed: Tensor


def can_project(x: Tensor, weight: Tensor | Weight, invariant: bool = False) -> bool:
    if not (target.uses_triton(x.device) and isinstance(weight, Tensor) and weight.numel()):
        return False
    if not (x.shape == (1, weight.shape[1]) and x.shape[1] <= _LONGEST_ROW and x.stride(1) == weight.stride(1) == 1):
        return False
    return not invariant or target.implementation(__name__, x.device).fits_in_order(weight)


def project(
    x: Tensor,
    weight: Tensor | Weight,
    bias: Tensor | None = None,
    *,
    norm: AddedNorm | None = None,
    upcoming: Tensor | Weight | None = None,
    out_dtype: torch.dtype | None = None,
    invariant: bool = False,
) -> Tensor:
    """norm(x) · weightᵀ + bias. Part of an `upcoming` weight is brought into L2, while small kernels run."""
    if not can_project(x, weight, invariant):
        raise ValueError("project takes one token on a GPU, and a plain weight whose rows its programs can hold")
    height = len(weight)
    out = x.new_empty(1, height + -height % 16, dtype=out_dtype)[:, :height]  # else its readers' loads are scalar
    if isinstance(upcoming, Weight):
        upcoming = stored if isinstance(stored := operand(upcoming), Tensor) else stored.codes.data
    with torch.cuda.device_of(x):
        target.implementation(__name__, x.device).project(x, weight, bias, norm, upcoming, invariant, out)
    return out
