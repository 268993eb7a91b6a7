"""Tile sizes, measured on an H200. Cards with less shared memory get the nearest tiles that fit."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from crossrank.toolchain import target
from crossrank.toolchain.cuda.cards import Limits
from crossrank.toolchain.cuda.jit import Constants

PREFETCHING = 1024  # programs of a step that ask for their state early: those that start before the kernel ahead ends


@dataclass(frozen=True, repr=False)
class Form(Constants):
    """The heads' shape, and the block of a state that one program holds."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    block_k: int
    block_v: int


class Chunks(NamedTuple):
    tokens: int
    keys: int
    values: int  # columns of the state in one program
    num_warps: int
    num_stages: int


def for_step(block_k: int) -> tuple[int, int]:
    """Columns of the state in one program, and its warps."""
    return max(4, min(32, 4096 // block_k)), 2


def for_walk(one_token: bool) -> int:
    """Columns of the state in one warp. One token is bound by memory, and a prompt by how many warps share it.

    These are estimates, not measurements. The interpreter's time goes by the number of programs.
    """
    return (16 if one_token else 8) * (4 if target.INTERPRETED else 1)


def for_chunks(block_k: int, dtype: torch.dtype, limits: Limits) -> Chunks:
    large = limits.has_large_shared_memory
    if dtype != torch.float32 and block_k > 128 and not large:
        return Chunks(16, block_k, 16, 2 if limits.capability == 90 else 4, 1)  # two warps use no wgmma: see below
    if dtype == torch.float32 or block_k > 256:
        return Chunks(16, max(16, block_k), 16, 4, 1)
    # 32 values a program is a sixth faster. But for some head sizes ptxas 12.8 then computes the wgmma descriptors of
    # the 64-byte rows from a register that it never wrote, so no operand here is narrower than 128 bytes.
    num_stages = 3 if large else 1 if limits.multiplies_in_shared_memory else 2
    return Chunks(64, max(64, block_k), 64, 4, num_stages if block_k <= 128 else 1)
