"""Decode attention. Each context is split into parts, as many as its share of the batch's work, and then merged."""

import torch
import triton
import triton.language as tl

from crossrank.kernels.attention.cuda import tiles
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    Form,
    Outputs,
    as_cache,
    attend,
    empty_softmax,
    pages_are_valid,
    store_result,
)
from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

# In places of the context. More parts than the merge takes at once pay only when they are long.
_SHORTEST_PART, _LONG_PART = tl.constexpr(64), tl.constexpr(256)
_MERGED_AT_ONCE = tl.constexpr(64)


def paged_decode(q, k_cache, v_cache, page_table, lengths, scale, gate, out, lse):
    num_sequences, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    block_d = max(16, next_power_of_2(size))
    limits = limits_of(q.device)
    tile = tiles.for_decode(block_d, q.dtype, limits)
    group = num_heads // num_kv_heads
    num_head_tiles = num_kv_heads * cdiv(group, tile.rows)
    budget = max(1, tile.resident * limits.multiprocessors // num_head_tiles)
    most_parts = page_table.shape[1] * page_size // _SHORTEST_PART.value + 1
    num_parts = min(budget + num_sequences - 1, num_sequences * most_parts)
    parts = q.new_empty((num_parts, num_heads, block_d), dtype=torch.float32)
    stats = q.new_empty((num_parts, num_heads, 2), dtype=torch.float32)
    spans = lengths.new_empty((num_sequences, 2))
    _decode_parts[(num_parts * num_head_tiles,)](
        Strided.of(q), as_cache(k_cache), as_cache(v_cache), page_table, lengths,
        parts, stats, spans, num_sequences, page_table.shape[1], num_pages, budget, scale * LOG2_E,
        Form(num_kv_heads, group, size, page_size, tile.rows, tile.places, block_d),
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(q),
    )  # fmt: skip
    narrow_d = min(block_d, 64)
    _merge_parts[(num_sequences * num_heads, block_d // narrow_d if num_sequences * 8 < budget else 1)](
        parts, stats, spans, Outputs.of(gate, out, lse),
        num_heads, size, block_d, narrow_d, num_warps=4, **launch_options(q),
    )  # fmt: skip


@device_function
def _load_lengths(lengths_ptr, sequences, num_sequences, capacity):
    """A length that is too long stays so, but by one place only, which bounds the number of parts."""
    return tl.minimum(tl.maximum(tl.load(lengths_ptr + sequences, sequences < num_sequences, 0), 0), capacity + 1)


@device_function
def _find_part(part, lengths_ptr, num_sequences, capacity, budget):
    """Returns the sequence that `part` belongs to, its length, its first part and its number of parts, else zeros."""
    work = tl.zeros([64], tl.float32)
    for first in range(0, num_sequences, 64):
        sequences = first + tl.arange(0, 64)
        work += _load_lengths(lengths_ptr, sequences, num_sequences, capacity).to(tl.float32)
    # The margin outweighs rounding, so the shares add up to at most the budget. A sequence without one gets one part.
    share = (budget + 0.05) / tl.maximum(tl.sum(work), 1.0)
    passed = 0
    # All are zero. The last becomes a divisor, and Triton 3.7's analysis crashes if one starts as a constant zero.
    sequence, length, first_part, num_parts = 0, 0, 0, tl.minimum(part, 0)
    for first in range(0, num_sequences, 64):
        sequences = first + tl.arange(0, 64)
        lengths = _load_lengths(lengths_ptr, sequences, num_sequences, capacity)
        useful = tl.minimum(tl.cdiv(lengths, _SHORTEST_PART), tl.maximum(lengths // _LONG_PART, _MERGED_AT_ONCE))
        counts = tl.minimum((lengths * share).to(tl.int32), useful)
        counts = tl.where(sequences < num_sequences, tl.maximum(counts, 1), 0)
        ends = passed + tl.cumsum(counts)
        own = (ends - counts <= part) & (part < ends)
        sequence += tl.sum(tl.where(own, sequences, 0))
        length += tl.sum(tl.where(own, lengths, 0))
        first_part += tl.sum(tl.where(own, ends - counts, 0))
        num_parts += tl.sum(tl.where(own, counts, 0))
        passed += tl.sum(counts)
    return tl.cast(sequence, tl.int64), length, first_part, num_parts


@triton.jit(do_not_specialize=["table_ptr", "lengths_ptr", "num_sequences", "table_width", "num_pages", "budget"])
def _decode_parts(
    queries, k_cache, v_cache, table_ptr, lengths_ptr, parts_ptr, stats_ptr, spans_ptr, num_sequences, table_width,
    num_pages, budget, scale, F: tl.constexpr,
):  # fmt: skip
    TILES: tl.constexpr = (F.group + F.block_m - 1) // F.block_m
    part, head_tile = tl.program_id(0) // (F.kv_heads * TILES), tl.program_id(0) % (F.kv_heads * TILES)
    await_inputs()
    sequence, length, first_part, num_parts = _find_part(part, lengths_ptr, num_sequences, table_width * F.page, budget)
    if num_parts == 0:
        return
    if (part == first_part) & (head_tile == 0):
        tl.store(spans_ptr + 2 * sequence, first_part)
        tl.store(spans_ptr + 2 * sequence + 1, num_parts)

    kv_head = (head_tile // TILES).to(tl.int64)
    in_group = head_tile % TILES * F.block_m + tl.arange(0, F.block_m)
    heads, dims = kv_head * F.group + in_group, tl.arange(0, F.block_d)[None, :]
    q_ptrs = queries.ptr + sequence * queries.strides[0] + heads[:, None] * queries.strides[1] + dims
    q = tl.load(q_ptrs, (in_group < F.group)[:, None] & (dims < F.size), 0.0)

    span = tl.cdiv(tl.cdiv(length, F.block_n), num_parts) * F.block_n
    start = (part - first_part) * span
    end = tl.minimum(start + span, length)
    table_ptr += sequence * table_width
    valid = pages_are_valid(table_ptr, start, end, table_width, num_pages, F.page)
    end = tl.where(valid, end, 0)
    acc, peak, total = empty_softmax(F.block_m, F.block_d)
    acc, peak, total = attend(
        acc, peak, total, q, k_cache, v_cache, kv_head, table_ptr, start, end, end, scale, F, True
    )

    rows = part * (F.kv_heads * F.group) + heads
    tl.store(parts_ptr + rows[:, None] * F.block_d + dims, acc, (in_group < F.group)[:, None])
    tl.store(stats_ptr + 2 * rows, peak, in_group < F.group)
    tl.store(stats_ptr + 2 * rows + 1, tl.where(valid, total, float("nan")), in_group < F.group)


@triton.jit
def _merge_parts(
    parts_ptr, stats_ptr, spans_ptr, outputs,
    HEADS: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, NARROW_D: tl.constexpr,
):  # fmt: skip
    """Few sequences have many parts each, so their heads are split among programs; many have few."""
    await_inputs()
    if tl.num_programs(1) > 1:
        _merge(parts_ptr, stats_ptr, spans_ptr, outputs, HEADS, D, PADDED_D, NARROW_D, _MERGED_AT_ONCE)
    else:
        _merge(parts_ptr, stats_ptr, spans_ptr, outputs, HEADS, D, PADDED_D, PADDED_D, 8)


@device_function
def _merge(
    parts_ptr, stats_ptr, spans_ptr, outputs,
    HEADS: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr, BLOCK_D: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0).to(tl.int64) // HEADS, tl.program_id(0) % HEADS
    dims = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    first_part, num_parts = tl.load(spans_ptr + 2 * sequence), tl.load(spans_ptr + 2 * sequence + 1)
    acc, peak, total = empty_softmax(1, BLOCK_D)
    for first in range(0, num_parts, PARTS):
        parts = first + tl.arange(0, PARTS)
        rows, used = (first_part + parts).to(tl.int64) * HEADS + head, parts < num_parts
        peaks = tl.load(stats_ptr + 2 * rows, used, -float("inf"))
        totals = tl.load(stats_ptr + 2 * rows + 1, used, 0.0)
        sums = tl.load(parts_ptr + rows[:, None] * PADDED_D + dims[None, :], used[:, None], 0.0)
        new_peak = tl.maximum(peak, tl.max(peaks))
        weights, decay = tl.exp2(peaks - new_peak), tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights * totals)
        acc = acc * decay[:, None] + tl.sum(weights[:, None] * sums, 0, keep_dims=True)
        peak = new_peak
    one = tl.zeros([1], tl.int64)
    store_result(acc, peak, total, sequence + one, head + one, dims, one == 0, outputs, D)
