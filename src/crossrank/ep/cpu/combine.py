"""Sends the terms of each token's sum to its source, and adds them there."""

from typing import Any

from crossrank.ep.cpu import context as c
from crossrank.ep.routing import EXTENT, NUM_ENTRIES, SERIAL, SLOT_FILLED, TERM_PRESENT
from crossrank.numerics.pointers import copy, float32s, floats, int32s, int64s, load, load_all, store, store_all
from crossrank.runtime.cpu import signals
from crossrank.runtime.cpu.machine import stack_words
from crossrank.toolchain.cpu import simd
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


@jit
def add_rows(out: Any, hidden: int, rows: Any, weights: Any, count: int) -> None:
    """out = Σ weights[i] · the row at the tagged address rows[i], in order. Each product is rounded first."""
    whole = hidden - hidden % (4 * LANES)
    for i in range(0, whole, 4 * LANES):
        first = second = third = fourth = simd.splat(0.0)
        for term in range(count):
            row, weight = floats(rows[term]) + i, simd.splat(weights[term])
            first, second = first + weight * load_all(row, 0), second + weight * load_all(row, LANES)
            third, fourth = third + weight * load_all(row, 2 * LANES), fourth + weight * load_all(row, 3 * LANES)
        store_all(out, i, first)
        store_all(out, i + LANES, second)
        store_all(out, i + 2 * LANES, third)
        store_all(out, i + 3 * LANES, fourth)
    for i in range(whole, hidden, LANES):
        total = simd.splat(0.0)
        for term in range(count):
            total += weights[term] * load(floats(rows[term]), i, hidden)
        store(out, i, hidden, total)


@jit
def begin(
    lane_ptr: int, header_ptr: int, origins_ptr: int, terms_ptr: int, spots_ptr: int, num_slots: int, limit: int,
    values_ptr: int, holds_view: bool,
) -> int:  # fmt: skip
    """Take the lane's turn, and send the per-slot values if there are any. Returns a status."""
    lane, header = int64s(lane_ptr), int32s(header_ptr)
    if holds_view and not c.owns_lane(lane, header):
        return c.LANE_TAKEN
    c.take_turn(lane, header[SERIAL])
    if header[EXTENT] > limit:
        return header[EXTENT]
    for entry in range(header[NUM_ENTRIES] if values_ptr else 0):
        origin = int32s(origins_ptr)[entry]
        theirs = float32s(c.half(lane, origin & 63) + lane[c.SLOT_VALUES]) + (origin >> 6) * num_slots
        for slot in range(num_slots):
            spot = int32s(spots_ptr)[entry * num_slots + slot]
            if spot >= 0:
                theirs[slot] = float32s(values_ptr)[spot]
    return 0


@jit
def send(
    part: int, num_parts: int, lane_ptr: int,
    header_ptr: int, origins_ptr: int, terms_ptr: int, spots_ptr: int, num_slots: int, y_ptr: int, weights_ptr: int,
    holds_view: bool,
) -> None:  # fmt: skip
    lane, num_entries, y = int64s(lane_ptr), int32s(header_ptr)[NUM_ENTRIES], floats(y_ptr)
    hidden, num_terms = lane[c.HIDDEN], c.num_terms(lane, num_slots)
    rows, weights = int64s(stack_words()), float32s(stack_words())
    for entry in range(num_entries * part // num_parts, num_entries * (part + 1) // num_parts):
        origin, spots = int32s(origins_ptr)[entry], int32s(spots_ptr) + entry * num_slots
        half, first = c.half(lane, origin & 63), (origin >> 6) * num_terms
        inbox, places = floats(half + lane[c.ROWS] << 2 | y_ptr & 3), int64s(half + lane[c.PLACES])
        if lane[c.LOW_LATENCY]:
            for slot in range(num_slots):
                if spots[slot] >= 0:
                    if holds_view:
                        places[first + slot] = -1
                    copy(inbox + (first + slot) * hidden, y + spots[slot] * hidden, hidden)
            continue
        term, count = first + int32s(terms_ptr)[entry], 0
        if holds_view:
            places[term] = -1
        if not lane[c.BY_EXPERT]:
            copy(inbox + term * hidden, y + entry * hidden, hidden)
            continue
        for slot in range(num_slots):
            if spots[slot] >= 0:
                rows[count] = y_ptr + (spots[slot] * lane[c.ROW_BYTES] << 2)
                weights[count] = float32s(weights_ptr)[spots[slot]] if weights_ptr else 1.0
                count += 1
        add_rows(inbox + term * hidden, hidden, rows, weights, count)


@jit
def add_terms(
    part: int, num_parts: int, lane_ptr: int, sent_ptr: int, num_tokens: int, num_slots: int,
    weights_ptr: int, out_ptr: int, values_ptr: int, holds_view: bool,
    kind: int, first_terms_ptr: int, keeps_terms: bool,
) -> None:  # fmt: skip
    """`kind` tags the terms' addresses. The last two are those of the job."""
    lane, sent = int64s(lane_ptr), int32s(sent_ptr)
    half, num_terms, row_bytes = c.half(lane, lane[c.RANK]), c.num_terms(lane, num_slots), lane[c.ROW_BYTES]
    rows, weights = int64s(stack_words()), float32s(stack_words())
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        first, count, target = token * num_slots, 0, int32s(first_terms_ptr)[token] if first_terms_ptr else token
        if target < 0:
            continue
        for slot in range(first, first + num_slots if values_ptr else 0):
            float32s(values_ptr)[slot] = float32s(half + lane[c.SLOT_VALUES])[slot] if sent[slot] & SLOT_FILLED else 0.0
        if not out_ptr:
            continue
        for term in range(num_terms):
            if sent[first + term] & TERM_PRESENT:
                place = int64s(half + lane[c.PLACES])[token * num_terms + term] if holds_view else -1
                if place < 0:
                    row = half + lane[c.ROWS] + (token * num_terms + term) * row_bytes
                else:
                    row = signals.window(lane[c.LINK], place & 63) + lane[c.VIEW] + (place >> 6) * row_bytes
                rows[count] = row << 2 | kind
                weights[count] = float32s(weights_ptr)[first + term] if weights_ptr else 1.0
                count += 1
        out, hidden = floats(out_ptr) + target * lane[c.HIDDEN], lane[c.HIDDEN]
        if keeps_terms or count == 1 and first_terms_ptr and out_ptr & 3 == kind:
            for term in range(count):
                copy(out + term * hidden, floats(rows[term]), hidden)
        else:
            add_rows(out, hidden, rows, weights, count)
