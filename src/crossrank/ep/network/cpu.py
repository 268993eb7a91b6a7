"""A source's work on the CPU. Tokens and terms lie close together at the start of a section, and only they cross."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from crossrank.ep.cpu.combine import add_rows
from crossrank.ep.cpu.tokens import quantize_row
from crossrank.ep.exchange import Exchange
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.network import geography as g
from crossrank.ep.network.trips import Homeward, Outward, Trips
from crossrank.ep.routing import TERM_PRESENT
from crossrank.errors import RoutingError
from crossrank.numerics.pointers import float32s, floats, int32s, int64s, tag, tagged
from crossrank.runtime.cpu.machine import copy, stack_words
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.tape import address

# The words that the kernels start from. COUNTS is followed by one for each island or section.
EXPERTS, ISLANDS, UNITS, NUM_EXPERTS, NUM_ISLANDS, NUM_UNITS, HIDDEN, ITEMSIZE, NUM_SCALES = range(9)
LOW_LATENCY, SUMS_ON_ISLANDS, KIND, WIDE_KIND, CAPACITY, NUM_SLOTS, COUNTS = range(9, 16)
_MOST_RANKS = 64


class Ends:
    sends_padding = False

    def __init__(self, exchange: Exchange, geography: g.Geography, trips: Trips, islands: list[list[int]]) -> None:
        settings, units = exchange.settings, geography.unit_table()
        self._bad_id, self._trips, self._hidden = exchange.bad_id, trips, settings.hidden
        self._logical_id = settings.logical_id
        self._num_sections, self._own = len(geography.relayed), geography.own
        self._tables = [torch.tensor(table, device="cpu") for table in (geography.expert_table(), islands, units)]
        sizes = settings.num_experts, len(islands), len(units), settings.hidden, settings.dtype.itemsize
        kinds = settings.low_latency, geography.sums_on_islands, tag(0, settings.dtype), tag(0, torch.float32)
        self._words = (ctypes.c_int64 * (COUNTS + 2 * _MOST_RANKS))(
            *map(address, self._tables), *sizes, settings.num_scales, *kinds
        )
        self._address = ctypes.addressof(self._words)

    def pack(self, job: Dispatch, capacity: int, trip: Outward) -> list[int]:
        """Returns the bytes of each piece that leaves."""
        routing, words = job.routing, self._words
        words[CAPACITY], words[NUM_SLOTS] = capacity, routing.num_slots
        own_ids, places = routing.own_ids_address(), tape.scratch("places", 4 * routing.num_sent * routing.num_slots)
        for section, _ in self._trips.sources:  # what arrives overwrites the first of these
            ctypes.memset(trip.ids.data_ptr() + section * capacity * trip.widths[0], 0xFF, capacity * trip.widths[0])
        ids, id_bytes = (own_ids, 4) if job.ids is None else (job.ids.data_ptr(), job.ids.itemsize)
        weights = address(job.weights), trip.weights is not None, address(job.kept_weights)
        if status := route(self._address, self._own, routing.num_sent, ids, id_bytes, own_ids, places, *weights):
            assert job.ids is not None
            raise RoutingError(self._bad_id.format(self._logical_id(int(job.ids.flatten()[status - 1]))))
        x = tagged(job.x) if job.quantize else job.x.data_ptr()
        threads.run(
            copy_tokens, threads.num_parts(job.x.numel()), self._address, routing.num_sent, own_ids, places,
            x, address(job.scales), job.quantize, job.round_scales,
        )  # fmt: skip
        counts = [words[COUNTS + island] for island, _ in self._trips.relays]
        return [(max(count, 1) if i == 0 else count) * width for count in counts for i, width in enumerate(trip.widths)]

    def place_terms(self, within: Combine, capacity: int, trip: Homeward) -> list[int]:
        """Tells the combine within where each token's terms go. Returns the bytes of each piece that leaves."""
        routing, words = within.routing, self._words
        words[CAPACITY], words[NUM_SLOTS] = capacity, routing.num_slots
        within.first_terms = tape.scratch("first terms", 4 * routing.num_sent)
        number_terms(self._address, self._num_sections, routing.addresses().sent, within.first_terms)
        counts = [(words[COUNTS + 2 * section], words[COUNTS + 2 * section + 1]) for section, _ in self._trips.sources]
        return [count * width for pair in counts for count, width in zip(pair, trip.widths, strict=True) if width]

    def add(self, job: Combine, capacity: int, out: Tensor | None, values: Tensor | None) -> None:
        routing, num_terms = job.routing, job.routing.num_sent * job.routing.num_slots
        terms = tape.scratch("terms", 16 * num_terms)
        list_terms(self._address, routing.num_sent, routing.own_ids_address(), terms, address(values))
        if out is not None:
            num_parts = threads.num_parts(num_terms * self._hidden)
            sums = tape.scratch("hosts' sums", num_parts * routing.num_slots * 4 * self._hidden)
            threads.run(
                add_terms, num_parts, self._address, routing.num_sent, terms, address(job.weights), tagged(out), sums
            )


