"""Tile sizes of the products with quantised weights, from sweeps on Hopper."""

from typing import NamedTuple

from crossrank.toolchain.cuda.cards import Limits
from crossrank.toolchain.cuda.sizes import next_power_of_2

MOST_VECTORS = 2  # tokens of a dense product that do without the matrix units
PREFETCHED_BYTES = 4 << 20
FP8_ROWS = 64  # the most in a tile
PROGRAMS = 12  # the most for each multiprocessor, where the host knows only a bound on the tiles


class VectorTile(NamedTuple):
    rows: int
    bytes: int
    num_warps: int
    x_for_each_row: bool  # x then arrives in the weights' layout, instead of passing through shared memory


class MatrixTile(NamedTuple):
    m: int
    n: int
    bytes: int
    num_warps: int
    num_stages: int
    copy_engine: bool = False


def for_vectors(row_bytes: int, planes: int, summed: bool) -> VectorTile:
    whole = next_power_of_2(max(row_bytes, 16))
    if planes == 2:  # decoding is the bound, so a warp takes whole rows and widens x once for them
        size = min(whole, 512)
        return VectorTile(max((1024 if summed else 2048) // size, 2), size, 1, False)
    size = min(whole, 4096) if whole == row_bytes else min(whole, 512)
    return VectorTile(max((2048 if summed else 8192) // size, 2), size, 8 if size > 2048 else 4, size <= 2048)


def dense_rows(num_tokens: int) -> int:
    return 16 if num_tokens <= 16 else 64 if num_tokens <= 512 else 128


def rounds_first(rows: int, gathered: bool) -> bool:
    """Whether a kernel of its own rounds the activations to FP8. Otherwise each step rounds its part on the way."""
    return rows > 16 or gathered


def for_fp8(rows: int, width: int, depth: int, num_tiles: int | None, limits: Limits) -> MatrixTile:
    """A step is 128 columns, which share the activations' scales. A dense product knows its `num_tiles` of rows.

    Each step waits for its product, so small programs, of which a multiprocessor runs three, beat large ones. Where
    there aren't programs for all the multiprocessors, they get narrower and load further ahead.
    """
    is_hopper = limits.capability == 90 and limits.has_large_shared_memory
    if not is_hopper:
        return MatrixTile(rows, 64 if rows == 16 else 128, 128, 4, 3)
    if num_tiles is None or num_tiles * width > 128 * limits.multiprocessors:
        return MatrixTile(rows, 128, 128, 4, 5 if rows == 16 and depth > 1024 else 3, copy_engine=True)
    n = max(next_power_of_2(num_tiles * width // limits.multiprocessors + 1), 16)
    return MatrixTile(rows, min(n, 128), 128, 4, 12 if n <= 32 else 6, copy_engine=True)


def for_decoding(rows: int, itemsize: int, limits: Limits) -> MatrixTile:
    """No operand is less than 128 bytes deep: for narrower ones, ptxas 12.8 can emit a wrong wgmma descriptor.

    A step takes the low halves of its bytes and then the high ones, so invariance needs one depth for each dtype.
    """
    if itemsize == 4:
        return MatrixTile(rows, 64, 32, 8 if rows == 128 else 4, 2)
    if rows == 16:
        return MatrixTile(16, 64, 64, 4, 3)
    return MatrixTile(rows, 128, 64, 8, 3 if limits.has_large_shared_memory or rows == 64 else 2)
