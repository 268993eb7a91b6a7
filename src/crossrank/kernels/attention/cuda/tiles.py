"""Tile sizes, measured on an H200. Cards with less shared memory get the nearest tiles that fit.

Of all these numbers only `places` changes an invariant result, so invariant prefill takes decode's.
"""

from typing import NamedTuple

import torch

from crossrank.toolchain.cuda.cards import Limits


class Tiles(NamedTuple):
    rows: int  # of (token, query head) pairs that share a KV head
    places: int  # of the context, in each step
    num_warps: int
    num_stages: int
    resident: int = 1  # programs that a multiprocessor holds at once


def for_decode(block_d: int, dtype: torch.dtype, limits: Limits) -> Tiles:
    # From 128 dimensions on, a stage of keys and values takes 32 KiB.
    resident = 2 if block_d < 128 or limits.shared_memory >= 160 << 10 else 1
    if dtype == torch.float32:
        return Tiles(16, 16, 8, 2, resident if block_d > 128 else 2)
    return Tiles(16, 32 if block_d > 128 else 64, 4, 4 if limits.has_large_shared_memory else 3, resident)


def for_prefill(block_d: int, dtype: torch.dtype, limits: Limits) -> Tiles:
    if dtype == torch.float32:
        return Tiles(32, 16, 8, 2)
    if limits.has_large_shared_memory:
        return Tiles(128, 64, 8, 2 if block_d > 128 else 3)
    if block_d > 128:
        return Tiles(64, 32, 4, 2)
    return Tiles(128, 64, 8, 2 if block_d == 128 else 3)


def for_invariant_prefill(block_d: int, dtype: torch.dtype, limits: Limits) -> Tiles:
    """A program holds two sets of sums, for which 128 rows of 256 dimensions would leave no registers."""
    tile = for_prefill(block_d, dtype, limits)
    if block_d > 128 and dtype != torch.float32:
        tile = Tiles(64, 32, 8, 3 if limits.has_large_shared_memory else 2)
    return tile._replace(places=for_decode(block_d, dtype, limits).places)
