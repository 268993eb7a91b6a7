"""Causal prefill attention on the CPU.

The queries of one KV head lie along the lanes, so the softmax needs no sum across lanes, and both products are the
same register tile.
"""

import math
from typing import Any

from torch import Tensor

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
from crossrank.kernels.cpu import tiles
from crossrank.kernels.cpu.paged import Cache, cached_head
from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of
from crossrank.kernels.cpu.tiles import TILE_ROWS
from crossrank.kernels.sequences.cpu import check_starts
from crossrank.numerics.pointers import clear, float32s, int32s, load_all, prefetch, store_all, widen
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_KEYS = 64
_PANEL = 2 * LANES  # queries whose scores and sums stay in the first-level cache


def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    scale: float,
    gate: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    window: int,
    sinks: Tensor | None,
) -> None:
    check_starts(starts, q.shape[0])
    contexts, heads = checked_contexts(page_table, lengths, k_cache, window, starts), Heads.of(q, v_cache, LANES)
    num_parts, padded = threads.num_parts(q.numel() * LANES), heads.pitch
    # A task's queries share each block of keys, which is widened once. They and their sums stay in the second cache.
    num_queries = 512 if heads.size <= 64 else 256 if heads.size <= 256 else 128
    part_bytes = 4 * (2 * _KEYS * (padded + LANES) + num_queries * (2 * padded + 3) + _KEYS * _PANEL)
    threads.run(
        _attend, num_parts, Rows.of(q), Cache.of(k_cache), Cache.of(v_cache), Outputs.of(out, gate, lse, sinks),
        contexts, tape.address(starts), heads, num_queries, Scratch.of("attention", num_parts, part_bytes),
        scale * LOG2_E,
    )  # fmt: skip


