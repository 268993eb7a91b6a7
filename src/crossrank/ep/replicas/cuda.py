"""Choosing replicas in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.ep.replicas import reference
from crossrank.toolchain.cuda import jit  # noqa: F401  (it sets up the cache and the interpreter)

_LARGEST_ID = tl.constexpr(reference.LARGEST_ID)


def choose_replicas(ids: Tensor, starts: Tensor, replicas: Tensor, rank: int, load: Tensor, out: Tensor) -> None:
    _choose_replicas[(len(load) + 1,)](
        ids, starts, replicas, load, out, len(ids), len(load), len(replicas) - len(load), rank,
        TILE=1024, enable_fp_fusion=False,
    )  # fmt: skip


# One binary serves every batch, so none has to be loaded during a graph's capture.
@triton.jit(do_not_specialize=["ids_ptr", "num_slots", "num_experts", "num_redundant", "rank"])
def _choose_replicas(
    ids_ptr, starts_ptr, replicas_ptr, load_ptr, out_ptr, num_slots, num_experts, num_redundant, rank,
    TILE: tl.constexpr,
):  # fmt: skip
    """Program e walks the slots in order, and writes those that chose expert e. The last one writes the others."""
    expert = tl.program_id(0)
    if expert < num_experts:
        first = tl.load(starts_ptr + expert)
        num_replicas = tl.load(starts_ptr + expert + 1) - first
        count = expert * 0
        for start in range(0, num_slots, TILE):
            slots = start + tl.arange(0, TILE)
            chosen = tl.load(ids_ptr + slots, slots < num_slots, other=-1) == expert
            ones = chosen.to(tl.int32)
            turns = (rank + count + tl.cumsum(ones, 0) - ones) % num_replicas
            tl.store(out_ptr + slots, tl.load(replicas_ptr + first + turns).to(tl.int64), chosen)
            count += tl.sum(ones, 0)
        tl.atomic_add(load_ptr + expert, count.to(tl.int64), sem="relaxed")  # two streams may share a layer
    else:
        shift = num_redundant.to(tl.int64)
        for start in range(0, num_slots, TILE):
            slots = start + tl.arange(0, TILE)
            ids = tl.load(ids_ptr + slots, slots < num_slots, other=0).to(tl.int64)
            kept = tl.where(ids < 0, ids, tl.minimum(ids, tl.full([], _LARGEST_ID, tl.int64) - shift) + shift)
            tl.store(out_ptr + slots, kept, (slots < num_slots) & ((ids < 0) | (ids >= num_experts)))
