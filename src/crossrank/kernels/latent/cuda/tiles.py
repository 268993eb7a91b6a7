"""Tile sizes for rows of 512 + 64. In 16 bits 32 places take 36 KiB, and so do 32 queries.

Invariant decode takes the tiles of prefill, whose `places` must never depend on the heads or the batch.
"""

import torch

from crossrank.kernels.attention.cuda.tiles import Tiles
from crossrank.toolchain.cuda.cards import Limits


def for_decode(num_heads: int, dtype: torch.dtype, limits: Limits) -> Tiles:
    """Few heads are bound by memory: with two programs on a multiprocessor, one's loads pass the other's softmax."""
    if dtype == torch.float32 or num_heads > 32:
        return for_prefill(dtype, limits)
    return Tiles(16, 32, 4, 3, 2 if limits.has_large_shared_memory else 1)


def for_prefill(dtype: torch.dtype, limits: Limits) -> Tiles:
    """The sums of 64 rows fill half the registers of 8 warps. On Blackwell that tile needs 281 KiB."""
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 1)
    if limits.has_large_shared_memory and limits.capability == 90:
        return Tiles(64, 64, 8, 2)
    return Tiles(32, 32, 8, 2)
