"""What decode and prefill share: an online softmax over a range of one sequence's pages. Scores are in base 2.

A *state* is the rows' weighted sums, peaks and totals. The invariant form starts an empty one in each of the fixed
`splits`, and folds them in order. Its kernels are launched without contraction, so they round as written here. A tile
or a split that a row doesn't see changes none of that row's bits.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton.language as tl

from crossrank.kernels.attention.cuda.splits import begins_a_later_split
from crossrank.kernels.cuda.pairwise import sum_in_pairs
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.jit import Constants, Strided, device_function

LOG2_E = 1.4426950408889634
_LOG2_E = tl.constexpr(LOG2_E)


@dataclass(frozen=True, repr=False)
class Form(Constants):
    kv_heads: int
    group: int  # query heads that share a KV head
    size: int  # of a head
    page: int
    block_m: int  # queries
    block_n: int  # places of the context
    block_d: int
    window: int
    invariant: bool


class Outputs(NamedTuple):
    gate: Strided
    out: Strided
    lse: Strided
    sinks: Any

    @staticmethod
    def of(gate, out, lse, sinks):
        lse_strides = None if lse is None else lse.stride()[:1]
        return Outputs(Strided.of(gate), Strided.of(out), Strided(lse, lse_strides), sinks)


def as_cache(cache):
    """The stride within a page is a constant, so that a tile's rows cost no address arithmetic."""
    return Strided(cache, (cache.stride(0), tl.constexpr(cache.stride(1)), cache.stride(2)))


