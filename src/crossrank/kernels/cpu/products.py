"""Rows times transposed weights, for one weight or for each expert's: the entry to every CPU matrix product.

It works on blocks of 16 weight rows from the first half and 16 from the second, which are gate and up under SwiGLU.
Two long streams also read memory faster than one, or than four.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu import depthwise, mixed, tiles, tokenwise
from crossrank.kernels.cpu.groups import Gating, Groups, bias_rows, finish, group_rows
from crossrank.kernels.cpu.rows import Rows, Scratch, round_up, row_at, scratch_of, share
from crossrank.kernels.cpu.tiles import BLOCK, DOT_TOKENS, STEP_TOKENS, TILE_ROWS, Matrix
from crossrank.kernels.weight.cpu import products as quantized
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import copy, float32s, int32s, load_all
from crossrank.toolchain.cpu import threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import HAS_AVX512, HAS_BF16_DOT, LANES

_FEW_TOKENS = 8 if HAS_AVX512 else 12  # up to which it doesn't pay to pack them
# Folding the lanes of every sum weighs more with wider registers.
_FASTEST_FORM = tokenwise if HAS_AVX512 else depthwise
_PACKED_WORDS = 1 << 17  # packed tokens take at most half of a 1 MiB cache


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
    form = depthwise if invariant else _FASTEST_FORM
    chunk = round_up(min(chunk, round_up(max(groups.num_rows, 1), LANES)), form.TOKENS)
    part_bytes = 4 * ((LANES + TILE_ROWS) * (words + LANES) + chunk * (words + BLOCK + form.SPARE))
    num_parts = threads.num_parts(height * depth * groups.num_rows)
    shape = _ProductShape(num_experts, height, depth, int(paired), words, chunk)
    threads.run(
        _kernel(form), num_parts, x, Rows.of(weight), out, groups, shape, bias_rows(bias),
        Gating.of(gating), row_to_slot, top_k, Scratch.of("product", num_parts, part_bytes),
    )  # fmt: skip


@functools.cache
def _kernel(form: ModuleType) -> Any:
    pack, block_of_many, tile_tokens = form.pack, form.block, form.TOKENS

    @jit(variant=form.__name__)
    def multiply(
        part: int, num_parts: int, xs: Rows, weights: Rows, outs: Rows, groups: Groups, shape: _ProductShape,
        biases: Rows, gating: Gating, slots_ptr: int, top_k: int, scratch: Scratch,
    ) -> None:  # fmt: skip
        num_experts, height, depth, paired, words, chunk = shape
        pitch = words + LANES
        staged = float32s(scratch_of(scratch, part))  # [16][pitch]: rows of x, as words
        widened = staged + LANES * pitch  # [TILE_ROWS][pitch]: rows of the weight, as float32
        packed = widened + TILE_ROWS * pitch
        results = packed + chunk * words  # [token][block]
        spare = results + chunk * BLOCK
        half = height // 2 if gating.alpha else min((height + BLOCK - 1) // BLOCK * LANES, height)
        num_blocks = (half + LANES - 1) // LANES
        slots = int32s(slots_ptr)

        # A part takes the blocks that start in its share of the cost.
        units = position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            for first in range(start, end, chunk):
                units += _cost(min(chunk, end - first), tile_tokens) * num_blocks
        low, high = share(units, part, num_parts)

        position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            matrix = row_at(weights, expert, 0), weights.stride, half, height, depth
            bias = row_at(biases, 0, expert)
            for first in range(start, end, chunk):
                count = min(chunk, end - first)
                cost = _cost(count, tile_tokens)
                first_block = max((low + cost - 1) // cost, 0)
                end_block = min((high + cost - 1) // cost, num_blocks)
                low, high = low - cost * num_blocks, high - cost * num_blocks
                if first_block >= end_block:
                    continue

                unit = 1 if count == 1 else DOT_TOKENS if count <= _FEW_TOKENS else tile_tokens
                padded = (count + unit - 1) // unit * unit
                for token in range(padded):
                    row, place = first + min(token, count - 1), staged + token % LANES * pitch
                    source = row_at(xs, expert, slots[row] // top_k if slots else row)
                    if paired:
                        copy(place, source, depth)
                    else:
                        mixed.widen(place, source, depth)
                    if count > _FEW_TOKENS:
                        pack(packed, staged, pitch, words, token, padded)

                for column in range(first_block * LANES, end_block * LANES, LANES):
                    if count <= _FEW_TOKENS:
                        _block_of_few(results, matrix, column, staged, pitch, count, paired)
                    else:
                        block_of_many(results, matrix, column, packed, words, padded, widened, spare, paired)
                    for token in range(count):
                        left, right = load_all(results, token * BLOCK), load_all(results, token * BLOCK + LANES)
                        finish(row_at(outs, expert, first + token), left, right, bias, column, half, height, gating)

    return multiply


@jit(forceinline=True)
def _cost(count: int, tile_tokens: int) -> int:
    """Of a block, in tokens. Reading its weights takes as long as 6 do."""
    return (count + tile_tokens - 1) // tile_tokens * tile_tokens + 6


@jit
def _block_of_few(sums: Any, matrix: Matrix, column: int, x: Any, pitch: int, count: int, paired: int) -> None:
    weight, stride, half, height, depth = matrix
    num_passes = (count + DOT_TOKENS - 1) // DOT_TOKENS
    size = (count + num_passes - 1) // num_passes
    for row in range(column, min(column + LANES, half)):
        out, first, second = sums + (row - column), weight + row * stride, weight + min(half + row, height - 1) * stride
        for token in range(0, count, size):
            results, tokens, rest = out + token * BLOCK, x + token * pitch, min(count - token, size)
            if paired:
                tiles.dots_of_pairs(results, first, second, tokens, pitch, depth // 2, rest)
            else:
                tiles.dots(results, first, second, tokens, pitch, depth, rest)
