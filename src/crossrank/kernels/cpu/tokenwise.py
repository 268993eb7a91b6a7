"""A block of the product for many tokens, with the tokens in the lanes. Each sum runs along the depth in order."""

from typing import Any

from crossrank.kernels.cpu import mixed, tiles
from crossrank.kernels.cpu.tiles import BLOCK, STEP_TOKENS, TILE_ROWS, Matrix
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

TOKENS = LANES
SPARE = BLOCK  # floats for each token
_VECTOR = BLOCK * LANES


@jit
def pack(packed: Any, staged: Any, pitch: int, words: int, token: int, count: int) -> None:
    """`token` of `count`, which fill whole vectors, has just been staged."""
    if token % LANES == LANES - 1:
        for k in range(0, words, LANES):
            tiles.transpose(packed + (token // LANES * words + k) * LANES, LANES, staged + k, pitch)


@jit
def block(
    results: Any,
    matrix: Matrix,
    column: int,
    packed: Any,
    words: int,
    count: int,
    widened: Any,
    spare: Any,
    paired: int,
) -> None:
    weight, stride, half, height, depth = matrix
    # The rows that come a block later are prefetched evenly over the steps that these rows take.
    num_passes = (count + STEP_TOKENS - 1) // STEP_TOKENS
    step = (TILE_ROWS * (1 + paired) + num_passes - 1) // num_passes
    pitch, vector, vectors = words + LANES, words * LANES, count // LANES
    for offset in range(0, BLOCK, TILE_ROWS):
        row = column + offset % LANES + offset // LANES * half
        rows, last = weight + row * stride, min(height - row, TILE_ROWS) - 1
        if last < 0:
            continue
        c, ahead = spare + offset * LANES, rows + LANES * stride
        if paired:
            tiles.multiply_pairs(c, _VECTOR, rows, stride, 1, last, packed, vector, vectors, words, False, ahead, step)
        else:
            for r in range(last + 1):
                mixed.widen(widened + r * pitch, rows + r * stride, depth)
            tiles.multiply(c, _VECTOR, widened, pitch, 1, last, packed, vector, vectors, words, False, ahead, step)
    for first in range(0, count * BLOCK, _VECTOR):
        for offset in range(0, BLOCK, LANES):
            tiles.transpose(results + first + offset, BLOCK, spare + first + offset * LANES, LANES)
