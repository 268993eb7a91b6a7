"""The two ends of a head's RMS norm; between them the caller computes the inverse root mean square."""

import torch
from torch import Tensor

from crossrank.checks import checking_memory

__all__ = ["apply_inverse", "prepare"]


@checking_memory
def prepare(x: Tensor) -> tuple[Tensor, Tensor]:
    """x in float32, and its squares."""
    wide = x.to(torch.float32, copy=True)
    return wide, wide.square()


@checking_memory
def apply_inverse(x: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """x · inverse · (1 + weight), in the weight's dtype, with one inverse for each row."""
    return (x * inverse.reshape(*x.shape[:-1], 1) * (1 + weight.float())).to(weight.dtype)
