"""One rank's product. A column-major b is a layer's weight; a row-major one has its columns along the lanes here."""

from typing import Any

import torch
from numba.extending import intrinsic
from torch import Tensor

from crossrank.kernels.cpu import products, tiles
from crossrank.kernels.cpu.rows import Rows, round_up, share
from crossrank.kernels.cpu.tiles import TILE_ROWS
from crossrank.numerics.pointers import (
    clear,
    float32s,
    floats,
    load,
    load_all,
    lowering,
    prefetch,
    store,
    store_all,
    tagged,
    widen,
)
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import HAS_BF16_DOT, LANES, lanes_type
from crossrank.toolchain.cpu.vectors import F32, I32

_FEW_ROWS = 2
_BAND_ROWS = 512  # b is packed again for each band of a
_NUM_SUMS = 1 << 17  # these and the packed words share a 1 MiB cache
_NUM_WORDS = 1 << 16
_ROWS_AHEAD = 4
_PAIR = 2 * LANES  # columns go in pairs of vectors, since the tiles add up a lone one in another order


def multiply(a: Rows, m: int, b: Tensor, out: Rows) -> None:
    """m rows of b's dtype. One of b's strides is 1."""
    k, n = b.shape
    if k and b.stride(0) == 1:
        return products.multiply(a, b.T, out, products.Groups(m))
    num_parts = threads.num_parts(m * k * n)
    operands = a.tagged, a.stride, tagged(b), b.stride(0), out.tagged, out.stride, m, k, n
    if m <= _FEW_ROWS or not k:
        return threads.run(_stream, num_parts, *operands, tape.scratch("panels", 4 * m * round_up(n, LANES)))
    paired = HAS_BF16_DOT and b.dtype == torch.bfloat16 and k % 2 == 0
    width = min(_NUM_SUMS // min(round_up(m, TILE_ROWS), _BAND_ROWS), 2048) // _PAIR * _PAIR
    words = _NUM_WORDS // width // LANES * LANES
    part_bytes = 4 * (_NUM_SUMS + _NUM_WORDS + width + TILE_ROWS * words)
    scratch = tape.scratch("panels", num_parts * part_bytes)
    threads.run(_multiply, num_parts, *operands, int(paired), width, words, scratch, part_bytes)


@intrinsic
def _pair(typing_context: Any, low: Any, high: Any) -> Any:
    """Two vectors of widened bfloat16 as one of words."""
    return lanes_type(low, high), lowering(lambda low, high: (low.bitcast(I32) >> 16 | high.bitcast(I32)).bitcast(F32))


@jit
def _stream(
    part: int, num_parts: int, a_ptr: int, a_stride: int, b_ptr: int, b_stride: int, out_ptr: int, out_stride: int,
    m: int, k: int, n: int, scratch_ptr: int,
) -> None:  # fmt: skip
    """Adds four rows of b at a time to sums that stay in the first cache."""
    num_vectors = (n + LANES - 1) // LANES
    first, end = share(num_vectors, part, num_parts)
    first, end, pitch, sums = first * LANES, end * LANES, num_vectors * LANES, float32s(scratch_ptr)
    for row in range(m):
        clear(sums + row * pitch + first, end - first)
    for depth in range(0, k, 4):
        b = floats(b_ptr) + depth * b_stride
        for row in range(m):
            a, totals = floats(a_ptr) + row * a_stride + depth, sums + row * pitch
            if depth + 4 <= k:
                a0, a1, a2, a3 = a[0], a[1], a[2], a[3]
                for i in range(first, end, LANES):
                    below = b + (4 + (i // LANES & 1) * 2) * b_stride
                    prefetch(below, i)
                    prefetch(below, i + b_stride)
                    total = simd.fma(load(b + b_stride, i, n), a1, simd.fma(load(b, i, n), a0, load_all(totals, i)))
                    total = simd.fma(load(b + 2 * b_stride, i, n), a2, total)
                    store_all(totals, i, simd.fma(load(b + 3 * b_stride, i, n), a3, total))
            else:
                for j in range(k - depth):
                    for i in range(first, end, LANES):
                        store_all(totals, i, simd.fma(load(b + j * b_stride, i, n), a[j], load_all(totals, i)))
    for row in range(m):
        for i in range(first, end, LANES):
            store(floats(out_ptr) + row * out_stride, i, n, load_all(sums + row * pitch, i))


@jit
def _multiply(
    part: int, num_parts: int, a_ptr: int, a_stride: int, b_ptr: int, b_stride: int, out_ptr: int, out_stride: int,
    m: int, k: int, n: int, paired: int, width: int, most_words: int, scratch_ptr: int, part_bytes: int,
) -> None:  # fmt: skip
    sums = float32s(scratch_ptr + part * part_bytes)  # [tile of rows][vector][TILE_ROWS][16]
    packed = sums + _NUM_SUMS  # [vector][word and one spare, against cache conflicts][16]
    wide = packed + _NUM_WORDS + width  # [TILE_ROWS][word]: rows of a, as float32
    first, end = share((n + _PAIR - 1) // _PAIR, part, num_parts)
    pitch, tile = (most_words + 1) * LANES, TILE_ROWS * LANES
    for column in range(first * _PAIR, end * _PAIR, width):
        count = min(width, end * _PAIR - column, n - column)
        num_vectors = (count + _PAIR - 1) // _PAIR * 2
        for band in range(0, m, _BAND_ROWS):
            height = min(m - band, _BAND_ROWS)
            for depth in range(0, k, most_words << paired):
                words = min(most_words, k - depth >> paired)
                _pack(packed, pitch, floats(b_ptr) + depth * b_stride + column, b_stride, words, count, paired)
                for row in range(0, height, TILE_ROWS):
                    a, last = floats(a_ptr) + (band + row) * a_stride + depth, min(height - row, TILE_ROWS) - 1
                    c, ahead = sums + row * width, a + TILE_ROWS * a_stride
                    if paired:
                        tiles.multiply_pairs(
                            c, tile, a, a_stride, 1, last, packed, pitch, num_vectors, words, depth > 0, ahead, 0
                        )
                    else:
                        for r in range(last + 1):
                            widen(wide + r * most_words, a + r * a_stride, words)
                        tiles.multiply(
                            c, tile, wide, most_words, 1, last, packed, pitch, num_vectors, words, depth > 0, ahead, 0
                        )
            for row in range(height):
                c = sums + row // TILE_ROWS * TILE_ROWS * width + row % TILE_ROWS * LANES
                out = floats(out_ptr) + (band + row) * out_stride + column
                for i in range(0, count, LANES):
                    store(out, i, count, load_all(c, i * TILE_ROWS))


@jit
def _pack(packed: Any, pitch: int, b: Any, stride: int, words: int, count: int, paired: int) -> None:
    for word in range(words):
        row = b + (word << paired) * stride
        for i in range(0, count + -count % _PAIR, LANES):
            prefetch(row + (_ROWS_AHEAD + (i // LANES & paired)) * stride, i)
            values = load(row, i, count)
            if paired:
                values = _pair(values, load(row + stride, i, count))
            store_all(packed, i // LANES * pitch + word * LANES, values)
