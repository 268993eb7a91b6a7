"""Tile sizes of the grouped product, from sweeps on Hopper."""

from typing import NamedTuple

from crossrank.toolchain.cuda.cards import Limits


class Tile(NamedTuple):
    """Weight rows and depth of one step.

    A persistent product has one program a multiprocessor, which loads its next tile while it stores the last.
    """

    n: int
    k: int
    num_warps: int
    num_stages: int
    persistent: bool = False


# By a tile's rows. With 16 or 64 the product is bound by memory, and tiles of several shapes come within 1%.
_TILES = {16: Tile(64, 128, 4, 4), 64: Tile(128, 64, 4, 4), 128: Tile(256, 64, 8, 4, persistent=True)}
_SMALL_TILES = {16: Tile(64, 128, 4, 3), 64: Tile(128, 64, 4, 3), 128: Tile(128, 64, 8, 3)}
# The most programs a multiprocessor otherwise. The host knows only a bound on the tiles, and idle programs take time.
PROGRAMS = 12


def num_rows(rows_an_expert: float, itemsize: int) -> int:
    """A tile's rows. An expert with more rows than that has its weight read again, from L2."""
    return 16 if rows_an_expert <= 10 else 64 if rows_an_expert <= 56 or itemsize == 4 else 128


def for_product(rows: int, itemsize: int, tuned: bool, max_tiles: int, limits: Limits) -> Tile:
    """The tuned tiles are for aligned 2-byte rows. With less shared memory than Hopper's they lose a stage.

    No tile is less than 128 bytes deep: for narrower wgmma operands, ptxas 12.8 can emit a wrong descriptor.
    """
    if not tuned:
        return Tile(64, 128 // itemsize, 8 if rows == 128 else 4, 3)
    if rows == 16 and max_tiles <= 16 and limits.has_large_shared_memory:  # too few programs to hide each other's loads
        return Tile(64, 256, 4, 3)
    return (_TILES if limits.has_large_shared_memory else _SMALL_TILES)[rows]
