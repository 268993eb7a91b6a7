"""A few rows in one shot: every rank sends its partial result to every peer as packets, and each folds them all.

Each rank's inbox is `packets.inbox`, with one equal slice for each source, which that source alone writes. A block
collects only places like those that it has already sent, so it waits only for its twins. Every packet
sent is read. The half in use is free because a peer that has posted the last call has ended the one before it. There
is no fence: a packet carries its own proof of arrival. Ranks that disagree may scatter packets anywhere in the inbox,
but `collect` compares the signatures before it returns anything.
"""

import triton
import triton.language as tl

from crossrank.fused.cuda.blocks import multiply, spoil_unless, store_tile
from crossrank.numerics.cuda import narrow, widen
from crossrank.runtime.cuda import packets, signals
from crossrank.runtime.cuda.machine import admit_next, await_previous, pointer
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def product_in_packets(link, signature, a, b, out, m, n, k, F: tl.constexpr, OVER_LINKS: tl.constexpr):
    """One row of tiles, each collected a turn after it was sent. In the inbox they follow each other, m rows each."""
    num_tiles, tile_words = tl.cdiv(n, F.block_n).to(tl.int32), m.to(tl.int32) * F.block_words
    index, grid, spacing = tl.arange(0, F.block_m * F.block_words), tl.num_programs(0), num_tiles * tile_words * 16
    await_previous()
    call = signals.enter(link, signature)
    ok, words = call.alive, tl.zeros(index.shape, tl.int64)
    for tile in range(tl.program_id(0), num_tiles + grid, grid):
        previous = words
        if tile < num_tiles:
            rows = tl.arange(0, F.block_m)[:, None]
            partial = narrow(multiply(a, b, rows, rows < m, tile * F.block_n, n, k, F), F.partials)
            words = _to_words(partial, F.word_lanes)
            place = call.rank * spacing + (tile * tile_words + index) * 16
            _send(call, place, words, ok & (index < tile_words), F.num_ranks, OVER_LINKS)
        if tile >= grid:
            inbox = packets.inbox(call, call.rank) + ((tile - grid) * tile_words + index) * 16
            terms, ok = packets.collect(call, inbox, spacing, index < tile_words, ok, F.num_ranks, previous)
            if tile >= num_tiles:
                admit_next()
            word, lane = index[:, None], tl.arange(0, F.word_lanes)[None, :]
            columns = (tile - grid) * F.block_n + word % F.block_words * F.word_lanes + lane
            total = narrow(_fold(terms, F.partials), F.dtype)
            store_tile(out, word // F.block_words, word < tile_words, columns, n, total, F)
    signals.leave(call)
    spoil_unless(ok, out, m * n, F.dtype)


@triton.jit
def norm_in_packets(
    link, signature, x, residual, weight, normed, total, num_rows, eps, offset,
    F: tl.constexpr, OVER_LINKS: tl.constexpr,
):  # fmt: skip
    """A block holds `F.block_m` whole rows at a time. In the inbox the rows follow each other."""
    index, stride = tl.arange(0, F.block_m * F.block_words), tl.num_programs(0) * F.block_m
    word = index % F.block_words
    column = word[:, None] * F.word_lanes + tl.arange(0, F.word_lanes)[None, :]
    num_rows = num_rows.to(tl.int32)
    spacing = num_rows * F.row_words * 16
    await_previous()
    # The first rows' loads are on their way while `enter` waits for its own.
    row = tl.program_id(0) * F.block_m + index // F.block_words
    mine = _load_rows(x, row, num_rows, column, F)
    factor = tl.load(pointer(weight, F.weight_dtype) + column, column < F.width, 0.0)
    call = signals.enter(link, signature)
    ok = call.alive
    for first in range(tl.program_id(0) * F.block_m, num_rows, stride):
        words, place = _to_words(mine, F.word_lanes), (row * F.row_words + word) * 16
        sent = (row < num_rows) & (word < F.row_words)
        _send(call, call.rank * spacing + place, words, ok & sent, F.num_ranks, OVER_LINKS)
        before, mine = _load_rows(residual, row, num_rows, column, F), _load_rows(x, row + stride, num_rows, column, F)
        inbox = packets.inbox(call, call.rank) + place
        terms, ok = packets.collect(call, inbox, spacing, sent, ok, F.num_ranks, words)
        if first + stride >= num_rows:
            admit_next()
        summed = tl.where(ok, widen(narrow(_fold(terms, F.dtype), F.dtype)), float("nan"))
        after = narrow(summed + widen(before), F.dtype)
        element, inside = row[:, None] * F.width + column, (row[:, None] < num_rows) & (column < F.width)
        tl.store(pointer(total, F.dtype) + element, after, inside)
        values = widen(after)
        squares = tl.sum(tl.reshape(tl.sum(values * values, 1), (F.block_m, F.block_words)), 1, keep_dims=True)
        scales = tl.broadcast_to(tl.rsqrt(squares * (1.0 / F.width) + eps), (F.block_m, F.block_words))
        scaled = values * tl.reshape(scales, index.shape)[:, None] * (widen(factor) + offset)
        tl.store(pointer(normed, F.dtype) + element, narrow(scaled, F.dtype), inside)
        row += stride
    signals.leave(call)


@device_function
def _load_rows(address, row, num_rows, column, F: tl.constexpr):
    inside = (row[:, None] < num_rows) & (column < F.width)
    return tl.load(pointer(address, F.dtype) + row[:, None] * F.width + column, inside, 0.0)


@device_function
def _send(call, place, words, mask, SIZE: tl.constexpr, OVER_LINKS: tl.constexpr):
    """Between GPUs in rotated order, which spreads the traffic. On one GPU, computing that order only costs time."""
    if OVER_LINKS:
        for distance in tl.static_range(1, SIZE):
            packets.put(call, packets.inbox(call, signals.peer_at(call, distance)) + place, words, mask)
    else:
        for peer in tl.static_range(SIZE):
            packets.put(call, packets.inbox(call, peer) + place, words, mask & (call.rank != peer))


@device_function
def _to_words(values, LANES: tl.constexpr):
    """A tensor's elements in row-major order, LANES to an int64."""
    if LANES == 4:
        halves = tl.reshape(values.to(tl.uint16, bitcast=True), (values.numel // 4, 2, 2))
        even, odd = tl.split(halves)
        pairs = even.to(tl.uint32) | odd.to(tl.uint32) << 16
    else:
        pairs = tl.reshape(values.to(tl.uint32, bitcast=True), (values.numel // 2, 2))
    low, high = tl.split(pairs)
    return low.to(tl.int64) | high.to(tl.int64) << 32


@device_function
def _from_words(words, dtype: tl.constexpr):
    """[words, lanes] of float32."""
    pairs = tl.join(words.to(tl.int32), (words >> 32).to(tl.int32))
    if dtype.primitive_bitwidth == 32:
        return pairs.to(tl.float32, bitcast=True)
    else:
        halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        return widen(tl.reshape(halves, (words.shape[0], 4)).to(dtype, bitcast=True))


@device_function
def _fold(words, dtype: tl.constexpr):
    total = _from_words(words[0], dtype)
    for rank in tl.static_range(1, len(words)):
        total += _from_words(words[rank], dtype)
    return total
