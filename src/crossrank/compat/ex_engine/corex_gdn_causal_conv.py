"""One step of the delta rule's convolution."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["causal_conv_update"]


@checking_memory
def causal_conv_update(state: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """x and the result are [B, C, 1]. state [B, C, 3] is shifted in place, and may be float32 whatever x is."""
    return kernels.causal_conv_step(x.squeeze(-1).to(state.dtype), weight, state).to(x.dtype)[..., None]
