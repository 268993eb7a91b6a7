"""Pages of every layer to a staging buffer and back: staging[r, layer, K or V] ↔ layers[layer][K or V, ids[r]].

An id that is no page sets the integer flag `err`, without a wait for the device; that row is then left alone.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["check_error", "pack", "scatter"]


@checking_memory
def pack(layers: Sequence[Tensor], ids: Tensor, staging: Tensor, err: Tensor, count: int) -> None:
    caches, pages, rows = _prepare(layers, ids, staging, err, count)
    packed = kernels.pack_pages(caches, pages.clamp(min=0))
    torch.where((pages >= 0).view(-1, *[1] * (rows.ndim - 1)), packed, rows, out=rows)


@checking_memory
def scatter(staging: Tensor, ids: Tensor, layers: Sequence[Tensor], err: Tensor, count: int) -> None:
    caches, pages, rows = _prepare(layers, ids, staging, err, count)
    kernels.unpack_pages(rows, caches, pages)


@checking_memory
def check_error(err: Tensor) -> None:
    """Wait for the device, and raise if the flag is set. The caller clears it."""
    if err.any():
        raise RuntimeError("a page id of the transfer was out of range")


def _prepare(
    layers: Sequence[Tensor], ids: Tensor, staging: Tensor, err: Tensor, count: int
) -> tuple[list[Tensor], Tensor, Tensor]:
    """Each layer's K and V, the ids with -1 for a bad one, and the rows of staging as [count, caches, *page]."""
    if not 0 <= count <= min(len(ids), len(staging)):
        raise ValueError(f"can't move {count} pages with {len(ids)} ids and {len(staging)} rows of staging")
    caches = [cache for layer in layers for cache in layer]
    if not caches or staging.shape[1:].numel() != len(caches) * caches[0].shape[1:].numel():
        raise ValueError(f"a row of staging {list(staging.shape)} must hold a page of K and of V for every layer")
    bad = (ids[:count] < 0) | (ids[:count] >= len(caches[0]))
    err.masked_fill_(bad.any(), 1)
    return caches, ids[:count].masked_fill(bad, -1), staging[:count].view(count, len(caches), *caches[0].shape[1:])
