"""The end of a gated RMS norm whose inverse root mean square the caller has computed."""

import torch
from torch import Tensor

from crossrank.checks import checking_memory

__all__ = ["apply_inverse"]


@checking_memory
def apply_inverse(x: Tensor, gate: Tensor, weight: Tensor, inverse: Tensor) -> Tensor:
    """x · inverse · weight · silu(gate), in the gate's dtype, with one inverse for each row."""
    normed = x * inverse.reshape(*x.shape[:-1], 1)
    return (normed * weight.float() * torch.nn.functional.silu(gate.float())).to(gate.dtype)
