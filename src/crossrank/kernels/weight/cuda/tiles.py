"""Tile sizes of the products with quantised weights, from sweeps on Hopper."""

from typing import NamedTuple

from crossrank.toolchain.cuda.cards import Limits
from crossrank.toolchain.cuda.sizes import next_power_of_2

MOST_VECTORS = 2  # tokens of a dense product that do without the matrix units
PREFETCHED_BYTES = 4 << 20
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
    size = min(whole, 2048) if whole == row_bytes else min(whole, 512)
    return VectorTile(max((2048 if summed else 8192) // size, 2), size, 4, summed or size <= 512)


def dense_rows(num_tokens: int) -> int:
    return 16 if num_tokens <= 16 else 64 if num_tokens <= 512 else 128


def for_fp8(rows: int, is_dense: bool, limits: Limits) -> MatrixTile:
    """A step is 128 columns, which share the activations' scales."""
    if rows == 16:
        return MatrixTile(16, 64, 128, 4, 6 if is_dense else 4)
    if rows == 64:
        return MatrixTile(64, 32, 128, 4, 6) if is_dense else MatrixTile(64, 128, 128, 4, 3)
    return MatrixTile(128, 128, 128, 8, 4 if limits.has_large_shared_memory else 2)


def for_decoding(rows: int, planes: int, itemsize: int, limits: Limits) -> MatrixTile:
    """No operand is less than 128 bytes deep: for narrower ones, ptxas 12.8 can emit a wrong wgmma descriptor."""
    if itemsize == 4:
        return MatrixTile(rows, 64, 32, 8 if rows == 128 else 4, 2)
    if rows == 16:
        return MatrixTile(16, 64, 128, 4, 3)
    return MatrixTile(rows, 128, 64, 8, 3 if limits.has_large_shared_memory or rows == 64 else 2)
