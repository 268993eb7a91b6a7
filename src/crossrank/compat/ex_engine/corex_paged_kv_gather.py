"""One sequence's pages, made dense."""

from torch import Tensor

from crossrank.checks import checking_memory
from crossrank.compat.ex_engine._head_major import dense_context

__all__ = ["gather"]


@checking_memory
def gather(k_cache: Tensor, v_cache: Tensor, table: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """float32 keys [KV heads, D, length] and values [KV heads, length, D]."""
    k, v = dense_context(k_cache, v_cache, table, length)
    return k.permute(1, 2, 0).float().contiguous(), v.transpose(0, 1).float().contiguous()