@jit
def _attend(
    part: int, num_parts: int, q: Rows, k_cache: Cache, v_cache: Cache, outputs: Outputs,
    contexts: Contexts, starts_ptr: int, heads: Heads, num_queries: int, scratch: Scratch, scale: float,
) -> None:  # fmt: skip
    table_ptr, width, lengths_ptr, num_sequences, window = contexts
    num_kv_heads, group_size, size, padded, value_size, _ = heads
    page_size, pitch, task = k_cache.page_size, padded + LANES, -1
    keys = float32s(scratch_of(scratch, part))  # [key][pitch]; also holds 16 queries on their way in or out
    values = keys + _KEYS * pitch
    queries = values + _KEYS * pitch  # [vector][padded][16]
    sums = queries + num_queries * padded  # likewise
    peaks = sums + num_queries * padded
    totals = peaks + num_queries
    places = totals + num_queries  # each query's place in the context, counted from the task's first
    scores = places + num_queries  # [vector of the panel][key][16]

    for sequence in range(num_sequences):
        start, pages = int32s(starts_ptr)[sequence], int32s(table_ptr) + sequence * width
        num_new = int32s(starts_ptr)[sequence + 1] - start
        num_tiles = (num_new * group_size + num_queries - 1) // num_queries
        for index in range(num_tiles * num_kv_heads):
            task += 1
            if task % num_parts != part:
                continue
            # Query r of a KV head is head r % group_size of token r // group_size.
            first, kv_head = index // num_kv_heads * num_queries, index % num_kv_heads
            count = min(num_new * group_size - first, num_queries)
            first_place = int32s(lengths_ptr)[sequence] - num_new + first // group_size

            num_lanes = (count + LANES - 1) // LANES * LANES
            clear(sums, num_lanes * padded)
            for r in range(num_lanes):
                token, head = divmod(first + min(r, count - 1), group_size)
                query = row_at(q, start + token, kv_head * group_size + head)
                widen(keys + r % LANES * pitch, query, size)
                peaks[r], totals[r], places[r] = LOWEST, 0.0, token - first // group_size
                if r % LANES == LANES - 1:
                    for i in range(0, padded, LANES):
                        tiles.transpose(queries + (r // LANES * padded + i) * LANES, LANES, keys + i, pitch)

            end = first_place + int(places[count - 1]) + 1
            for block in range(first_seen(first_place, window), end, _KEYS):
                for j in range(min(end - block, _KEYS)):
                    column, place = divmod(block + j, page_size)
                    widen(keys + j * pitch, cached_head(k_cache, pages[column], place, kv_head), size)
                    widen(values + j * pitch, cached_head(v_cache, pages[column], place, kv_head), value_size)
                for r in range(0, num_lanes, _PANEL):
                    # A head's rows lie too far apart for the processor to fetch the next block by itself.
                    ahead = block + _KEYS + r * _KEYS // num_queries
                    for j in range(ahead, min(ahead + _PANEL * _KEYS // num_queries, end)):
                        column, place = divmod(j, page_size)
                        for i in range(0, size, LANES):
                            prefetch(cached_head(k_cache, pages[column], place, kv_head), i)
                            prefetch(cached_head(v_cache, pages[column], place, kv_head), i)
                    num_vectors = min(num_lanes - r, _PANEL) // LANES
                    num_keys = min(first_place + int(places[r + num_vectors * LANES - 1]) + 1 - block, _KEYS)
                    if num_keys <= 0 or first_seen(first_place + int(places[r]), window) >= block + _KEYS:
                        continue
                    for j in range(0, num_keys, TILE_ROWS):
                        tiles.multiply(
                            scores + j * LANES, _KEYS * LANES, keys + j * pitch, pitch, 1, num_keys - 1 - j,
                            queries + r * padded, padded * LANES, num_vectors, size, False, keys, 0,
                        )  # fmt: skip
                    for lane in range(r, r + num_vectors * LANES, LANES):
                        visible = load_all(places, lane) + min(first_place + 1 - block, _KEYS)
                        passed = load_all(places, lane) + (first_place + 1 - window - block if window else -num_queries)
                        state = peaks + lane, totals + lane, sums + lane * padded
                        _weigh(scores + (lane - r) * _KEYS, num_keys, passed, visible, scale, state, value_size)
                    for i in range(0, value_size, TILE_ROWS):
                        tiles.multiply(
                            sums + (r * padded + i * LANES), padded * LANES, values + i, 1, pitch, TILE_ROWS,
                            scores, _KEYS * LANES, num_vectors, num_keys, True, values, 0,
                        )  # fmt: skip

            for r in range(count):
                if r % LANES == 0:
                    for i in range(0, padded, LANES):
                        tiles.transpose(keys + i, pitch, sums + (r * padded + i * LANES), LANES)
                token, head = divmod(first + r, group_size)
                head += kv_head * group_size
                finish_head(outputs, start + token, head, value_size, keys + r % LANES * pitch, peaks[r], totals[r])


@jit
def _weigh(scores: Any, num_keys: int, passed: Any, visible: Any, scale: float, state: Any, size: int) -> None:
    """Turn 16 queries' scores into weights under a new peak, and decay what they have summed so far.

    Each query sees the keys from `passed` up to `visible`.
    """
    peaks, totals, sums = state
    peak = old_peak = load_all(peaks, 0)
    num_seen = int(-simd.largest(0.0 - visible))  # by every query
    num_passed = int(simd.largest(passed))  # by some query
    for j in range(num_keys):
        scaled = load_all(scores, j * LANES) * scale
        if j >= num_seen:
            scaled = simd.where(j < visible, scaled, -math.inf)
        if j < num_passed:
            scaled = simd.where(j < passed, -math.inf, scaled)
        store_all(scores, j * LANES, scaled)
        peak = simd.maximum(peak, scaled)
    decay, total = simd.exp2_up_to_0(old_peak - peak), simd.splat(0.0)
    for j in range(num_keys):
        weights = simd.exp2_up_to_0(load_all(scores, j * LANES) - peak)
        store_all(scores, j * LANES, weights)
        total += weights
    store_all(peaks, 0, peak)
    store_all(totals, 0, simd.fma(load_all(totals, 0), decay, total))
    if simd.total(peak - old_peak) != 0:
        for i in range(size):
            store_all(sums, i * LANES, load_all(sums, i * LANES) * decay)
