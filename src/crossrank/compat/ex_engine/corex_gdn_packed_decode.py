"""One step of the gated delta rule."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["packed_decode"]


@checking_memory
def packed_decode(state: Tensor, mixed_qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
    """Updates state [B, value heads, K, V] in place, and returns float32 [B, value heads, V]."""
    out = state.new_empty(len(mixed_qkv), *state.shape[1::2])
    return kernels.delta_rule_step(mixed_qkv, b, a, a_log, dt_bias, state, out=out)