@jit
def _island(words: Any, index: int) -> Any:
    return int64s(words[ISLANDS]) + index * g.ISLAND_WORDS


@jit
def route(
    words_ptr: int, own: int, num_tokens: int, ids_ptr: int, id_bytes: int, own_ids_ptr: int, places_ptr: int,
    weights_ptr: int, sends_weights: bool, kept_ptr: int,
) -> int:  # fmt: skip
    """Write each island's ids and weights, and count its tokens. Returns 1 + the index of a bad id.

    A token's first slot on an island gets its row there as its place, and the others -1.
    """
    words, own_ids, places = int64s(words_ptr), int32s(own_ids_ptr), int32s(places_ptr)
    experts, capacity, num_slots, counts = int64s(words[EXPERTS]), words[CAPACITY], words[NUM_SLOTS], words + COUNTS
    for slot in range(num_tokens * num_slots):
        expert = int64s(ids_ptr)[slot] if id_bytes == 8 else int32s(ids_ptr)[slot]
        if expert < -1 or expert >= words[NUM_EXPERTS]:
            return slot + 1
        own_ids[slot] = expert
    if kept_ptr:
        copy(kept_ptr, weights_ptr, 4 * num_tokens * num_slots)
    for index in range(words[NUM_ISLANDS]):
        counts[index] = 0
    for token in range(num_tokens):
        ids, reached = own_ids + token * num_slots, 0
        for slot in range(num_slots):
            index, places[token * num_slots + slot] = experts[max(ids[slot], 0)] & 63, -1
            if ids[slot] < 0 or reached >> index & 1:
                continue
            island, reached = _island(words, index), reached | 1 << index
            row = places[token * num_slots + slot] = island[g.SECTION] * capacity + counts[index]
            counts[index] += 1
            for other in range(num_slots):
                home = experts[max(ids[other], 0)]
                int32s(island[g.IDS])[row * num_slots + other] = (
                    home >> 12 if ids[other] >= 0 and home & 63 == index else -1
                )
            if sends_weights:
                copy(island[g.WEIGHTS] + 4 * row * num_slots, weights_ptr + 4 * token * num_slots, 4 * num_slots)
    for index in range(words[NUM_ISLANDS]):
        island = _island(words, index)
        section = int32s(island[g.IDS]) + island[g.SECTION] * capacity * num_slots
        for slot in range(counts[index] * num_slots, (capacity if index == own else 1) * num_slots):
            section[slot] = -1
    return 0


@jit
def copy_tokens(
    part: int, num_parts: int, words_ptr: int, num_tokens: int, own_ids_ptr: int, places_ptr: int,
    x_ptr: int, scales_ptr: int, quantize: bool, round_scales: bool,
) -> None:  # fmt: skip
    words = int64s(words_ptr)
    hidden, num_slots = words[HIDDEN], words[NUM_SLOTS]
    scale_bytes = 4 * words[NUM_SCALES] if quantize or scales_ptr else 0
    row_bytes = hidden if scale_bytes else hidden * words[ITEMSIZE]
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        row, scales = 0 if quantize else x_ptr + token * row_bytes, scales_ptr + token * scale_bytes
        for slot in range(token * num_slots, (token + 1) * num_slots):
            place = int32s(places_ptr)[slot]
            if place < 0:
                continue
            island = _island(words, int64s(words[EXPERTS])[int32s(own_ids_ptr)[slot]] & 63)
            dst, dst_scales = island[g.ROWS] + place * row_bytes, island[g.SCALES] + place * scale_bytes
            if row:
                copy(dst, row, row_bytes)
                copy(dst_scales, scales, scale_bytes)
            else:
                quantize_row(floats(x_ptr) + token * hidden, hidden, round_scales, dst, dst_scales)
                row, scales = dst, dst_scales


