"""Causal prefill attention on the CPU.

The queries of one KV head lie along the lanes, so the softmax needs no sum across lanes, and both products are the
same register tile. Its blocks and splits lie at fixed places, so it is always invariant.
"""

import math
from typing import Any

from torch import Tensor

from crossrank.kernels.attention.cpu.shared import (
    LOG2_E,
    Contexts,
    Heads,
    Outputs,
    checked_contexts,
    finish_head,
    first_seen,
)
from crossrank.kernels.attention.cpu.softmax import BLOCK, STATS, fold, make_empty, raise_peaks, split_end
from crossrank.kernels.cpu import tiles
from crossrank.kernels.cpu.paged import Cache, cached_head
from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of
from crossrank.kernels.cpu.tiles import TILE_ROWS
from crossrank.kernels.sequences.cpu import check_starts
from crossrank.numerics.pointers import clear, float32s, int32s, load_all, prefetch, store_all, widen
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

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
    invariant: bool = False,
) -> None:
    check_starts(starts, q.shape[0])
    contexts, heads = checked_contexts(page_table, lengths, k_cache, window, starts), Heads.of(q, v_cache, LANES)
    num_parts, padded = threads.num_parts(q.numel() * LANES), heads.pitch
    # A task's queries share each block of keys, which is widened once. They and their sums stay in the second cache.
    num_queries = 512 if heads.size <= 64 else 256 if heads.size <= 256 else 128
    part_bytes = 4 * (2 * BLOCK * (padded + LANES) + num_queries * (3 * padded + 5) + BLOCK * _PANEL + LANES * LANES)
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
    num_kv_heads, group_size, size, padded, value_size, value_pitch = heads
    page_size, pitch, task = k_cache.page_size, padded + LANES, -1
    keys = float32s(scratch_of(scratch, part))  # [key][pitch]; also holds 16 queries on their way in or out
    values = keys + BLOCK * pitch
    queries = values + BLOCK * pitch  # [vector][padded][16]
    num_sums = value_pitch * LANES
    state_size = num_sums + STATS
    folded = queries + num_queries * padded  # [vector][state_size]: the first split, and the others once they end
    latest = folded + num_queries // LANES * state_size
    places = latest + num_queries // LANES * state_size  # each query's in the context, counted from the task's first
    scores = places + num_queries  # [vector of the panel][key][16]
    totals = scores + BLOCK * _PANEL  # [16][16]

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
            for r in range(num_lanes):
                token, head = divmod(first + min(r, count - 1), group_size)
                query = row_at(q, start + token, kv_head * group_size + head)
                widen(keys + r % LANES * pitch, query, size)
                places[r] = token - first // group_size
                if r % LANES == LANES - 1:
                    for i in range(0, padded, LANES):
                        tiles.transpose(queries + (r // LANES * padded + i) * LANES, LANES, keys + i, pitch)

            lowest, end = first_seen(first_place, window), first_place + int(places[count - 1]) + 1
            states, boundary = folded, split_end(lowest)
            _make_all_empty(folded, num_lanes, num_sums)
            for block in range(lowest - lowest % BLOCK, end, BLOCK):
                if block == boundary:
                    states, boundary = latest, split_end(block)
                    _make_all_empty(latest, num_lanes, num_sums)
                for j in range(min(end - block, BLOCK)):
                    column, place = divmod(max(block + j, lowest), page_size)
                    widen(keys + j * pitch, cached_head(k_cache, pages[column], place, kv_head), size)
                    widen(values + j * pitch, cached_head(v_cache, pages[column], place, kv_head), value_size)
                for r in range(0, num_lanes, _PANEL):
                    # A head's rows lie too far apart for the processor to fetch the next block by itself.
                    ahead = block + BLOCK + r * BLOCK // num_queries
                    for j in range(ahead, min(ahead + _PANEL * BLOCK // num_queries, end)):
                        column, place = divmod(j, page_size)
                        for i in range(0, size, LANES):
                            prefetch(cached_head(k_cache, pages[column], place, kv_head), i)
                            prefetch(cached_head(v_cache, pages[column], place, kv_head), i)
                    num_vectors = min(num_lanes - r, _PANEL) // LANES
                    num_keys = min(first_place + int(places[r + num_vectors * LANES - 1]) + 1 - block, BLOCK)
                    if num_keys <= 0 or first_seen(first_place + int(places[r]), window) >= block + BLOCK:
                        continue
                    for j in range(0, num_keys, TILE_ROWS):
                        tiles.multiply(
                            scores + j * LANES, BLOCK * LANES, keys + j * pitch, pitch, 1, num_keys - 1 - j,
                            queries + r * padded, padded * LANES, num_vectors, size, False, keys, 0,
                        )  # fmt: skip
                    for lane in range(r, r + num_vectors * LANES, LANES):
                        visible = load_all(places, lane) + min(first_place + 1 - block, BLOCK)
                        passed = load_all(places, lane) + (first_place + 1 - window - block if window else -num_queries)
                        weights, state = scores + (lane - r) * BLOCK, states + lane // LANES * state_size
                        _weigh(weights, num_keys, passed, visible, scale, state, num_sums, totals)
                    for i in range(0, value_size, TILE_ROWS):
                        tiles.multiply(
                            states + (r // LANES * state_size + i * LANES), state_size, values + i, 1, pitch, TILE_ROWS,
                            scores, BLOCK * LANES, num_vectors, num_keys, True, values, 0,
                        )  # fmt: skip
                if block >= split_end(lowest) and block + BLOCK >= min(boundary, end):
                    for i in range(0, num_lanes // LANES * state_size, state_size):
                        fold(folded + i, latest + i, num_sums)

            for r in range(count):
                state, lane = folded + r // LANES * state_size, r % LANES
                if lane == 0:
                    for i in range(0, value_pitch, LANES):
                        tiles.transpose(keys + i, pitch, state + i * LANES, LANES)
                token, head = divmod(first + r, group_size)
                head += kv_head * group_size
                total, peak = state[num_sums + lane], state[num_sums + LANES + lane]
                finish_head(outputs, start + token, head, value_size, keys + lane * pitch, peak, total)


@jit
def _make_all_empty(states: Any, num_lanes: int, num_sums: int) -> None:
    for vector in range(num_lanes // LANES):
        make_empty(states + vector * (num_sums + STATS), num_sums)


@jit
def _weigh(
    scores: Any, num_keys: int, passed: Any, visible: Any, scale: float, state: Any, size: int, totals: Any
) -> None:
    """Turn 16 queries' scores into weights under a new peak, and decay what they have summed so far.

    Each query sees the keys from `passed` up to `visible`. `totals` is room for 16 vectors, in which the weights are
    added as decode adds them, with its keys along the lanes.
    """
    largest = simd.splat(-math.inf)
    num_seen = int(-simd.largest(0.0 - visible))  # by every query
    num_passed = int(simd.largest(passed))  # by some query
    for j in range(num_keys):
        scaled = load_all(scores, j * LANES) * scale
        if j >= num_seen:
            scaled = simd.where(j < visible, scaled, -math.inf)
        if j < num_passed:
            scaled = simd.where(j < passed, -math.inf, scaled)
        store_all(scores, j * LANES, scaled)
        largest = simd.maximum(largest, scaled)
    peaks = raise_peaks(state, size, largest)
    clear(totals, LANES * LANES)
    for j in range(num_keys):
        weights = simd.exp2_up_to_0(load_all(scores, j * LANES) - peaks)
        store_all(scores, j * LANES, weights)
        store_all(totals, j % LANES * LANES, load_all(totals, j % LANES * LANES) + weights)
    for half in 8 * LANES, 4 * LANES, 2 * LANES, LANES:
        for i in range(0, half, LANES):
            store_all(totals, i, load_all(totals, i) + load_all(totals, half + i))
    store_all(state, size, load_all(state, size) + load_all(totals, 0))
