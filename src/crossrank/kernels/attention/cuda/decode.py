"""Decode attention. A program takes one part of a context, for the query heads that share a KV head."""

import triton
import triton.language as tl

from crossrank.kernels.attention.cuda import tiles
from crossrank.kernels.attention.cuda.parts import Parts, find_part, merge, part_range, store_part, store_span
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    Form,
    Outputs,
    as_cache,
    attend,
    empty_softmax,
    pages_are_valid,
)
from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def paged_decode(q, k_cache, v_cache, page_table, lengths, scale, gate, out, lse, window, sinks):
    num_sequences, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    block_d = max(16, next_power_of_2(size))
    limits = limits_of(q.device)
    tile = tiles.for_decode(block_d, q.dtype, limits)
    group = num_heads // num_kv_heads
    num_head_tiles = num_kv_heads * cdiv(group, tile.rows)
    budget = max(1, tile.resident * limits.multiprocessors // num_head_tiles)
    capacity = page_table.shape[1] * page_size
    parts = Parts.empty(q, block_d, min(window or capacity, capacity), budget)
    _decode_parts[(len(parts.sums) * num_head_tiles,)](
        Strided.of(q), as_cache(k_cache), as_cache(v_cache), page_table, lengths,
        parts, num_sequences, page_table.shape[1], num_pages, budget, scale * LOG2_E,
        Form(num_kv_heads, group, size, page_size, tile.rows, tile.places, block_d, window),
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(q),
    )  # fmt: skip
    merge(parts, Outputs.of(gate, out, lse, sinks), budget)


@triton.jit(do_not_specialize=["table_ptr", "lengths_ptr", "num_sequences", "table_width", "num_pages", "budget"])
def _decode_parts(
    queries, k_cache, v_cache, table_ptr, lengths_ptr, parts, num_sequences, table_width, num_pages, budget, scale,
    F: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (F.group + F.block_m - 1) // F.block_m
    part, head_tile = tl.program_id(0) // (F.kv_heads * TILES), tl.program_id(0) % (F.kv_heads * TILES)
    await_inputs()
    sequence, length, first_part, num_parts = find_part(
        part, lengths_ptr, num_sequences, table_width * F.page, budget, F.window
    )
    if num_parts == 0:
        return
    if (part == first_part) & (head_tile == 0):
        store_span(parts, sequence, first_part, num_parts)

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
    valid = pages_are_valid(table_ptr, tl.maximum(start, lowest), end, table_width, num_pages, F.page)
    end = tl.where(valid, end, 0)
    acc, peak, total = empty_softmax(F.block_m, F.block_d)
    acc, peak, total = attend(
        acc, peak, total, q, k_cache, v_cache, kv_head, table_ptr, start, end, lowest, lowest, end, scale, F, True
    )
    rows = part * (F.kv_heads * F.group) + heads
    store_part(parts, rows, in_group < F.group, acc, peak, tl.where(valid, total, float("nan")))
