"""A stable counting sort without atomics. Skipped slots sort as expert E, so they take the rows after the last.

Few slots: one launch, in which a slot's row is the number of slots that sort before it.
Many: each chunk ranks its own slots, the chunks' counts are scanned for each expert, and the three terms are added.
"""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain import target
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv

_FEW_SLOTS = 4096
_CHUNK = 128
# The interpreter's time goes by the number of programs.
_SLOTS_A_PROGRAM = 256 if target.INTERPRETED else 8


def expert_index(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, sizes: Tensor) -> None:
    num_slots, num_experts, early = len(ids), len(sizes), launch_options(ids)
    if num_slots <= _FEW_SLOTS:
        _rank_all[(cdiv(max(num_slots, num_experts), _SLOTS_A_PROGRAM),)](
            ids, slot_to_row, row_to_slot, sizes, num_slots, num_experts, _SLOTS_A_PROGRAM, 1024, num_warps=8, **early
        )
        return
    num_chunks = cdiv(num_slots, _CHUNK)
    counts = ids.new_empty(num_chunks, num_experts + 1)
    _rank_chunk[(num_chunks,)](ids, slot_to_row, counts, num_slots, num_experts, _CHUNK, **early)
    _scan_chunks[(cdiv(num_experts + 1, 8),)](counts, sizes, num_chunks, num_experts, 1024, 8, num_warps=16, **early)
    _place_chunk[(num_chunks,)](ids, counts, sizes, slot_to_row, row_to_slot, num_slots, num_experts, _CHUNK, **early)


@device_function
def _load_keys(ids_ptr, slot, num_slots, E: tl.constexpr):
    """The expert, E for a skipped slot, or E + 1 past the last slot."""
    ids = tl.load(ids_ptr + slot, slot < num_slots)
    return tl.where(slot < num_slots, tl.where((ids >= 0) & (ids < E), ids, E), E + 1)


@device_function
def _store_rows(slot_to_row_ptr, row_to_slot_ptr, slot, row, keys, E: tl.constexpr):
    tl.store(slot_to_row_ptr + slot, tl.where(keys < E, row, -1), keys <= E)
    tl.store(row_to_slot_ptr + row, tl.where(keys < E, slot, -1), keys <= E)


@triton.jit(do_not_specialize=["num_slots"])
def _rank_all(
    ids_ptr, slot_to_row_ptr, row_to_slot_ptr, sizes_ptr, num_slots,
    E: tl.constexpr, OWN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    # These numbers are the slots that this program places, and also the experts that it counts.
    own = tl.program_id(0) * OWN + tl.arange(0, OWN)
    await_inputs()
    keys = _load_keys(ids_ptr, own, num_slots, E)
    # The low half counts the slots before, the high half the expert's slots.
    votes = tl.full((OWN, BLOCK), 0, tl.int32)
    for start in range(0, num_slots, BLOCK):
        slot = start + tl.arange(0, BLOCK)[None, :]
        others = _load_keys(ids_ptr, slot, num_slots, E)
        votes += (others < keys[:, None] + (slot < own[:, None]).to(tl.int32)).to(tl.int32)
        votes += tl.where(others == own[:, None], 0x10000, 0)
    sums = tl.sum(votes, 1)
    _store_rows(slot_to_row_ptr, row_to_slot_ptr, own, sums & 0xFFFF, keys, E)
    tl.store(sizes_ptr + own, sums >> 16, own < E)


@triton.jit(do_not_specialize=["num_slots"])
def _rank_chunk(ids_ptr, rank_ptr, counts_ptr, num_slots, E: tl.constexpr, CHUNK: tl.constexpr):
    place = tl.arange(0, CHUNK)
    slot = tl.program_id(0) * CHUNK + place
    counts_ptr += tl.program_id(0).to(tl.int64) * (E + 1)
    await_inputs()
    keys = _load_keys(ids_ptr, slot, num_slots, E)
    for start in range(0, E + 1, CHUNK):
        tl.store(counts_ptr + start + place, 0, start + place <= E)
    # One sum gives a slot's equals in the low half, and those before it in the high half.
    votes = tl.where(place[:, None] < place[None, :], 0x10001, 1)
    sums = tl.sum(tl.where(keys[:, None] == keys[None, :], votes, 0), 0)
    tl.debug_barrier()
    tl.store(counts_ptr + keys, sums & 0xFFFF, (keys <= E) & (sums >> 16 == 0))
    tl.store(rank_ptr + slot, sums >> 16, keys <= E)


@triton.jit(do_not_specialize=["num_chunks"])
def _scan_chunks(counts_ptr, sizes_ptr, num_chunks, E: tl.constexpr, BLOCK: tl.constexpr, EXPERTS: tl.constexpr):
    expert = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    await_inputs()
    total = tl.full((EXPERTS,), 0, tl.int32)
    for start in range(0, num_chunks, BLOCK):
        chunk = (start + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
        ptrs, mask = counts_ptr + chunk * (E + 1) + expert[None, :], (chunk < num_chunks) & (expert[None, :] <= E)
        counts = tl.load(ptrs, mask, 0)
        tl.store(ptrs, total[None, :] + tl.cumsum(counts, 0) - counts, mask)
        total += tl.sum(counts, 0)
    tl.store(sizes_ptr + expert, total, expert < E)


@triton.jit(do_not_specialize=["num_slots"])
def _place_chunk(
    ids_ptr, counts_ptr, sizes_ptr, slot_to_row_ptr, row_to_slot_ptr, num_slots, E: tl.constexpr, CHUNK: tl.constexpr
):
    slot = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    await_inputs()
    keys = _load_keys(ids_ptr, slot, num_slots, E)
    row = tl.load(slot_to_row_ptr + slot, keys <= E, 0)
    row += tl.load(counts_ptr + tl.program_id(0).to(tl.int64) * (E + 1) + keys, keys <= E, 0)
    for start in range(0, E, CHUNK):
        expert = start + tl.arange(0, CHUNK)
        ends = tl.cumsum(tl.load(sizes_ptr + expert, expert < E, 0), 0)
        row += tl.where(keys > start, tl.gather(ends, tl.minimum(tl.maximum(keys - start - 1, 0), CHUNK - 1), 0), 0)
    _store_rows(slot_to_row_ptr, row_to_slot_ptr, slot, row, keys, E)
