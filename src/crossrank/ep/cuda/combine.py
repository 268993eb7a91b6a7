"""Sends the terms of each token's sum to its source, and adds them there. A program takes a block of a row."""

# Kernels grow their tuples one element at a time.
# mypy: disable-error-code="assignment, misc"

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.ep.buffers import Lane
from crossrank.ep.cuda import context as c
from crossrank.ep.cuda.context import float32s, int32s
from crossrank.ep.routing import Parts
from crossrank.numerics.cuda import narrow, widen
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import elements, words_at
from crossrank.toolchain.cuda.jit import device_function

_VALUE_TILE = tl.constexpr(512)


@triton.jit
def send_kernel(link, signature, lane, routing, y, weights, values, holds_view, limit, overflow, F: tl.constexpr):
    """Null addresses are skipped; null weights are ones."""
    lane, routing = Lane(*lane), Parts(*routing)
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    turns, header_ptr = c.open_lane(link, lane), int32s(routing.header)
    turn = tl.load(turns + c.NEXT)
    num_entries, extent = tl.load(header_ptr + words.NUM_ENTRIES), tl.load(header_ptr + words.EXTENT)
    call = c.attach(link, signature)
    if c.check_extent(call, extent, limit, overflow, call.alive):
        for item in range(tl.program_id(0), tl.where(y != 0, num_entries * BLOCKS, 0), tl.num_programs(0)):
            entry, columns = item // BLOCKS, item % BLOCKS * F.block + tl.arange(0, F.block)
            origin = tl.load(int32s(routing.origins) + entry)
            y_ptr, inside = elements(y, F.dtype, F.aligned) + columns, columns < F.width
            half, first = c.half(call, lane, origin & 63, turn), (origin >> 6).to(tl.int64) * F.terms
            inbox_ptr, places_ptr = (
                elements(half + lane.rows, F.dtype, F.aligned) + columns,
                words_at(half + lane.places),
            )
            spots, rows, redirects = (), (), (holds_view != 0) & (item % BLOCKS == 0)
            for slot in tl.static_range(tl.constexpr(F.slots if F.by_expert else 1)):
                spot = tl.load(int32s(routing.spots) + entry * F.slots + slot) if F.by_expert else entry
                spots += (spot,)
                rows += (tl.load(y_ptr + tl.cast(spot, tl.int64) * F.width, inside & (spot >= 0), other=0.0),)
            if F.low_latency:
                for slot in tl.static_range(tl.constexpr(F.slots)):
                    tl.store(inbox_ptr + (first + slot) * F.width, rows[slot], inside & (spots[slot] >= 0))
                    tl.store(places_ptr + first + slot, -1, (spots[slot] >= 0) & redirects)
            else:
                term = first + tl.load(int32s(routing.terms) + entry)
                tl.store(inbox_ptr + term * F.width, _own_sum(rows, spots, weights) if F.by_expert else rows[0], inside)
                tl.store(places_ptr + term, -1, redirects)
        if values != 0:
            _send_values(call, lane, turn, routing, values, num_entries * F.slots, F.slots)
        if tl.program_id(0) == tl.num_programs(0) - 1:
            tl.store(turns + c.OF_COMBINE, turn)
            serial = tl.load(header_ptr + words.SERIAL)
            tl.store(turns + c.OWNER, serial, holds_view == 0)
            c.tell_serial(call, lane, turn, serial)


@device_function
def _own_sum(rows, spots, weights):
    total = tl.zeros(rows[0].shape, tl.float32)
    for slot in tl.static_range(len(rows)):
        weight = tl.load(float32s(weights) + spots[slot], (spots[slot] >= 0) & (weights != 0), other=1.0)
        total += weight * widen(rows[slot])
    return narrow(total, rows[0].dtype)


@device_function
def _send_values(call, lane, turn, routing, values, num_slots, SLOTS: tl.constexpr):
    for start in range(tl.program_id(0) * _VALUE_TILE, num_slots, tl.num_programs(0) * _VALUE_TILE):
        index = start + tl.arange(0, _VALUE_TILE)
        spots = tl.load(int32s(routing.spots) + index, index < num_slots, other=-1)
        origins = tl.load(int32s(routing.origins) + index // SLOTS, spots >= 0, other=0)
        theirs_ptr = float32s(c.half(call, lane, origins & 63, turn) + lane.slot_values) + (origins >> 6) * SLOTS
        tl.store(theirs_ptr + index % SLOTS, tl.load(float32s(values) + spots, spots >= 0), spots >= 0)


@triton.jit
def add_kernel(
    link, signature, lane, routing, weights, out, values, num_tokens, limit, overflow, other_batch, taken, outputs,
    F: tl.constexpr,
):  # fmt: skip
    """Where a batch F.holds_view, its lane already proves that all ranks mean the same one."""
    lane, routing, num_tokens = Lane(*lane), Parts(*routing), num_tokens.to(tl.int32)
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    turns, sent_ptr = c.open_lane(link, lane), int32s(routing.sent)
    owns_lane = c.owns_lane(turns, routing)
    turn, extent = tl.load(turns + c.OF_COMBINE), tl.load(int32s(routing.header) + words.EXTENT)
    call, ok = c.meet(link, signature, F.enters, F.fence)
    ok = c.check_owner(call, owns_lane, taken, ok)
    half = c.half(call, lane, call.rank, turn)
    if not F.holds_view:
        ok = c.check_serials(call, lane, turn, routing, other_batch, ok)
    if c.check_extent(call, extent, limit, overflow, ok):
        for item in range(tl.program_id(0), tl.where(out != 0, num_tokens * BLOCKS, 0), tl.num_programs(0)):
            token, columns = tl.cast(item // BLOCKS, tl.int64), item % BLOCKS * F.block + tl.arange(0, F.block)
            rows, factors = (), ()
            for term in tl.static_range(tl.constexpr(F.terms)):
                present = tl.load(sent_ptr + token * F.slots + term) & words.TERM_PRESENT != 0
                start, row = half + lane.rows, token * F.terms + term
                if F.holds_view:
                    place = tl.load(words_at(half + lane.places) + row)
                    start = tl.where(place < 0, start, signals.window(call, place & 63) + lane.view)
                    row = tl.where(place < 0, row, place >> 6)
                src_ptr = elements(start, F.dtype, F.aligned) + row * F.width + columns
                rows += (tl.load(src_ptr, present & (columns < F.width), other=0.0),)
                if F.weighted:
                    factors += (tl.where(present, tl.load(float32s(weights) + token * F.slots + term), 0.0),)
            total = tl.full([F.block], 0, tl.float32)
            for term in tl.static_range(tl.constexpr(F.terms)):
                total += factors[term] * widen(rows[term]) if F.weighted else widen(rows[term])
            result = total if F.is_wide else narrow(total, F.dtype)
            tl.store(elements(out, result.dtype, F.aligned) + token * F.width + columns, result, columns < F.width)
        if values != 0:
            _take_values(values, half + lane.slot_values, sent_ptr, num_tokens * F.slots)
        if tl.program_id(0) == 0:
            tl.store(turns + c.NEXT, turn ^ 1)
    else:
        c.spoil(outputs)


@device_function
def _take_values(dst, src, sent_ptr, num_slots):
    for start in range(tl.program_id(0) * _VALUE_TILE, num_slots, tl.num_programs(0) * _VALUE_TILE):
        index = start + tl.arange(0, _VALUE_TILE)
        filled = tl.load(sent_ptr + index, index < num_slots, other=0) & words.SLOT_FILLED != 0
        tl.store(float32s(dst) + index, tl.load(float32s(src) + index, filled, other=0.0), index < num_slots)
