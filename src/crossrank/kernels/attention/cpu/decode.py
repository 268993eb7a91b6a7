"""Decode attention on the CPU. Threads share the spans of a context, which they never choose, so they change no bit.

The default cuts a context into equal spans by its length. The invariant form takes prefill's splits and blocks, and
adds a score's terms in prefill's order.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.attention.cpu.blocks import KEYS_AT_ONCE, STEP, add_values, score_in_order, score_keys
from crossrank.kernels.attention.cpu.shared import (
    LOG2_E,
    Contexts,
    Heads,
    Outputs,
    checked_contexts,
    finish_head,
    first_seen,
)
from crossrank.kernels.attention.cpu.softmax import (
    BLOCK,
    SHORTEST_SPLIT,
    STATS,
    fold,
    make_empty,
    raise_peaks,
    split_end,
)
from crossrank.kernels.cpu import mixed
from crossrank.kernels.cpu.paged import Cache, cached_head
from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of, share
from crossrank.numerics.pointers import clear, copy, float32s, floats, int32s, int64s, load_all, store_all, widen
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_MAX_SPANS, _MIN_SPAN = 16, 256
_TABLE_BYTES = 8 * LANES


class _Spans(NamedTuple):
    states: int  # the address of [sequence][span][head][state]
    most: int  # that a sequence can have
    invariant: int


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float,
    gate: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    window: int,
    sinks: Tensor | None,
    invariant: bool = False,
) -> None:
    contexts = checked_contexts(page_table, lengths, k_cache, window)
    (num_sequences, num_heads, _), heads = q.shape, Heads.of(q, v_cache, STEP)
    capacity = page_table.shape[1] * k_cache.shape[1]
    num_parts = threads.num_parts(q.numel() * min(window or capacity, capacity))
    most = _MAX_SPANS
    if invariant:
        most = min(_num_spans(0, capacity, 1), (window or capacity) // SHORTEST_SPLIT + 2)
    num_bytes = 4 * num_sequences * most * num_heads * (heads.value_pitch + STATS)
    spans = _Spans(tape.scratch("attention spans", num_bytes), most, int(invariant))
    part_bytes = _TABLE_BYTES + 4 * (num_heads + heads.num_kv_heads) * (2 * heads.pitch + STATS + BLOCK)
    threads.run(
        _attend, num_parts, Rows.of(q), Cache.of(k_cache), Cache.of(v_cache), contexts, heads, spans,
        Scratch.of("attention", num_parts, part_bytes), scale * LOG2_E,
    )  # fmt: skip
    threads.run(_join, threads.num_parts(q.numel()), Outputs.of(out, gate, lse, sinks), contexts, heads, spans)


@jit
def _span_end(start: int, lowest: int, length: int, invariant: int) -> int:
    size = max((length - lowest + _MAX_SPANS * LANES - 1) // (_MAX_SPANS * LANES) * LANES, _MIN_SPAN)
    return min(split_end(start) if invariant else start + size, length)


@jit
def _num_spans(lowest: int, length: int, invariant: int) -> int:
    """At least one."""
    count, end = 1, _span_end(lowest, lowest, length, invariant)
    while end < length:
        count, end = count + 1, _span_end(end, lowest, length, invariant)
    return count


@jit
def _attend(
    part: int, num_parts: int, q: Rows, k_cache: Cache, v_cache: Cache, contexts: Contexts, heads: Heads,
    spans: _Spans, scratch: Scratch, scale: float,
) -> None:  # fmt: skip
    table_ptr, width, lengths_ptr, num_sequences, window = contexts
    num_kv_heads, group_size, size, pitch, _, value_pitch = heads
    num_heads, state_size, task = num_kv_heads * group_size, value_pitch + STATS, -1
    group_rows = _paired(heads)[0]
    num_rows = num_kv_heads * group_rows
    offsets = int64s(scratch_of(scratch, part))
    queries = float32s(scratch_of(scratch, part) + _TABLE_BYTES)  # [row][pitch]
    states = queries + num_rows * pitch  # [row][state_size]
    scores = states + num_rows * state_size  # [vector of the block][row][16]
    for sequence in range(num_sequences):
        length, pages = int32s(lengths_ptr)[sequence], int32s(table_ptr) + sequence * width
        lowest = end = first_seen(length - 1, window)
        for span in range(_num_spans(lowest, length, spans.invariant)):
            task, start, end = task + 1, end, _span_end(end, lowest, length, spans.invariant)
            if task % num_parts != part:
                continue
            clear(queries, num_rows * pitch)
            for row in range(num_rows):
                query = row_at(q, sequence, row // group_rows * group_size + min(row % group_rows, group_size - 1))
                if spans.invariant:
                    widen(queries + row * pitch, query, size)
                else:
                    mixed.widen(queries + row * pitch, query, size)
                make_empty(states + row * state_size, value_pitch)

            # Each vector of places prefetches the next to be read: a block's keys, its values, the next block's keys.
            for block in range(start - start % BLOCK if spans.invariant else start, end, BLOCK):
                first, last = block + max(start - block, 0) // LANES * LANES, min(block + BLOCK, end)
                for place in range(first, last, LANES):
                    _find_places(offsets, k_cache, pages, place, start, end)
                    cache, following = k_cache, place + LANES
                    if following >= last:
                        cache, following = v_cache, max(first, start)
                    ahead, weights = _from_place(cache, pages, following), scores + (place - first) * num_rows
                    if spans.invariant:
                        _score_in_order(weights, queries, k_cache, offsets, ahead, heads)
                    else:
                        _score_by_fours(weights, queries, k_cache, offsets, ahead, heads)
                for row in range(num_rows):
                    state = states + row * state_size
                    _weigh(scores + row * LANES, num_rows, start - first, last - first, scale, state, value_pitch)
                for place in range(first, last, LANES):
                    _find_places(offsets, v_cache, pages, place, start, end)
                    cache = v_cache if place + LANES < last else k_cache
                    ahead = _from_place(cache, pages, min(place + LANES, length - 1))
                    _add_values(states, scores + (place - first) * num_rows, v_cache, offsets, ahead, heads)

            kept = float32s(spans.states) + (sequence * spans.most + span) * num_heads * state_size
            for head in range(num_heads):
                state = states + (head // group_size * group_rows + head % group_size) * state_size
                mixed.put_in_order(state, floats(v_cache.tagged), value_pitch)
                copy(kept + head * state_size, state, state_size)


@jit(forceinline=True)
def _paired(heads: Heads) -> tuple[int, int]:
    """A KV head's rows, and a pair's `ahead_step`. An odd group has a spare row, which repeats its last head."""
    group_rows = heads.group_size + heads.group_size % 2
    return group_rows, (STEP + group_rows - 1) // group_rows


@jit(forceinline=True)
def _from_place(cache: Cache, pages: Any, place: int) -> tuple[Any, int, int]:
    """What to prefetch: a place's pointer, and the strides from place to place and from head to head."""
    column, in_page = divmod(place, cache.page_size)
    return cached_head(cache, pages[column], in_page, 0), cache.place_stride, cache.head_stride