@jit
def number_terms(words_ptr: int, num_sections: int, sent_ptr: int, first_terms_ptr: int) -> None:
    """Each token's first row among the terms, or -1; and each section's counts of terms and of tokens."""
    words = int64s(words_ptr)
    capacity, num_slots = words[CAPACITY], words[NUM_SLOTS]
    most = 1 if words[SUMS_ON_ISLANDS] else num_slots
    for section in range(num_sections):
        num_terms = num_tokens = 0
        for token in range(section * capacity, (section + 1) * capacity):
            count = 0
            for slot in range(num_slots):
                count += int32s(sent_ptr)[token * num_slots + slot] & TERM_PRESENT != 0
            int32s(first_terms_ptr)[token] = section * capacity * most + num_terms if count else -1
            num_terms, num_tokens = num_terms + min(count, most), num_tokens + (count > 0)
        words[COUNTS + 2 * section], words[COUNTS + 2 * section + 1] = num_terms, num_tokens


@jit
def list_terms(words_ptr: int, num_tokens: int, own_ids_ptr: int, terms_ptr: int, values_ptr: int) -> None:
    """For each token, K pairs in the order of its sum: a term's tagged address or 0, and its host. Also the values."""
    words, next_terms, next_tokens = int64s(words_ptr), int64s(stack_words()), int64s(stack_words())
    experts, capacity, num_slots = int64s(words[EXPERTS]), words[CAPACITY], words[NUM_SLOTS]
    for index in range(words[NUM_ISLANDS]):
        next_tokens[index] = _island(words, index)[g.SECTION] * capacity
        next_terms[index] = next_tokens[index] * (1 if words[SUMS_ON_ISLANDS] else num_slots)
    for token in range(num_tokens):
        ids, terms = int32s(own_ids_ptr) + token * num_slots, int64s(terms_ptr) + 2 * token * num_slots
        islands = units = count = host = 0
        for slot in range(num_slots):
            terms[2 * slot] = 0
            if ids[slot] >= 0:
                index = experts[ids[slot]] & 63
                islands, units = islands | 1 << index, units | 1 << (experts[ids[slot]] >> 6 & 63)
                if words[LOW_LATENCY]:
                    terms[2 * slot], terms[2 * slot + 1] = _next_term(words, index, next_terms), 0
                if values_ptr:
                    at = _island(words, index)[g.VALUES] + 4 * (next_tokens[index] * num_slots + slot)
                    int32s(values_ptr)[token * num_slots + slot] = int32s(at)[0]
            elif values_ptr:
                float32s(values_ptr)[token * num_slots + slot] = 0.0
        for unit in range(0 if words[LOW_LATENCY] else words[NUM_UNITS]):
            row = int64s(words[UNITS]) + unit * g.UNIT_WORDS
            if units >> unit & 1:
                terms[2 * count], terms[2 * count + 1] = _next_term(words, row[g.ISLAND], next_terms), host
                count += 1
            host += row[g.ENDS_HOST]
        for index in range(words[NUM_ISLANDS]):
            next_tokens[index] += islands >> index & 1


@jit
def _next_term(words: Any, index: int, next_terms: Any) -> int:
    island, row = _island(words, index), next_terms[index]
    next_terms[index] = row + 1
    if island[g.IS_WIDE]:
        return island[g.TERMS] + row * words[HIDDEN] * 4 << 2 | words[WIDE_KIND]
    return island[g.TERMS] + row * words[HIDDEN] * words[ITEMSIZE] << 2 | words[KIND]


@jit
def add_terms(
    part: int, num_parts: int, words_ptr: int, num_tokens: int, terms_ptr: int, weights_ptr: int, out_ptr: int,
    sums_ptr: int,
) -> None:  # fmt: skip
    """Several terms of one host are first added into a float32 row of `sums`, which takes their place."""
    words, rows, weights = int64s(words_ptr), int64s(stack_words()), float32s(stack_words())
    hidden, num_slots = words[HIDDEN], words[NUM_SLOTS]
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        terms, count, first = int64s(terms_ptr) + 2 * token * num_slots, 0, 0
        for slot in range(num_slots):
            if not terms[2 * slot]:
                continue
            rows[count] = terms[2 * slot]
            weights[count] = float32s(weights_ptr)[token * num_slots + slot] if weights_ptr else 1.0
            count += 1
            if (
                words[LOW_LATENCY]
                or slot + 1 < num_slots
                and terms[2 * slot + 2]
                and terms[2 * slot + 3] == terms[2 * slot + 1]
            ):
                continue
            if count - first > 1:
                total = sums_ptr + (part * num_slots + first) * 4 * hidden << 2 | words[WIDE_KIND]
                add_rows(floats(total), hidden, rows + first, weights, count - first)
                rows[first], count = total, first + 1
            first = count
        add_rows(floats(out_ptr) + token * hidden, hidden, rows, weights, count)
