"""Causal attention of new tokens. A tile's rows are (token, query head) pairs that share one KV head."""

import triton
import triton.language as tl

from crossrank.kernels.attention.cuda import tiles
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    attend,
    cache_strides,
    empty_softmax,
    pages_are_valid,
    store_result,
)
from crossrank.kernels.sequences.cuda import find_tile, max_tiles
from crossrank.toolchain.cuda.cards import limits_of


def paged_prefill(q, k_cache, v_cache, page_table, lengths, starts, scale, gate, out, lse):
    num_tokens, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    block_d = max(16 if q.element_size() == 4 else 64, triton.next_power_of_2(size))
    tile = tiles.for_prefill(block_d, q.dtype, limits_of(q.device))
    group = num_heads // num_kv_heads
    _prefill[(max_tiles(num_tokens * group, len(lengths), tile.rows) * num_kv_heads,)](
        q, q.stride(), k_cache, cache_strides(k_cache), v_cache, cache_strides(v_cache), page_table, lengths, starts,
        gate, None if gate is None else gate.stride(), out, out.stride(), lse, None if lse is None else lse.stride(0),
        num_tokens, len(lengths), page_table.shape[1], num_pages, scale * LOG2_E,
        num_kv_heads, group, size, page_size, tile.rows, tile.places, block_d,
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "table_ptr",
        "lengths_ptr",
        "starts_ptr",
        "num_tokens",
        "num_sequences",
        "table_width",
        "num_pages",
    ]
)
def _prefill(
    q_ptr, q_strides, k_ptr, k_strides, v_ptr, v_strides, table_ptr, lengths_ptr, starts_ptr,
    gate_ptr, gate_strides, out_ptr, out_strides, lse_ptr, lse_stride,
    num_tokens, num_sequences, table_width, num_pages, scale,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    # Late tokens see the most, so their tiles go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = (program % KV_HEADS).to(tl.int64)
    sequence, start, count, first_row = find_tile(
        program // KV_HEADS, starts_ptr, num_sequences, num_tokens, GROUP, BLOCK_M
    )
    if first_row >= count * GROUP:
        return
    rows = first_row + tl.arange(0, BLOCK_M)
    tokens, heads, dims = start + rows // GROUP, kv_head * GROUP + rows % GROUP, tl.arange(0, BLOCK_D)
    q_ptrs = q_ptr + (tokens * q_strides[0] + heads * q_strides[1])[:, None] + dims[None, :]
    q = tl.load(q_ptrs, (rows < count * GROUP)[:, None] & (dims < D)[None, :], 0.0)

    length = tl.load(lengths_ptr + sequence)
    context = length - count
    end = tl.minimum(context + (first_row + BLOCK_M - 1) // GROUP + 1, length)
    table_ptr += sequence * table_width
    valid = pages_are_valid(table_ptr, 0, end, table_width, num_pages, PAGE)
    end = tl.where(valid, end, 0)
    seen_by_all = tl.maximum(tl.minimum(context + first_row // GROUP + 1, end), 0) // BLOCK_N * BLOCK_N
    visible = tl.minimum(context + rows // GROUP + 1, end)[:, None]
    k_ptr += kv_head * k_strides[2]
    v_ptr += kv_head * v_strides[2]
    acc, peak, total = empty_softmax(BLOCK_M, BLOCK_D)
    acc, peak, total = attend(
        acc, peak, total, q, k_ptr, k_strides, v_ptr, v_strides, table_ptr, 0, seen_by_all, None, scale,
        D, PAGE, BLOCK_N, False,
    )  # fmt: skip
    acc, peak, total = attend(
        acc, peak, total, q, k_ptr, k_strides, v_ptr, v_strides, table_ptr, seen_by_all, end, visible, scale,
        D, PAGE, BLOCK_N, True,
    )  # fmt: skip
    store_result(
        acc, peak, tl.where(valid, total, float("nan")), tokens, heads, dims, rows < count * GROUP,
        gate_ptr, gate_strides, out_ptr, out_strides, lse_ptr, lse_stride, D,
    )  # fmt: skip
