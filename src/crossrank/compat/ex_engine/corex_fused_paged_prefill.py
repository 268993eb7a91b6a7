"""Causal attention of one sequence's new tokens over its cached context and themselves."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory
from crossrank.compat.ex_engine._head_major import dense_context

__all__ = ["forward"]


@checking_memory
def forward(
    q: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    table: Tensor,
    context_len: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output, shaped like q [T, heads, D], and the float32 log-sum-exp [T, heads]. The caches aren't written."""
    if not len(q) == len(k_new) == len(v_new):
        raise ValueError(f"q, k_new and v_new must hold the same tokens, not {len(q)}, {len(k_new)} and {len(v_new)}")
    context = dense_context(k_cache, v_cache, table, context_len)
    length, page_size = context_len + len(q), v_cache.shape[3]
    num_pages = length // page_size + 1
    k, v = (
        torch.cat([old, new, new.new_zeros(num_pages * page_size - length, *new.shape[1:])]).unflatten(
            0, (-1, page_size)
        )
        for old, new in zip(context, (k_new, v_new), strict=True)
    )
    pages = torch.arange(num_pages, dtype=torch.int32, device=q.device)
    lengths, starts = pages.new_tensor([length]), pages.new_tensor([0, len(q)])
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    return kernels.paged_prefill(q, k, v, pages[None], lengths, starts, scale=scale, lse=lse), lse
