"""Decode attention on the CPU. A context is cut into spans by its length alone, so threads change no bit."""

import math
from typing import Any

from torch import Tensor

from crossrank.kernels.attention.cpu.blocks import KEYS_AT_ONCE, STEP, add_values, score_keys
from crossrank.kernels.attention.cpu.shared import (
    LOG2_E,
    LOWEST,
    Contexts,
    Heads,
    Outputs,
    checked_contexts,
    finish_head,
    first_seen,
)
from crossrank.kernels.cpu import mixed
from crossrank.kernels.cpu.paged import Cache
from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of, share
from crossrank.numerics.pointers import clear, copy, float32s, floats, int32s, int64s, load_all, store_all
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_MAX_SPANS, _MIN_SPAN = 16, 256
_TABLE_BYTES = 8 * 2 * LANES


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
) -> None:
    contexts = checked_contexts(page_table, lengths, k_cache, window)
    (num_sequences, num_heads, _), heads = q.shape, Heads.of(q, v_cache, STEP)
    capacity = page_table.shape[1] * k_cache.shape[1]
    num_parts = threads.num_parts(q.numel() * min(window or capacity, capacity))
    # A span leaves each head's values, then a vector of its peak and one of its totals.
    spans = tape.scratch(
        "attention spans", 4 * num_sequences * _MAX_SPANS * num_heads * (heads.value_pitch + 2 * LANES)
    )
    part_bytes = _TABLE_BYTES + 4 * (num_heads + heads.num_kv_heads) * (2 * heads.pitch + 3 * LANES)
    threads.run(
        _attend, num_parts, Rows.of(q), Cache.of(k_cache), Cache.of(v_cache), contexts, heads, spans,
        Scratch.of("attention", num_parts, part_bytes), scale * LOG2_E,
    )  # fmt: skip
    threads.run(_join, threads.num_parts(q.numel()), Outputs.of(out, gate, lse, sinks), contexts, heads, spans)


