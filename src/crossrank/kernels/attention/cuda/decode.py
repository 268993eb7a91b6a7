"""Decode attention. A program takes one part of a context, for the query heads that share a KV head.

In the invariant form it takes the fixed splits that begin in its part, and leaves a result for each.
"""

import triton
import triton.language as tl

from crossrank.kernels.attention.cuda import tiles
from crossrank.kernels.attention.cuda.parts import (
    Parts,
    find_part,
    merge,
    merge_in_order,
    most_parts,
    part_range,
    store_part,
    store_span,
)
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    Form,
    Outputs,
    as_cache,
    attend,
    empty_softmax,
    pages_are_valid,
)
from crossrank.kernels.attention.cuda.splits import most_splits, split_of, split_start
from crossrank.kernels.cuda import await_inputs, early_start
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def paged_decode(q, k_cache, v_cache, page_table, lengths, scale, gate, out, lse, window, sinks, invariant=False):
    num_sequences, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    block_d = max(16, next_power_of_2(size))
    limits = limits_of(q.device)
    tile = tiles.for_decode(block_d, q.dtype, limits)
    group = num_heads // num_kv_heads
    num_head_tiles = num_kv_heads * cdiv(group, tile.rows)
    budget = max(1, tile.resident * limits.multiprocessors // num_head_tiles)
    capacity = page_table.shape[1] * page_size
    num_parts = most_parts(num_sequences, min(window or capacity, capacity), budget)
    max_splits = most_splits(capacity, window) if invariant else 0
    parts = Parts.empty(q, block_d, num_sequences * max_splits if invariant else num_parts)
    _decode_parts[(num_parts * num_head_tiles,)](
        Strided.of(q), as_cache(k_cache), as_cache(v_cache), page_table, lengths,
        parts, num_sequences, page_table.shape[1], num_pages, budget, max_splits, scale * LOG2_E,
        Form(num_kv_heads, group, size, page_size, tile.rows, tile.places, block_d, window, invariant),
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=not invariant, **early_start(q),
    )  # fmt: skip
    if invariant:
        merge_in_order(parts, Outputs.of(gate, out, lse, sinks))
    else:
        merge(parts, Outputs.of(gate, out, lse, sinks), budget)


@triton.jit(
    do_not_specialize=["table_ptr", "lengths_ptr", "num_sequences", "table_width", "num_pages", "budget", "max_splits"]
)
def _decode_parts(
    queries, k_cache, v_cache, table_ptr, lengths_ptr, parts, num_sequences, table_width, num_pages, budget, max_splits,
    scale, F: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (F.group + F.block_m - 1) // F.block_m
    part, head_tile = tl.program_id(0) // (F.kv_heads * TILES), tl.program_id(0) % (F.kv_heads * TILES)
    await_inputs()
    sequence, length, first_part, num_parts = find_part(
        part, lengths_ptr, num_sequences, table_width * F.page, budget, F.window
    )
    if num_parts == 0:
        return

    kv_head = (head_tile // TILES).to(tl.int64)
    in_group = head_tile % TILES * F.block_m + tl.arange(0, F.block_m)
    heads, dims = kv_head * F.group + in_group, tl.arange(0, F.block_d)[None, :]
    q_ptrs = queries.ptr + sequence * queries.strides[0] + heads[:, None] * queries.strides[1] + dims
    q = tl.load(q_ptrs, (in_group < F.group)[:, None] & (dims < F.size), 0.0)

    lowest = 0
    if F.window > 0:
        lowest = tl.maximum(length - F.window, 0)
    start, end = part_range(part - first_part, num_parts, lowest, length, F.block_n)
    table_ptr += sequence * table_width
    context = q, k_cache, v_cache, kv_head, table_ptr
    if F.invariant:
        lowest_split = split_of(tl.cast(lowest, tl.int32))
        first_split = tl.where(part == first_part, lowest_split, split_of(start - 1) + 1)
        end_split = split_of(end - 1) + 1
        start = tl.maximum(split_start(first_split), lowest)
        end = tl.minimum(split_start(end_split), length)
        valid = pages_are_valid(table_ptr, start, end, table_width, num_pages, F.page)
        for split in range(first_split, end_split):
            start = tl.maximum(split_start(split), lowest) // F.block_n * F.block_n
            end = tl.minimum(split_start(split + 1), length)
            rows = (sequence * max_splits + split - lowest_split) * (F.kv_heads * F.group) + heads
            _attend_and_store(context, start, end, lowest, valid, scale, parts, rows, in_group < F.group, F)
        span = sequence * max_splits, split_of(length - 1) + 1 - lowest_split
    else:
        valid = pages_are_valid(table_ptr, tl.maximum(start, lowest), end, table_width, num_pages, F.page)
        rows = part * (F.kv_heads * F.group) + heads
        _attend_and_store(context, start, end, lowest, valid, scale, parts, rows, in_group < F.group, F)
        span = first_part, num_parts
    if (part == first_part) & (head_tile == 0):
        store_span(parts, sequence, span[0], span[1])


@device_function
def _attend_and_store(context, start, end, lowest, valid, scale, parts, rows, mask, F: tl.constexpr):
    q, k_cache, v_cache, kv_head, table_ptr = context
    end, states = tl.where(valid, end, 0), (empty_softmax(F.block_m, F.block_d),)
    states = attend(states, q, k_cache, v_cache, kv_head, table_ptr, start, end, lowest, lowest, end, scale, F, True)
    acc, peak, total = states[0]
    store_part(parts, rows, mask, acc, peak, tl.where(valid, total, float("nan")))
