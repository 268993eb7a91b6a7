"""Splits each context of a decode step into parts, as many as its share of the batch's work, and merges them."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from crossrank.kernels.attention.cuda.softmax import empty_softmax, fold, store_result
from crossrank.kernels.cuda import await_inputs, early_start, launch_options
from crossrank.toolchain.cuda.jit import device_function

# In places of the context. More parts than the merge takes at once pay only when they are long.
_SHORTEST_PART, _LONG_PART = tl.constexpr(64), tl.constexpr(256)
_MERGED_AT_ONCE = tl.constexpr(64)
_LOADED_AT_ONCE = tl.constexpr(8)  # by the merge in order


class Parts(NamedTuple):
    sums: Any  # [parts, heads, padded size]
    stats: Any  # [parts, heads, 2]: the peak and the total
    spans: Any  # [sequences, 2]: the first part and the number of parts

    @staticmethod
    def empty(q, block_d, count):
        num_sequences, num_heads, _ = q.shape
        sums, stats = (q.new_empty((count, num_heads, width), dtype=torch.float32) for width in (block_d, 2))
        return Parts(sums, stats, q.new_empty((num_sequences, 2), dtype=torch.int32))


def most_parts(num_sequences, most_places, budget):
    """`budget` is the number of parts that fills the GPU."""
    return min(budget + num_sequences - 1, num_sequences * (most_places // _SHORTEST_PART.value + 1))


def merge_in_order(parts, outputs):
    """Folds each sequence's parts one after another, as invariant prefill folds its splits."""
    (num_sequences, num_heads, size), block_d = outputs.out.ptr.shape, parts.sums.shape[2]
    _merge_in_order[(num_sequences * num_heads,)](
        *parts, outputs, num_heads, size, block_d, num_warps=1, enable_fp_fusion=False, **early_start(parts.sums)
    )


def merge(parts, outputs, budget):
    (num_sequences, num_heads, size), block_d = outputs.out.ptr.shape, parts.sums.shape[2]
    narrow_d = min(block_d, 64)
    _merge_parts[(num_sequences * num_heads, block_d // narrow_d if num_sequences * 8 < budget else 1)](
        *parts, outputs, num_heads, size, block_d, narrow_d, num_warps=4, **launch_options(parts.sums)
    )


@device_function
def _load_lengths(lengths_ptr, sequences, num_sequences, capacity):
    """A length that is too long stays so, but by one place only, which bounds the number of parts."""
    return tl.minimum(tl.maximum(tl.load(lengths_ptr + sequences, sequences < num_sequences, 0), 0), capacity + 1)


@device_function
def _num_seen(lengths, WINDOW: tl.constexpr):
    if WINDOW > 0:
        lengths = tl.minimum(lengths, WINDOW)
    return lengths


@device_function
def find_part(part, lengths_ptr, num_sequences, capacity, budget, WINDOW: tl.constexpr):
    """Returns the sequence that `part` belongs to, its length, its first part and its number of parts, else zeros."""
    work = tl.zeros([64], tl.float32)
    for first in range(0, num_sequences, 64):
        sequences = first + tl.arange(0, 64)
        work += _num_seen(_load_lengths(lengths_ptr, sequences, num_sequences, capacity), WINDOW).to(tl.float32)
    # The margin outweighs rounding, so the shares add up to at most the budget. A sequence without one gets one part.
    share = (budget + 0.05) / tl.maximum(tl.sum(work), 1.0)
    passed = 0
    # All are zero. The last becomes a divisor, and Triton 3.7's analysis crashes if one starts as a constant zero.
    sequence, length, first_part, num_parts = 0, 0, 0, tl.minimum(part, 0)
    for first in range(0, num_sequences, 64):
        sequences = first + tl.arange(0, 64)
        lengths = _load_lengths(lengths_ptr, sequences, num_sequences, capacity)
        seen = _num_seen(lengths, WINDOW)
        useful = tl.minimum(tl.cdiv(seen, _SHORTEST_PART), tl.maximum(seen // _LONG_PART, _MERGED_AT_ONCE))
        counts = tl.minimum((seen * share).to(tl.int32), useful)
        counts = tl.where(sequences < num_sequences, tl.maximum(counts, 1), 0)
        ends = passed + tl.cumsum(counts)
        own = (ends - counts <= part) & (part < ends)
        sequence += tl.sum(tl.where(own, sequences, 0))
        length += tl.sum(tl.where(own, lengths, 0))
        first_part += tl.sum(tl.where(own, ends - counts, 0))
        num_parts += tl.sum(tl.where(own, counts, 0))
        passed += tl.sum(counts)
    return tl.cast(sequence, tl.int64), length, first_part, num_parts


@device_function
def part_range(index, num_parts, lowest, length, BLOCK_N: tl.constexpr):
    """Where a sequence's part begins, at a multiple of a tile, and ends. The first one holds the place `lowest`."""
    base = lowest // BLOCK_N * BLOCK_N
    span = tl.cdiv(tl.cdiv(length - base, BLOCK_N), num_parts) * BLOCK_N
    start = base + index * span
    return start, tl.minimum(start + span, length)


@device_function
def store_span(parts, sequence, first_part, num_parts):
    tl.store(parts.spans + 2 * sequence, first_part)
    tl.store(parts.spans + 2 * sequence + 1, num_parts)


@device_function
def store_part(parts, rows, mask, acc, peak, total):
    """A row is part · heads + head."""
    tl.store(parts.sums + rows[:, None] * acc.shape[1] + tl.arange(0, acc.shape[1])[None, :], acc, mask[:, None])
    tl.store(parts.stats + 2 * rows, peak, mask)
    tl.store(parts.stats + 2 * rows + 1, total, mask)


@triton.jit
def _merge_in_order(
    parts_ptr, stats_ptr, spans_ptr, outputs, HEADS: tl.constexpr, D: tl.constexpr, PADDED_D: tl.constexpr
):
    sequence, head = tl.program_id(0).to(tl.int64) // HEADS, tl.program_id(0) % HEADS
    dims, one = tl.arange(0, PADDED_D), tl.zeros([1], tl.int64)
    await_inputs()
    first_part, num_parts = tl.load(spans_ptr + 2 * sequence), tl.load(spans_ptr + 2 * sequence + 1)
    state = empty_softmax(1, PADDED_D)
    for first in range(0, num_parts, _LOADED_AT_ONCE):
        loaded = ()
        for i in tl.static_range(_LOADED_AT_ONCE):
            row, used = (first_part + first + i).to(tl.int64) * HEADS + head, first + i < num_parts
            sums = tl.load(parts_ptr + row * PADDED_D + dims[None, :], used, 0.0)
            peak, total = tl.load(stats_ptr + 2 * row, used, -float("inf")), tl.load(stats_ptr + 2 * row + 1, used, 0.0)
            loaded += ((sums, tl.broadcast_to(peak, [1]), tl.broadcast_to(total, [1])),)  # type: ignore[assignment]
        for i in tl.static_range(_LOADED_AT_ONCE):
            state = fold(state, loaded[i])
    store_result(state[0], state[1], state[2], sequence + one, head + one, dims, one == 0, outputs, D)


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