@jit(forceinline=True)
def _run(ahead: Any, first: int, num_places: int, kv_head: int) -> Any:
    """A KV head's pairs share the prefetch of one run of memory: its own places, or its share of all the heads'."""
    start, place_stride, head_stride = ahead
    return start + (first * place_stride + kv_head * head_stride * (num_places if head_stride < place_stride else 1))


@jit
def _score_by_fours(scores: Any, queries: Any, cache: Cache, offsets: Any, ahead: Any, heads: Heads) -> None:
    (group_rows, step), size, pitch = _paired(heads), heads.size, heads.pitch
    for j in range(0, LANES, KEYS_AT_ONCE):
        for kv_head in range(heads.num_kv_heads):
            keys, run = floats(cache.tagged) + kv_head * cache.head_stride, _run(ahead, j, KEYS_AT_ONCE, kv_head)
            for row in range(kv_head * group_rows, (kv_head + 1) * group_rows, 2):
                score_keys(scores + (row * LANES + j), queries + row * pitch, pitch, keys, offsets + j, size, run, step)
                run += KEYS_AT_ONCE * pitch // LANES * step


@jit
def _score_in_order(scores: Any, queries: Any, cache: Cache, offsets: Any, ahead: Any, heads: Heads) -> None:
    (group_rows, step), size, pitch = _paired(heads), heads.size, heads.pitch
    for kv_head in range(heads.num_kv_heads):
        keys, run = floats(cache.tagged) + kv_head * cache.head_stride, _run(ahead, 0, LANES, kv_head)
        for row in range(kv_head * group_rows, (kv_head + 1) * group_rows, 2):
            score_in_order(scores + row * LANES, queries + row * pitch, pitch, keys, offsets, size, run, step)
            run += pitch * step


