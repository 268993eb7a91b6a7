"""The delta rule's gates."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["beta_decay"]


@checking_memory
def beta_decay(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """float32 [2, B, value heads]: β, then α."""
    return kernels.delta_gates(b, a, a_log, dt_bias)