@device_function
def pages_are_valid(table_ptr, start, end, table_width, num_pages, PAGE: tl.constexpr):
    """Whether the table has a page of the cache for each place from `start` up to `end`."""
    last = tl.cdiv(end, PAGE)
    highest = tl.zeros([128], tl.uint32)
    for first in range(start // PAGE, tl.minimum(last, table_width), 128):
        entries = first + tl.arange(0, 128)
        pages = tl.load(table_ptr + entries, (entries < last) & (entries < table_width), 0)
        highest = tl.maximum(highest, pages.to(tl.uint32, bitcast=True))
    return (end <= start) | ((last <= table_width) & (tl.max(highest) < num_pages))


@device_function
def load_pages(table_ptr, first, end, PAGE: tl.constexpr, BLOCK_N: tl.constexpr):
    if PAGE % BLOCK_N == 0:
        pages = tl.load(table_ptr + first // PAGE, first < end, 0)
    else:
        places = first + tl.arange(0, BLOCK_N)
        pages = tl.load(table_ptr + places // PAGE, places < end, 0)
    return pages


@device_function
def tile_rows(cache_ptr, strides, pages, first, F: tl.constexpr):
    """Pointers [places, 1] to the tile that begins at the place `first`."""
    rows = tl.arange(0, F.block_n)
    if F.block_n % F.page == 0:
        in_page = rows % F.page
    elif F.page % F.block_n == 0:
        in_page = first % F.page + rows
    else:
        in_page = (first + rows) % F.page
    return cache_ptr + (pages.to(tl.int64) * strides[0] + in_page.to(tl.int64) * strides[1])[:, None]


@device_function
def load_tile(row_ptrs, live, SIZE: tl.constexpr, BLOCK: tl.constexpr, MASKED: tl.constexpr):
    """If MASKED, only the `live` rows: the unused tail of a page may hold NaN, which a weight of zero wouldn't hide."""
    dims = tl.arange(0, BLOCK)[None, :]
    if MASKED:
        tile = tl.load(row_ptrs + dims, live[:, None] & (dims < SIZE), 0.0)
    elif SIZE < BLOCK:
        tile = tl.load(row_ptrs + dims, dims < SIZE, 0.0)
    else:
        tile = tl.load(row_ptrs + dims)
    return tile


@device_function
def attend(
    states, q, k_cache, v_cache, kv_head, table_ptr, start, end, lowest, passed, visible, scale,
    F: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds the places from `start`, a multiple of a tile, up to `end`.

    `states` holds one state, or two for a walk across splits: the current split's, and the fold of those before it.
    If MASKED, a row sees those below `visible`. With a window it sees none below `passed`, and none is read below
    `lowest`.
    """
    k_ptr, v_ptr = k_cache.ptr + kv_head * k_cache.strides[2], v_cache.ptr + kv_head * v_cache.strides[2]
    # Page numbers are read a step early, so that the tile loads depend on no load of their own step and pipeline.
    pages = load_pages(table_ptr, start, end, F.page, F.block_n)
    for first in range(start, end, F.block_n):
        places = first + tl.arange(0, F.block_n)
        live = places < end
        if F.window > 0:
            live &= places >= lowest
        k = load_tile(tile_rows(k_ptr, k_cache.strides, pages, first, F), live, F.size, F.block_d, MASKED)
        v = load_tile(tile_rows(v_ptr, v_cache.strides, pages, first, F), live, F.size, F.block_d, MASKED)
        pages = load_pages(table_ptr, first + F.block_n, end, F.page, F.block_n)
        scores = dot(q, tl.trans(k), tl.full([q.shape[0], F.block_n], 0, tl.float32)) * scale
        if MASKED:
            scores = tl.where(places[None, :] < visible, scores, -float("inf"))
            if F.window > 0:
                scores = tl.where(places[None, :] >= passed, scores, -float("inf"))
        if len(states) == 1:
            states = (add_tile(states[0], scores, v, F.invariant),)
        else:
            state, folded = states
            if begins_a_later_split(first):
                state, folded = empty_softmax(F.block_m, F.block_d), fold(folded, state)
            states = add_tile(state, scores, v, F.invariant), folded
    return states


@device_function
def add_tile(state, scores, v, INVARIANT: tl.constexpr):
    acc, peak, total = state
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    if INVARIANT:
        total = tl.fma(total, decay, sum_in_pairs(weights))
    else:
        total = total * decay + tl.sum(weights, 1)
    return dot(narrow(weights, v.dtype), v, acc * decay[:, None]), new_peak, total


@device_function
def fold(state, later):
    acc, peak, total = state
    later_acc, later_peak, later_total = later
    new_peak = tl.maximum(peak, later_peak)
    decay, weight = tl.exp2(peak - new_peak), tl.exp2(later_peak - new_peak)
    acc = tl.fma(later_acc, tl.broadcast_to(weight[:, None], acc.shape), acc * decay[:, None])
    return acc, new_peak, tl.fma(later_total, weight, total * decay)


@device_function
def empty_softmax(ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    """The peak starts finite, so that a row that has seen nothing yet subtracts no infinity from another."""
    return tl.zeros([ROWS, BLOCK_D], tl.float32), tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)


@device_function
def store_result(acc, peak, total, tokens, heads, dims, mask, outputs, D: tl.constexpr):
    """`acc` is [rows, dims]; the rest is one value a row. A row that saw nothing gets zeros."""
    inside = mask[:, None] & (dims < D)[None, :]
    result, peak, total = normalise(acc, peak, total, heads, mask, outputs.sinks)
    if outputs.gate.ptr is not None:
        gate = tl.load(
            outputs.gate.ptr
            + (tokens * outputs.gate.strides[0] + heads * outputs.gate.strides[1])[:, None]
            + dims[None, :],
            inside,
        )
        result *= tl.sigmoid(widen(gate))
    out_ptrs = (
        outputs.out.ptr + (tokens * outputs.out.strides[0] + heads * outputs.out.strides[1])[:, None] + dims[None, :]
    )
    tl.store(out_ptrs, narrow(result, outputs.out.ptr.dtype.element_ty), inside)
    store_lse(peak, total, tokens, heads, mask, outputs.lse)


@device_function
def normalise(acc, peak, total, heads, mask, sinks_ptr):
    """The rows' results, with the peaks and totals that include their sinks."""
    if sinks_ptr is not None:
        sinks = widen(tl.load(sinks_ptr + heads, mask, 0.0)) * _LOG2_E
        new_peak = tl.maximum(peak, sinks)
        decay = tl.exp2(peak - new_peak)
        acc, peak, total = acc * decay[:, None], new_peak, total * decay + tl.exp2(sinks - new_peak)
    peak, total = tl.where(total == 0, -float("inf"), peak), tl.where(total == 0, 1.0, total)
    result = acc * (1 / total)[:, None] + 0.0  # which drops a zero's sign: masked values can change it
    return result, peak, total


@device_function
def store_lse(peak, total, tokens, heads, mask, lse):
    if lse.ptr is not None:
        tl.store(lse.ptr + tokens * lse.strides[0] + heads, (peak + tl.log2(total)) * 0.6931471805599453, mask)