@jit
def _add_values(states: Any, weights: Any, cache: Cache, offsets: Any, ahead: Any, heads: Heads) -> None:
    (group_rows, step), size, state_size = _paired(heads), heads.value_size, heads.value_pitch + STATS
    for kv_head in range(heads.num_kv_heads):
        values, run = floats(cache.tagged) + kv_head * cache.head_stride, _run(ahead, 0, LANES, kv_head)
        for row in range(kv_head * group_rows, (kv_head + 1) * group_rows, 2):
            add_values(states + row * state_size, state_size, weights + row * LANES, values, offsets, size, run, step)
            run += heads.value_pitch * step


@jit(forceinline=True)
def _weigh(scores: Any, num_rows: int, passed: int, visible: int, scale: float, state: Any, pitch: int) -> None:
    """Turn a head's scores from `passed` up to `visible` into weights, and the others in their vectors into 0."""
    largest, totals = simd.splat(-math.inf), simd.splat(0.0)
    for j in range(0, visible, LANES):
        scaled = simd.where(simd.lane_numbers() < visible - j, load_all(scores, j * num_rows) * scale, -math.inf)
        if j < passed:
            scaled = simd.where(simd.lane_numbers() < passed - j, -math.inf, scaled)
        store_all(scores, j * num_rows, scaled)
        largest = simd.maximum(largest, scaled)
    peak = raise_peaks(state, pitch, simd.splat(simd.largest(largest)))
    for j in range(0, visible, LANES):
        weights = simd.exp2_up_to_0(load_all(scores, j * num_rows) - peak)
        store_all(scores, j * num_rows, weights)
        totals += weights
    store_all(state, pitch, load_all(state, pitch) + simd.total(totals))


@jit
def _find_places(offsets: Any, cache: Cache, pages: Any, first: int, start: int, end: int) -> None:
    """The offsets of 16 places from `first` on. Those before `start` or from `end` on repeat the nearest between."""
    column, place = divmod(max(first, start), cache.page_size)
    if place + LANES <= cache.page_size and start <= first and first + LANES <= end:
        offset = pages[column] * cache.page_stride + place * cache.place_stride
        for j in range(LANES):
            offsets[j] = offset + j * cache.place_stride
        return
    for j in range(LANES):
        offsets[j] = pages[column] * cache.page_stride + place * cache.place_stride
        if start <= first + j < end - 1:
            column, place = (column, place + 1) if place + 1 < cache.page_size else (column + 1, 0)


@jit
def _join(part: int, num_parts: int, outputs: Outputs, contexts: Contexts, heads: Heads, spans: _Spans) -> None:
    num_kv_heads, group_size, _, _, size, pitch = heads
    num_heads, state_size = num_kv_heads * group_size, pitch + STATS
    for index in range(*share(contexts.num_sequences * num_heads, part, num_parts)):
        sequence, head = index // num_heads, index % num_heads
        state = float32s(spans.states) + (sequence * spans.most * num_heads + head) * state_size
        length = int32s(contexts.lengths)[sequence]
        for span in range(1, _num_spans(first_seen(length - 1, contexts.window), length, spans.invariant)):
            fold(state, state + span * num_heads * state_size, pitch)
        finish_head(outputs, sequence, head, size, state, state[pitch + LANES], state[pitch])
