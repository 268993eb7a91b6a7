"""The middle of a dispatch: the call, and then the rows that the tokens will have."""

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.ep.buffers import Lane
from crossrank.ep.cuda import context as c
from crossrank.ep.cuda.context import float32s, int32s
from crossrank.ep.routing import Parts
from crossrank.runtime.cuda.machine import words_at
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def number_kernel(
    link, signature, lane, routing, load, weights, zero_copy, num_local, alignment, max_entries, limit, overflow, taken,
    F: tl.constexpr,
):  # fmt: skip
    """Make the routing from the sources' announcements. A program takes a tile of one source's slots at a time."""
    lane, routing = Lane(*lane), Parts(*routing)
    turns, header_ptr = c.open_lane(link, lane), int32s(routing.header)
    turn = tl.load(turns + c.OF_DISPATCH)
    call, ok = c.meet(link, signature, F.enters)
    if not F.enters:
        ok = c.check_owner(call, c.owns_lane(turns, routing), taken, ok)
    half, sources, experts = c.half(call, lane, call.rank, turn), tl.arange(0, F.sources), tl.arange(0, F.experts)
    announced_ptr = int32s(half + lane.counts) + sources * lane.width
    is_source, is_local = sources < call.size, experts < num_local
    arrivals = tl.load(announced_ptr + lane.width - 1, is_source, other=0)
    choices = tl.load(announced_ptr[:, None] + experts, is_source[:, None] & is_local, other=0)
    counts, num_entries = tl.sum(choices, 0), tl.sum(arrivals, 0)
    if F.layout == "packed":
        unit = alignment.to(tl.int32)
        sizes = (counts + unit - 1) // unit * unit
        offsets, extent = tl.cumsum(sizes, 0) - sizes, tl.sum(sizes, 0)
    elif F.layout == "padded":
        offsets, extent = experts * limit.to(tl.int32), tl.max(counts, 0)
    else:
        offsets, extent = counts, num_entries
    if c.check_extent(call, extent, limit, overflow, ok):
        for item in range(
            tl.program_id(0), call.size * tl.cdiv(tl.max(arrivals, 0) * F.slots, F.slot_tile), tl.num_programs(0)
        ):
            source, index = item % call.size, item // call.size * F.slot_tile + tl.arange(0, F.slot_tile)
            exists = index < tl.sum(tl.where(sources == source, arrivals, 0), 0) * F.slots
            entries, slots = tl.sum(tl.where(sources < source, arrivals, 0), 0) + index // F.slots, index % F.slots
            first = source * lane.max_tokens
            heads = tl.load(int32s(half + lane.heads) + first + index // F.slots, exists, other=0)
            experts_ptr = int32s(half + lane.experts) + first * F.slots + index
            local = tl.load(experts_ptr, exists, other=-1)
            if F.layout == "ranked":
                spots = entries * F.slots + _sorted_column(experts_ptr - slots, local, slots, exists, F.slots)
                tl.store(int32s(routing.ids) + spots, local, exists)
                tl.store(float32s(weights) + spots, 0.0, exists & (local < 0) & (weights != 0))
            else:
                spots = tl.load(int32s(half + lane.positions) + (first + (heads >> 6)) * F.slots + slots, local >= 0)
                starts = offsets + tl.sum(tl.where(sources[:, None] < source, choices, 0), 0)
                spots += tl.gather(starts, tl.maximum(local, 0), 0)
            spots, origins = tl.where(local >= 0, spots, -1), heads & ~63 | source
            tl.store(int32s(routing.spots) + entries * F.slots + slots, spots, exists)
            tl.store(int32s(routing.origins) + entries, origins, exists & (slots == 0))
            tl.store(int32s(routing.terms) + entries, heads & 63, exists & (slots == 0))
            _link_back(call, lane, turn, weights, zero_copy, entries, slots, origins, heads & 63, spots, F)
        if F.layout == "ranked":
            _mark_unused(routing, weights, num_entries * F.slots, max_entries * F.slots, limit * F.slots, F.slot_tile)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            tl.store(turns + c.NEXT, turn ^ 1)
            tl.store(header_ptr + words.NUM_ENTRIES, num_entries)
            tl.store(header_ptr + words.NUM_TOKENS, num_entries if F.layout == "ranked" else tl.sum(counts, 0))
            tl.store(header_ptr + words.EXTENT, extent)
            tl.store(int32s(routing.counts) + experts, counts, is_local)
            tl.store(int32s(routing.offsets) + experts, offsets, is_local)
            tl.store(int32s(routing.offsets) + num_local, extent)
            tl.atomic_add(words_at(load) + experts, counts.to(tl.int64), is_local, sem="relaxed")


@triton.jit
def recall_kernel(
    link, signature, lane, routing, weights, zero_copy, limit, overflow, other_batch, taken, F: tl.constexpr,
):  # fmt: skip
    """For a cached dispatch, whose routing exists."""
    lane, routing = Lane(*lane), Parts(*routing)
    turns, header_ptr = c.open_lane(link, lane), int32s(routing.header)
    turn = tl.load(turns + c.OF_DISPATCH)
    call, ok = c.meet(link, signature, F.enters)
    ok = c.check_owner(call, c.owns_lane(turns, routing), taken, ok)
    ok = c.check_serials(call, lane, turn, routing, other_batch, ok)
    if c.check_extent(call, tl.load(header_ptr + words.EXTENT), limit, overflow, ok):
        tl.store(turns + c.NEXT, turn ^ 1)
        num_slots = tl.where((weights != 0) | (zero_copy != 0), tl.load(header_ptr + words.NUM_ENTRIES) * F.slots, 0)
        for start in range(tl.program_id(0) * F.slot_tile, num_slots, tl.num_programs(0) * F.slot_tile):
            index = start + tl.arange(0, F.slot_tile)
            entries, exists = index // F.slots, index < num_slots
            origins = tl.load(int32s(routing.origins) + entries, exists)
            terms = tl.load(int32s(routing.terms) + entries, exists)
            spots = tl.load(int32s(routing.spots) + index, exists, other=-1)
            _link_back(call, lane, turn, weights, zero_copy, entries, index % F.slots, origins, terms, spots, F)


@device_function
def _mark_unused(routing, weights, first, num_ids, num_weights, TILE: tl.constexpr):
    for start in range(first + tl.program_id(0) * TILE, num_ids, tl.num_programs(0) * TILE):
        index = start + tl.arange(0, TILE)
        tl.store(int32s(routing.ids) + index, -1, index < num_ids)
        tl.store(float32s(weights) + index, 0.0, (index < num_weights) & (weights != 0))


@device_function
def _sorted_column(row_ptr, local, slots, exists, SLOTS: tl.constexpr):
    """Where a slot comes once its token's are sorted by expert, stably. Unsigned, -1 comes last."""
    column, key = tl.zeros_like(slots), local.to(tl.uint32, bitcast=True)
    for slot in tl.static_range(SLOTS):
        other = tl.load(row_ptr + slot, exists).to(tl.uint32, bitcast=True)
        column += ((other < key) | (other == key) & (slot < slots)).to(tl.int32)
    return column


@device_function
def _link_back(call, lane, turn, weights, zero_copy, entries, slots, origins, terms, spots, F: tl.constexpr):
    """Read the slots' weights from their sources, and for a zero-copy batch tell those the rows."""
    tokens, sources, here = origins >> 6, origins & 63, spots >= 0
    if weights != 0:
        theirs = float32s(c.half(call, lane, sources, turn) + lane.slot_values) + tokens * F.slots + slots
        tl.store(float32s(weights) + spots, tl.load(theirs, here), here)
    places = words_at(c.half(call, lane, sources, turn ^ 1) + lane.places) + tokens * F.terms
    if F.low_latency:
        tl.store(places + slots, spots.to(tl.int64) * 64 + call.rank, here & (zero_copy != 0))
    elif F.layout == "ranked":
        tl.store(places + terms, entries.to(tl.int64) * 64 + call.rank, here & (zero_copy != 0))
