"""Copies of the chosen experts' weights."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["gather"]


@checking_memory
def gather(w13: Tensor, w2: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    return kernels.gather_weights(w13, ids.flatten()), kernels.gather_weights(w2, ids.flatten())
