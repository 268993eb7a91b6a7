"""The middle of a fused dispatch: the call, and then the products' tiles, whose rows stay in their sources' memory."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.ep.buffers import Lane
from crossrank.ep.cuda import context as c
from crossrank.ep.cuda.context import int32s
from crossrank.ep.routing import Parts
from crossrank.runtime.cuda.machine import words_at
from crossrank.toolchain.cuda.jit import Constants, device_function


class Tables(NamedTuple):
    """Addresses. A tile has rows of one expert, and row i of tile t is number t · (a tile's rows) + i."""

    inner: int  # [rows, I]: what the first product gives the second
    tokens: int  # int64 [rows]: where a row's token lies, in units of 16 bytes from the start of the heap
    terms: int  # int64 [rows]: where its result goes, likewise
    tiles: int  # int32 [tiles, 2]: the local expert, and how many of its rows are in this tile or later ones
    num_tiles: int  # int32


@dataclass(frozen=True, repr=False)
class Arrangement(Constants):
    slots: int  # of a token
    sources: int  # ranks, rounded up to a power of two
    experts: int  # of a rank, likewise
    slot_tile: int  # slots that a program takes in one step
    rows: int  # of a tile
    hidden: int


@triton.jit
def arrange_kernel(
    link, signature, lane, routing, tables, load, zero_copy, num_local, limit, overflow, F: tl.constexpr
):
    """A program takes a tile of one source's slots at a time."""
    lane, routing, tables = Lane(*lane), Parts(*routing), Tables(*tables)
    turns, header_ptr = c.open_lane(link, lane), int32s(routing.header)
    turn, serial = tl.load(turns + c.OF_DISPATCH), tl.load(header_ptr + words.SERIAL)
    call, ok = c.meet(link, signature, True)
    half, sources, experts = c.half(call, lane, call.rank, turn), tl.arange(0, F.sources), tl.arange(0, F.experts)
    announced_ptr = int32s(half + lane.counts) + sources * lane.width
    is_source, is_local = sources < call.size, experts < num_local
    arrivals = tl.load(announced_ptr + lane.width - 1, is_source, other=0)
    choices = tl.load(announced_ptr[:, None] + experts, is_source[:, None] & is_local, other=0)
    counts = tl.sum(choices, 0)
    sizes, extent = (counts + (F.rows - 1)) // F.rows * F.rows, tl.max(counts, 0)
    offsets = tl.cumsum(sizes, 0) - sizes
    if c.check_extent(call, extent, limit, overflow, ok):
        num_items = call.size * tl.cdiv(tl.max(arrivals, 0) * F.slots, F.slot_tile)
        for item in range(tl.program_id(0), num_items, tl.num_programs(0)):
            source, index = item % call.size, item // call.size * F.slot_tile + tl.arange(0, F.slot_tile)
            exists = index < tl.sum(tl.where(sources == source, arrivals, 0), 0) * F.slots
            first = source * lane.max_tokens
            tokens = tl.load(int32s(half + lane.heads) + first + index // F.slots, exists, other=0) >> 6
            local = tl.load(int32s(half + lane.experts) + first * F.slots + index, exists, other=-1)
            slots, here, expert = tokens.to(tl.int64) * F.slots + index % F.slots, local >= 0, tl.maximum(local, 0)
            rows = tl.load(int32s(half + lane.positions) + first * F.slots + slots, here, other=0)
            rows += tl.gather(offsets + tl.sum(tl.where(sources[:, None] < source, choices, 0), 0), expert, 0)
            staged, inbox = c.half(call, lane, source, turn), c.half(call, lane, source, turn ^ 1)
            tl.store(words_at(tables.tokens) + rows, _distance(call, staged + lane.rows, tokens, F.hidden), here)
            tl.store(words_at(tables.terms) + rows, _distance(call, inbox + lane.rows, slots, F.hidden), here)
            tl.store(words_at(inbox + lane.places) + slots, -1, here & (zero_copy != 0))
            tile_ptrs, leads = int32s(tables.tiles) + rows // F.rows * 2, here & (rows % F.rows == 0)
            tl.store(tile_ptrs, local, leads)
            tl.store(tile_ptrs + 1, tl.gather(offsets + counts, expert, 0) - rows, leads)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            tl.store(int32s(tables.num_tiles), tl.sum(sizes, 0) // F.rows)
            tl.store(turns + c.NEXT, turn ^ 1)
            tl.store(header_ptr + words.EXTENT, extent)
            tl.atomic_add(words_at(load) + experts, counts.to(tl.int64), is_local, sem="relaxed")
            if zero_copy == 0:
                c.tell_serial(call, lane, turn ^ 1, serial)


@device_function
def _distance(call, start, rows, HIDDEN: tl.constexpr):
    return (start - call.base >> 4) + rows.to(tl.int64) * (HIDDEN // 8)
