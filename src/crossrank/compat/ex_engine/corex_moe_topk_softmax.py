"""The softmax router."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["moe_topk_softmax"]


@checking_memory
def moe_topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    """float32 weights and int32 ids."""
    return kernels.router_topk(logits, top_k, renormalize=renormalize)
