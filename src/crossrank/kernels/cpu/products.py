"""Rows times transposed weights, for one weight or for each expert's: the entry to every CPU matrix product.

It works on blocks of 16 weight rows from the first half and 16 from the second, which are gate and up under SwiGLU.
Two long streams also read memory faster than one, or than four.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu import mixed, tiles, transposing
from crossrank.kernels.cpu.groups import Gating, Groups, bias_rows, finish, group_rows
from crossrank.kernels.cpu.rows import Rows, Scratch, round_up, row_at, scratch_of, share
from crossrank.kernels.cpu.tiles import DOT_TOKENS, STEP_TOKENS, TILE_ROWS
from crossrank.kernels.weight.cpu import products as quantized
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import clear, copy, float32s, int32s, load_all
from crossrank.toolchain.cpu import threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import HAS_AVX512, HAS_BF16_DOT, LANES

_BLOCK = 2 * LANES
_FEW_TOKENS = 8 if HAS_AVX512 else 12  # up to which dot products beat a tile of 16 tokens
# After this many the other half's rows follow, so that two sums' latencies overlap. Narrower registers make two anyway.
_TURN_WORDS = 2 * LANES if HAS_AVX512 else 1 << 20
_PACKED_WORDS = 1 << 17  # packed tokens take at most half of a 1 MiB cache
_Matrix = tuple[Any, int, int, int, int]  # pointer, row stride, the second half's first row, height, depth


class _ProductShape(NamedTuple):
    num_experts: int
    height: int
    depth: int
    paired: int  # whether a word holds two bfloat16 elements, for the processor's dot product
    words: int  # in a packed row
    chunk: int  # tokens that are packed at a time


def multiply(
    x: Rows,
    weight: Tensor | Storage,
    out: Rows,
    groups: Groups,
    *,
    bias: Tensor | None = None,
    gating: Sequence[float] = (),
    row_to_slot: int = 0,
    top_k: int = 1,
    invariant: bool = False,
) -> None:
    """weight is [N, K] or [E, N, K], quantised or of x's dtype, and bias [N] or [E, N]. `gating` applies SwiGLU.

    With `row_to_slot`, row r is token row_to_slot[r] // top_k of x. A quantised product is always `invariant`.
    """
    if isinstance(weight, Storage):
        return quantized.multiply(x, weight, out, groups, bias, gating, row_to_slot, top_k)
    *experts, height, depth = weight.shape
    num_experts = experts[0] if experts else 1
    paired = HAS_BF16_DOT and weight.dtype == torch.bfloat16 and depth % (2 * LANES) == 0
    words = depth // 2 if paired else round_up(depth, LANES)
    chunk = max(min(_PACKED_WORDS // max(words, 1), 512) // STEP_TOKENS, 2) * STEP_TOKENS
    chunk = min(chunk, round_up(max(groups.num_rows, 1), LANES))
    part_bytes = 4 * ((LANES + TILE_ROWS) * (words + LANES) + chunk * (words + _BLOCK) + LANES * _BLOCK)
    num_parts = threads.num_parts(height * depth * groups.num_rows)
    shape = _ProductShape(num_experts, height, depth, int(paired), words, chunk)
    threads.run(
        _kernel(invariant), num_parts, x, Rows.of(weight), out, groups, shape, bias_rows(bias),
        Gating.of(gating), row_to_slot, top_k, Scratch.of("product", num_parts, part_bytes),
    )  # fmt: skip


@functools.cache
def _kernel(in_order: bool) -> Any:
    block_of_few, block_of_many = _few_in_order if in_order else _block_of_few, _many(in_order)

    @jit(variant=in_order)
    def multiply(
        part: int, num_parts: int, xs: Rows, weights: Rows, outs: Rows, groups: Groups, shape: _ProductShape,
        biases: Rows, gating: Gating, slots_ptr: int, top_k: int, scratch: Scratch,
    ) -> None:  # fmt: skip
        num_experts, height, depth, paired, words, chunk = shape
        pitch = words + LANES
        staged = float32s(scratch_of(scratch, part))  # [16][pitch]: rows of x, as words
        widened = staged + LANES * pitch  # [TILE_ROWS][pitch]: rows of the weight, as float32
        packed = widened + TILE_ROWS * pitch  # [vector][words][16]
        results = packed + chunk * words  # [vector][block][16]
        sums = results + chunk * _BLOCK  # [16 tokens][block]
        half = height // 2 if gating.alpha else min((height + _BLOCK - 1) // _BLOCK * LANES, height)
        num_blocks = (half + LANES - 1) // LANES
        slots = int32s(slots_ptr)

        # A block costs one unit for each vector of tokens. A part takes those that start in its share of the units.
        units = position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            units += (end - start + LANES - 1) // LANES * num_blocks
        low, high = share(units, part, num_parts)

        position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            matrix = row_at(weights, expert, 0), weights.stride, half, height, depth
            bias = row_at(biases, 0, expert)
            for first in range(start, end, chunk):
                count = min(chunk, end - first)
                num_vectors = (count + LANES - 1) // LANES
                first_block = max((low + num_vectors - 1) // num_vectors, 0)
                end_block = min((high + num_vectors - 1) // num_vectors, num_blocks)
                low, high = low - num_vectors * num_blocks, high - num_vectors * num_blocks
                if first_block >= end_block:
                    continue

                unit = 1 if count == 1 else DOT_TOKENS if count <= _FEW_TOKENS else LANES
                for token in range((count + unit - 1) // unit * unit):
                    row, place = first + min(token, count - 1), staged + token % LANES * pitch
                    source = row_at(xs, expert, slots[row] // top_k if slots else row)
                    if paired:
                        copy(place, source, depth)
                    else:
                        mixed.widen(place, source, depth)
                    if token % LANES == LANES - 1:
                        for k in range(0, words, LANES):
                            tiles.transpose(
                                packed + token // LANES * LANES * words + k * LANES, LANES, staged + k, pitch
                            )

                for column in range(first_block * LANES, end_block * LANES, LANES):
                    if count <= _FEW_TOKENS:
                        block_of_few(sums, matrix, column, staged, pitch, count, paired)
                    else:
                        block_of_many(results, matrix, column, packed, words, num_vectors, widened, paired)
                    for token in range(count):
                        lane = token % LANES
                        if lane == 0 and count > _FEW_TOKENS:
                            for offset in range(0, _BLOCK, LANES):
                                tiles.transpose(sums + offset, _BLOCK, results + token * _BLOCK + offset * LANES, LANES)
                        out = row_at(outs, expert, first + token)
                        left, right = load_all(sums, lane * _BLOCK), load_all(sums, lane * _BLOCK + LANES)
                        finish(out, left, right, bias, column, half, height, gating)

    return multiply


@jit
def _block_of_few(sums: Any, matrix: _Matrix, column: int, x: Any, pitch: int, count: int, paired: int) -> None:
    weight, stride, half, height, depth = matrix
    num_passes = (count + DOT_TOKENS - 1) // DOT_TOKENS
    size = (count + num_passes - 1) // num_passes  # so none is left with 1 or 2 tokens, which add in another order
    for row in range(column, min(column + LANES, half)):
        out, first, second = sums + (row - column), weight + row * stride, weight + min(half + row, height - 1) * stride
        for token in range(0, count, size):
            results, tokens, rest = out + token * _BLOCK, x + token * pitch, min(count - token, size)
            if paired:
                tiles.dots_of_pairs(results, first, second, tokens, pitch, depth // 2, rest)
            else:
                tiles.dots(results, first, second, tokens, pitch, depth, rest)


@jit
def _few_in_order(sums: Any, matrix: _Matrix, column: int, x: Any, pitch: int, count: int, paired: int) -> None:
    weight, stride, half, height, depth = matrix
    clear(sums, count * _BLOCK)
    words = depth // 2 if paired else depth
    for first in range(0, words, _TURN_WORDS):
        for side in range(2):
            row, out, end = column + side * half, sums + side * LANES, min(first + _TURN_WORDS, words)
            rows, last = weight + row * stride, min(height - row, LANES) - 1
            if last >= 0 and paired:
                transposing.add_pairs(out, rows, stride, last, x, pitch, first, end, count, rows + LANES * stride)
            elif last >= 0:
                transposing.add(out, rows, stride, last, x, pitch, first, end, count, rows + LANES * stride)


def _many(in_order: bool) -> Any:
    multiply_pairs = tiles.multiply_pairs_in_order if in_order else tiles.multiply_pairs

    @jit(variant=in_order)
    def block_of_many(
        results: Any, matrix: _Matrix, column: int, packed: Any, words: int, num_vectors: int, widened: Any, paired: int
    ) -> None:
        weight, stride, half, height, depth = matrix
        # The rows that come a block later are prefetched evenly over the steps that these rows take.
        num_passes = (num_vectors * LANES + STEP_TOKENS - 1) // STEP_TOKENS
        ahead_step = (TILE_ROWS * (1 + paired) + num_passes - 1) // num_passes
        for offset in range(0, _BLOCK, TILE_ROWS):
            row = column + offset % LANES + offset // LANES * half
            rows, last = weight + row * stride, min(height - row, TILE_ROWS) - 1
            if last < 0:
                continue
            c, ahead, vector = results + offset * LANES, rows + LANES * stride, words * LANES
            if paired:
                multiply_pairs(
                    c,
                    _BLOCK * LANES,
                    rows,
                    stride,
                    1,
                    last,
                    packed,
                    vector,
                    num_vectors,
                    words,
                    False,
                    ahead,
                    ahead_step,
                )
            else:
                pitch = words + LANES
                for r in range(last + 1):
                    mixed.widen(widened + r * pitch, rows + r * stride, depth)
                tiles.multiply(
                    c,
                    _BLOCK * LANES,
                    widened,
                    pitch,
                    1,
                    last,
                    packed,
                    vector,
                    num_vectors,
                    words,
                    False,
                    ahead,
                    ahead_step,
                )

    return block_of_many
