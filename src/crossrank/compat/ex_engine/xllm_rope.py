"""Rotary embedding."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["rotary_embedding"]


@checking_memory
def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor, head_size: int, cos_sin: Tensor, is_neox: bool = True
) -> None:
    """In place. After the dimensions of `positions`, q and k are [heads · head_size] or [heads, head_size]."""
    kernels.rotary_embedding(
        positions.flatten(), _by_head(q, positions, head_size), _by_head(k, positions, head_size), cos_sin, neox=is_neox
    )


def _by_head(x: Tensor, positions: Tensor, head_size: int) -> Tensor:
    width = x.shape[positions.ndim :].numel()
    if head_size < 1 or width % head_size or x.shape[: positions.ndim] != positions.shape:
        raise ValueError(f"{list(x.shape)} isn't heads of {head_size} for positions {list(positions.shape)}")
    return x.view(positions.numel(), width // head_size, head_size)
