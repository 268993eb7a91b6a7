"""Causal attention of new tokens. A tile's rows are (token, query head) pairs that share one KV head."""

import triton
import triton.language as tl

from crossrank.kernels.attention.cuda import hopper, tiles
from crossrank.kernels.attention.cuda.roles import can_specialise
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    Form,
    Outputs,
    as_cache,
    attend,
    empty_softmax,
    fold,
    pages_are_valid,
    store_result,
)
from crossrank.kernels.cuda import is_aligned
from crossrank.kernels.sequences.cuda import find_tile, max_tiles
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.cuda.sizes import next_power_of_2

# In tiles. A shorter window is one masked loop, since each of three would end before its pipeline had filled.
_LONG_WINDOW = tl.constexpr(8)


def paged_prefill(
    q, k_cache, v_cache, page_table, lengths, starts, scale, gate, out, lse, window, sinks, invariant=False
):
    num_tokens, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    outputs = Outputs.of(gate, out, lse, sinks)
    is_usual = (size, invariant) in hopper.PLACES and q.itemsize == 2 and scale > 0 and not window
    tensors = (tensor for tensor in (q, k_cache, v_cache, gate, out) if tensor is not None)
    if is_usual and can_specialise(limits_of(q.device)) and all(map(is_aligned, tensors)):
        return hopper.paged_prefill(q, k_cache, v_cache, page_table, lengths, starts, scale, outputs, invariant)
    block_d = max(16 if q.element_size() == 4 else 64, next_power_of_2(size))
    tile = (tiles.for_invariant_prefill if invariant else tiles.for_prefill)(block_d, q.dtype, limits_of(q.device))
    group = num_heads // num_kv_heads
    _prefill[(max_tiles(num_tokens * group, len(lengths), tile.rows) * num_kv_heads,)](
        Strided.of(q), as_cache(k_cache), as_cache(v_cache), page_table, lengths, starts,
        outputs, num_tokens, len(lengths), page_table.shape[1], num_pages, scale * LOG2_E,
        Form(num_kv_heads, group, size, page_size, tile.rows, tile.places, block_d, window, invariant),
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=not invariant,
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
    queries, k_cache, v_cache, table_ptr, lengths_ptr, starts_ptr, outputs, num_tokens, num_sequences, table_width,
    num_pages, scale, F: tl.constexpr,
):  # fmt: skip
    # Late tokens see the most, so their tiles go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = (program % F.kv_heads).to(tl.int64)
    sequence, start, count, first_row = find_tile(
        program // F.kv_heads, starts_ptr, num_sequences, num_tokens, F.group, F.block_m
    )
    if first_row >= count * F.group:
        return
    rows = first_row + tl.arange(0, F.block_m)
    tokens, heads, dims = start + rows // F.group, kv_head * F.group + rows % F.group, tl.arange(0, F.block_d)
    q_ptrs = queries.ptr + (tokens * queries.strides[0] + heads * queries.strides[1])[:, None] + dims[None, :]
    q = tl.load(q_ptrs, (rows < count * F.group)[:, None] & (dims < F.size)[None, :], 0.0)

    length = tl.load(lengths_ptr + sequence)
    context = length - count
    end = tl.minimum(context + (first_row + F.block_m - 1) // F.group + 1, length)
    table_ptr += sequence * table_width
    lowest = 0
    if F.window > 0:
        lowest = tl.maximum(context + first_row // F.group + 1 - F.window, 0)
    valid = pages_are_valid(table_ptr, lowest, end, table_width, num_pages, F.page)
    end = tl.where(valid, end, 0)
    seen_by_all = tl.maximum(tl.minimum(context + first_row // F.group + 1, end), 0) // F.block_n * F.block_n
    visible = tl.minimum(context + rows // F.group + 1, end)[:, None]
    empty = empty_softmax(F.block_m, F.block_d)
    states = (empty, empty) if F.invariant else (empty,)
    passed, first = (context + rows // F.group + 1 - F.window)[:, None], 0
    if F.window > 0:
        first = lowest // F.block_n * F.block_n
    if F.window > 0 and F.window < _LONG_WINDOW * F.block_n:
        seen_by_all = first
    else:
        if F.window > 0:
            passed_by_some = tl.maximum(context + (first_row + F.block_m - 1) // F.group + 1 - F.window, 0)
            inner = tl.minimum(tl.cdiv(passed_by_some, F.block_n) * F.block_n, seen_by_all)
            states = attend(
                states, q, k_cache, v_cache, kv_head, table_ptr, first, inner, lowest, passed, visible, scale, F, True
            )
            first = inner
        states = attend(
            states, q, k_cache, v_cache, kv_head, table_ptr, first, seen_by_all, lowest, None, None, scale, F, False
        )
    states = attend(
        states, q, k_cache, v_cache, kv_head, table_ptr, seen_by_all, end, lowest, passed, visible, scale, F, True
    )
    acc, peak, total = fold(states[1], states[0]) if F.invariant else states[0]
    total = tl.where(valid, total, float("nan"))
    store_result(acc, peak, total, tokens, heads, dims, rows < count * F.group, outputs, F.size)
