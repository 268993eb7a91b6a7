"""Which kernel serves a dense product, and with which tiles, from sweeps on Hopper."""

from typing import NamedTuple

from crossrank.toolchain.cuda.cards import Limits
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


class Tile(NamedTuple):
    """Tokens, weight rows and depth of one step."""

    m: int
    n: int
    k: int
    num_warps: int
    num_stages: int = 1


# Of the weight, fetched while the previous kernel still runs. More than this delays that kernel by more than it saves.
PREFETCHED_BYTES = 4 << 20


def suits_vectors(num_tokens: int, width: int, depth: int) -> bool:
    """Few tokens, or a weight as small as a router's, whose matrix tiles would occupy only some multiprocessors."""
    return num_tokens <= 2 or (num_tokens <= 16 and width <= 512 and depth >= 512)


def suits_library(num_tokens: int, width: int, itemsize: int) -> bool:
    """cuBLAS's Hopper kernels for 16-bit types need output rows of whole 16-byte units, and are slow to start."""
    return itemsize == 4 or (width % 8 == 0 and (width > 128 or num_tokens > 256))


def for_vectors(num_tokens: int, depth: int) -> Tile:
    """All of a program's loads are in flight at once, if the rows aren't too long."""
    k = min(next_power_of_2(max(depth, 16)), 4096)
    num_warps = 8 if k > 1024 else 4
    return Tile(1, 4096 // k, k, num_warps) if num_tokens == 1 else Tile(2, max(8192 // k, 4), k, num_warps)


def for_whole_rows(height: int, block: int, itemsize: int, limits: Limits) -> Tile:
    """32 KiB a program, or less where multiprocessors would otherwise be idle."""
    rows = min((32 << 10) // (block * itemsize), next_power_of_2(cdiv(height, limits.multiprocessors)))
    return Tile(1, rows, block, 8 if rows * block > 2048 else 4)


def for_whole_rows_in_order(block: int) -> Tile:
    """Each warp does all the adding, so there are just enough of them to load the rows in time."""
    return Tile(1, 16, block, 4 if block > 2048 else 2)


def for_slots(itemsize: int) -> tuple[Tile, Tile]:
    """For the two products of a few tokens' experts: narrow, so that the programs share out evenly."""
    return Tile(16, 32, 512 // itemsize, 2, 3), Tile(8, 16, 512 // itemsize, 1, 3)


def for_matrices(num_tokens: int, width: int, itemsize: int, limits: Limits) -> Tile:
    """Long prompts share one tile, so that no new length stops to compile."""
    return in_order(num_tokens, width, itemsize, limits) if num_tokens <= 512 else _compact(num_tokens, itemsize)


def _compact(num_tokens: int, itemsize: int) -> Tile:
    if num_tokens <= 16:
        return Tile(16, 32, 512 // itemsize, 4, 4)
    return Tile(64, 64, 256 // itemsize, 4, 3) if num_tokens <= 512 else Tile(64, 128, 128 // itemsize, 4, 3)


def in_order(num_tokens: int, width: int, itemsize: int, limits: Limits) -> Tile:
    """Matrix tiles for any number of tokens, since they all add along the depth in order.

    No program shares its depth with another, so for few tokens they are narrow, and each keeps many loads in flight.
    """
    if itemsize == 4 or not limits.has_large_shared_memory:
        return _compact(num_tokens, itemsize)
    if num_tokens <= 16:
        return Tile(16, 16, 1024, 2, 3) if width <= 16 * limits.multiprocessors else Tile(16, 64, 256, 4, 5)
    columns = cdiv(num_tokens, 64) * width // limits.multiprocessors  # for each multiprocessor, in tiles of 64 rows
    if columns < 4:
        return Tile(16, 16, 1024, 2, 3) if columns < 3 else Tile(16, 32, 256, 4, 6)
    if columns < 64:
        return Tile(64, 16, 256, 4, 5) if columns < 16 else Tile(64, 64, 128, 4, 6)
    return Tile(128, 256, 64, 8, 3) if columns >= 512 and num_tokens > 64 else Tile(64, 128, 64, 4, 4)
