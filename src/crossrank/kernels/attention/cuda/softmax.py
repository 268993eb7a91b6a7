"""What decode and prefill share: an online softmax over a range of one sequence's pages. Scores are in base 2."""

import triton.language as tl

from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.jit import device_function

LOG2_E = 1.4426950408889634


def cache_strides(cache):
    """The stride within a page is a constant, so that a tile's rows cost no address arithmetic."""
    return cache.stride(0), tl.constexpr(cache.stride(1)), cache.stride(2)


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
def _load_pages(table_ptr, first, end, PAGE: tl.constexpr, BLOCK_N: tl.constexpr):
    if PAGE % BLOCK_N == 0:
        pages = tl.load(table_ptr + first // PAGE, first < end, 0)
    else:
        places = first + tl.arange(0, BLOCK_N)
        pages = tl.load(table_ptr + places // PAGE, places < end, 0)
    return pages


@device_function
def _load_tile(
    cache_ptr, strides, pages, first, end, D: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    rows = tl.arange(0, BLOCK_N)
    dims = tl.arange(0, BLOCK_D)[None, :]
    if BLOCK_N % PAGE == 0:
        in_page = rows % PAGE
    elif PAGE % BLOCK_N == 0:
        in_page = first % PAGE + rows
    else:
        in_page = (first + rows) % PAGE
    ptrs = cache_ptr + (pages.to(tl.int64) * strides[0] + in_page.to(tl.int64) * strides[1])[:, None] + dims
    if MASKED:
        # The unused tail of a page may hold NaN, which a weight of zero wouldn't hide.
        tile = tl.load(ptrs, (first + rows < end)[:, None] & (dims < D), 0.0)
    elif D < BLOCK_D:
        tile = tl.load(ptrs, dims < D, 0.0)
    else:
        tile = tl.load(ptrs)
    return tile


@device_function
def attend(
    acc, peak, total, q, k_ptr, k_strides, v_ptr, v_strides, table_ptr, start, end, visible, scale, D: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds the places from `start`, a multiple of BLOCK_N, up to `end`. If MASKED, a row sees those below `visible`."""
    # Page numbers are read a step early, so that the tile loads depend on no load of their own step and pipeline.
    pages = _load_pages(table_ptr, start, end, PAGE, BLOCK_N)
    for first in range(start, end, BLOCK_N):
        k = _load_tile(k_ptr, k_strides, pages, first, end, D, PAGE, BLOCK_N, q.shape[1], MASKED)
        v = _load_tile(v_ptr, v_strides, pages, first, end, D, PAGE, BLOCK_N, q.shape[1], MASKED)
        pages = _load_pages(table_ptr, first + BLOCK_N, end, PAGE, BLOCK_N)
        scores = dot(q, tl.trans(k), tl.zeros([q.shape[0], BLOCK_N], tl.float32)) * scale
        if MASKED:
            scores = tl.where(first + tl.arange(0, BLOCK_N)[None, :] < visible, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        acc = dot(narrow(weights, v.dtype), v, acc * decay[:, None])
        peak = new_peak
    return acc, peak, total


@device_function
def empty_softmax(ROWS: tl.constexpr, BLOCK_D: tl.constexpr):
    """The peak starts finite, so that a row that has seen nothing yet subtracts no infinity from another."""
    return tl.zeros([ROWS, BLOCK_D], tl.float32), tl.full([ROWS], -3e38, tl.float32), tl.zeros([ROWS], tl.float32)


@device_function
def store_result(
    acc, peak, total, tokens, heads, dims, mask, gate_ptr, gate_strides, out_ptr, out_strides, lse_ptr, lse_stride,
    D: tl.constexpr,
):  # fmt: skip
    """`acc` is [rows, dims]; the rest is one value a row. A row that saw nothing gets zeros."""
    inside = mask[:, None] & (dims < D)[None, :]
    peak, total = tl.where(total == 0, -float("inf"), peak), tl.where(total == 0, 1.0, total)
    result = acc * (1 / total)[:, None]
    if gate_ptr is not None:
        gate = tl.load(gate_ptr + (tokens * gate_strides[0] + heads * gate_strides[1])[:, None] + dims[None, :], inside)
        result *= tl.sigmoid(widen(gate))
    out_ptrs = out_ptr + (tokens * out_strides[0] + heads * out_strides[1])[:, None] + dims[None, :]
    tl.store(out_ptrs, narrow(result, out_ptr.dtype.element_ty), inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + tokens * lse_stride + heads, (peak + tl.log2(total)) * 0.6931471805599453, mask)