@jit
def _spans(length: int) -> tuple[int, int]:
    """How many spans a context has, at least one, and their size."""
    size = max((length + _MAX_SPANS * LANES - 1) // (_MAX_SPANS * LANES) * LANES, _MIN_SPAN)
    return max((length + size - 1) // size, 1), size


@jit
def _attend(
    part: int, num_parts: int, q: Rows, k_cache: Cache, v_cache: Cache, contexts: Contexts, heads: Heads,
    spans_ptr: int, scratch: Scratch, scale: float,
) -> None:  # fmt: skip
    table_ptr, width, lengths_ptr, num_sequences, window = contexts
    num_kv_heads, group_size, size, pitch, value_size, value_pitch = heads
    k_ptr, k_page, k_place, k_head, page_size = k_cache
    v_ptr, _, v_place, v_head, _ = v_cache
    num_heads, state_size, task = num_kv_heads * group_size, value_pitch + 2 * LANES, -1
    # Heads go in pairs, so an odd group has a spare row, which repeats its last head.
    group_rows = group_size + group_size % 2
    num_rows = num_kv_heads * group_rows
    # A KV head's pairs share the prefetch of one run of memory: its own places, or its share of all the heads'.
    k_run = k_head * LANES if k_head < k_place else k_head
    v_run = v_head * KEYS_AT_ONCE if v_head < v_place else v_head
    step = (STEP + group_rows - 1) // group_rows
    offsets = int64s(scratch_of(scratch, part))
    queries = float32s(scratch_of(scratch, part) + _TABLE_BYTES)  # [row][pitch]
    states = queries + num_rows * pitch  # [row][state_size]
    scores = states + num_rows * state_size  # [row][16]
    for sequence in range(num_sequences):
        length, pages = int32s(lengths_ptr)[sequence], int32s(table_ptr) + sequence * width
        lowest = first_seen(length - 1, window)
        num_spans, span_size = _spans(length - lowest)
        for span in range(num_spans):
            task += 1
            if task % num_parts != part:
                continue
            clear(queries, num_rows * (pitch + state_size))  # the states too
            for row in range(num_rows):
                head = row // group_rows * group_size + min(row % group_rows, group_size - 1)
                mixed.widen(queries + row * pitch, row_at(q, sequence, head), size)
                store_all(states + row * state_size, value_pitch, simd.splat(LOWEST))
            first, end = lowest + span * span_size, min(lowest + (span + 1) * span_size, length)
            # The products with a block's keys prefetch its values, and those with its values the next block's keys.
            for block in range(first, end, LANES):
                _find_block(offsets, k_cache, v_cache, pages, page_size, block, end)
                for j in range(0, LANES, KEYS_AT_ONCE):
                    for kv_head in range(num_kv_heads):
                        keys = floats(k_ptr) + kv_head * k_head
                        ahead = floats(v_ptr) + (offsets[LANES + j] + kv_head * v_run)
                        for row in range(kv_head * group_rows, (kv_head + 1) * group_rows, 2):
                            pair = queries + row * pitch
                            score_keys(scores + (row * LANES + j), pair, pitch, keys, offsets + j, size, ahead, step)
                            ahead += KEYS_AT_ONCE * pitch // LANES * step
                for row in range(num_rows):
                    _weigh(scores + row * LANES, end - block, scale, states + row * state_size, value_pitch)
                column, place = divmod(min(block + LANES, length - 1), page_size)
                for kv_head in range(num_kv_heads):
                    values = floats(v_ptr) + kv_head * v_head
                    ahead = floats(k_ptr) + (pages[column] * k_page + place * k_place + kv_head * k_run)
                    for row in range(kv_head * group_rows, (kv_head + 1) * group_rows, 2):
                        sums, weights = states + row * state_size, scores + row * LANES
                        add_values(sums, state_size, weights, values, offsets + LANES, value_size, ahead, step)
                        ahead += value_pitch * step
            kept = float32s(spans_ptr) + (sequence * _MAX_SPANS + span) * num_heads * state_size
            for head in range(num_heads):
                state = states + (head // group_size * group_rows + head % group_size) * state_size
                mixed.put_in_order(state, floats(v_ptr), value_pitch)
                copy(kept + head * state_size, state, state_size)


@jit(forceinline=True)
def _weigh(scores: Any, count: int, scale: float, state: Any, pitch: int) -> None:
    """Turn a head's first `count` scores into weights, and the others into 0. Few blocks raise the peak."""
    scaled = simd.where(simd.lane_numbers() < count, load_all(scores, 0) * scale, -math.inf)
    peak, totals = load_all(state, pitch), load_all(state, pitch + LANES)
    largest = simd.largest(scaled)
    if largest > state[pitch]:
        decay, peak = simd.exp2_up_to_0(peak - largest), simd.splat(largest)
        totals *= decay
        store_all(state, pitch, peak)
        for i in range(0, pitch, LANES):
            store_all(state, i, load_all(state, i) * decay)
    weights = simd.exp2_up_to_0(scaled - peak)
    store_all(scores, 0, weights)
    store_all(state, pitch + LANES, totals + weights)


@jit
def _find_block(offsets: Any, k_cache: Cache, v_cache: Cache, pages: Any, page_size: int, start: int, end: int) -> None:
    """The offsets of 16 places' keys, then of their values. Places from `end` on repeat the last one."""
    column, place = divmod(start, page_size)
    if place + LANES <= page_size and start + LANES <= end:
        key = pages[column] * k_cache.page_stride + place * k_cache.place_stride
        value = pages[column] * v_cache.page_stride + place * v_cache.place_stride
        for j in range(LANES):
            offsets[j], offsets[LANES + j] = key + j * k_cache.place_stride, value + j * v_cache.place_stride
        return
    for j in range(LANES):
        offsets[j] = pages[column] * k_cache.page_stride + place * k_cache.place_stride
        offsets[LANES + j] = pages[column] * v_cache.page_stride + place * v_cache.place_stride
        if start + j + 1 < end:
            column, place = (column, place + 1) if place + 1 < page_size else (column + 1, 0)


@jit
def _join(part: int, num_parts: int, outputs: Outputs, contexts: Contexts, heads: Heads, spans_ptr: int) -> None:
    num_kv_heads, group_size, _, _, size, pitch = heads
    num_heads, state_size = num_kv_heads * group_size, pitch + 2 * LANES
    for index in range(*share(contexts.num_sequences * num_heads, part, num_parts)):
        sequence, head = index // num_heads, index % num_heads
        first = float32s(spans_ptr) + (sequence * _MAX_SPANS * num_heads + head) * state_size
        peak, totals = load_all(first, pitch), load_all(first, pitch + LANES)
        length = int32s(contexts.lengths)[sequence]
        for span in range(1, _spans(length - first_seen(length - 1, contexts.window))[0]):
            other = first + span * num_heads * state_size
            old_peak, peak = peak, simd.maximum(peak, load_all(other, pitch))
            decay, weight = simd.exp2_up_to_0(old_peak - peak), simd.exp2_up_to_0(load_all(other, pitch) - peak)
            totals = totals * decay + load_all(other, pitch + LANES) * weight
            for i in range(0, pitch, LANES):
                store_all(first, i, load_all(first, i) * decay + load_all(other, i) * weight)
        finish_head(outputs, sequence, head, size, first, simd.largest(peak), simd.total(totals))
