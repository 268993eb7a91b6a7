"""Routing, sorting and combining."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["moe_combine_result", "moe_compute_index", "moe_fused_topk"]


@checking_memory
def moe_fused_topk(
    logits: Tensor, top_k: int, renormalize: bool = True, bias: Tensor | None = None, scoring: str = "softmax"
) -> tuple[Tensor, Tensor]:
    """float32 weights and int32 ids."""
    return kernels.router_topk(logits, top_k, scoring=scoring, renormalize=renormalize, bias=bias)


@checking_memory
def moe_compute_index(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Slot to row and row to slot, both flat, and each expert's number of rows."""
    return kernels.expert_index(ids.flatten(), num_experts)


@checking_memory
def moe_combine_result(rows: Tensor, weights: Tensor, num_tokens: int, top_k: int) -> Tensor:
    """Each token's weighted sum of its `top_k` consecutive rows."""
    if weights.numel() != num_tokens * top_k:
        raise ValueError(f"{weights.numel()} weights aren't {top_k} for each of {num_tokens} tokens")
    return kernels.combine_rows(rows.flatten(0, -2), None, weights.float().reshape(num_tokens, top_k))
