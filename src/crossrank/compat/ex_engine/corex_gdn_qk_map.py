"""Key heads shared out among value heads."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["qk_map"]


@checking_memory
def qk_map(q: Tensor, k: Tensor, num_value_heads: int) -> Tensor:
    """float32 [2, B, value heads, K]: q / √K, then k."""
    return kernels.qk_map(q, k, num_value_heads)
