"""Which kernel serves a call, and with what tiles. Nothing here sees a value that may differ between ranks."""

import math

from crossrank.fused.calls import Gathering, Norm, Reduction
from crossrank.fused.cuda.forms import Tile
from crossrank.runtime.cuda import layout
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_MOST_PACKET_ROWS = 64
_MOST_PACKET_RANKS = 8
_MOST_POLLED_WORDS = 4096  # by one block at once, which holds them in registers
_LEAST_LIBRARY_ELEMENTS = 1 << 21
_NORM_TILE_BYTES = 64 << 10
_SPARE_BYTES = 2 << 10


def for_packets(call: Reduction, size: int, multiprocessors: int) -> Tile | None:
    """Tiles narrow enough to give every multiprocessor one, and deep enough to keep its share of the memory busy."""
    m = max(16, next_power_of_2(call.m))
    n = min(max(16, next_power_of_2(cdiv(call.n, multiprocessors))), 64)
    if m < 64 and 3 * cdiv(call.n, 64) >= multiprocessors:
        n = 64  # the least for which `ProductForm.transposed` holds
    num_words = m * n * call.partials.itemsize // 8
    while num_words * size > _MOST_POLLED_WORDS and n > 16:
        n, num_words = n // 2, num_words // 2
    num_bytes = call.m * cdiv(call.n, n) * n * call.partials.itemsize
    if call.scatter or m > _MOST_PACKET_ROWS or not _fit_packets(num_bytes, size):
        return None
    k, num_stages = (128, 6) if m + n > 96 else (128, 8) if n == 64 else (256, 5)
    num_warps = 8 if 2 * num_words * size > _MOST_POLLED_WORDS or (m, n) == (64, 32) else min(num_words // 32, 4)
    return Tile(m, n, k * 2 // call.dtype.itemsize, num_warps, num_stages)


def suits_library(call: Reduction) -> bool:
    """Where ranks share a GPU there is no link's time to hide, and cuBLAS's faster product decides."""
    return call.partials.itemsize == 2 and call.m * call.n >= _LEAST_LIBRARY_ELEMENTS


def for_stripes(call: Reduction, multiprocessors: int, shared_memory: int) -> Tile:
    return _for_many_rows(call.m, call.n, call.dtype.itemsize, multiprocessors, shared_memory)


def for_ring(call: Gathering, n: int, multiprocessors: int, shared_memory: int) -> Tile:
    """A ring's exchange doesn't depend on its tiles, so here alone they may follow this rank's n."""
    return _for_many_rows(call.m, n, call.dtype.itemsize, multiprocessors, shared_memory)


def most_stages(tile: Tile, itemsize: int, shared_memory: int) -> int:
    """How many steps' operands fit in shared memory, beside Triton's barriers and the scratch of its reductions."""
    return (shared_memory - _SPARE_BYTES) // ((tile.m + tile.n) * tile.k * itemsize)


def for_norm_in_packets(call: Norm, size: int, multiprocessors: int) -> Tile | None:
    """So many rows at a time that a block needs few turns, if its registers suffice."""
    num_rows, row_words = math.prod(call.shape[:-1]), cdiv(call.shape[-1] * call.dtype.itemsize, 8)
    if not _fit_packets(num_rows * row_words * 8, size):
        return None
    return _for_norm(call, 1, min(32 << 10, (128 << 10) // next_power_of_2(size)), multiprocessors)


def for_norm_in_stripes(call: Norm, size: int, multiprocessors: int) -> Tile | None:
    return _for_norm(call, next_power_of_2(size), _NORM_TILE_BYTES, multiprocessors)


def _for_norm(call: Norm, least_rows: int, most_bytes: int, multiprocessors: int) -> Tile | None:
    row_bytes = max(512, next_power_of_2(call.shape[-1] * call.dtype.itemsize))
    wanted = next_power_of_2(cdiv(math.prod(call.shape[:-1]), multiprocessors))
    m = min(max(wanted, least_rows), most_bytes // row_bytes)
    return Tile(m, row_bytes // call.dtype.itemsize, 0, min(m * row_bytes // 256, 16), 1) if m >= least_rows else None


def _fit_packets(num_bytes: int, size: int) -> bool:
    return size <= _MOST_PACKET_RANKS and 2 * num_bytes * size <= layout.PACKET_BYTES


def _for_many_rows(m: int, n: int, itemsize: int, multiprocessors: int, shared_memory: int) -> Tile:
    """The largest tile that still gives most multiprocessors one, and leaves room to load two steps ahead."""
    if itemsize == 4:
        return Tile(64, 64, 32, 4, 3)
    for tile in Tile(128, 256, 64, 8, 4), Tile(128, 128, 64, 8, 5), Tile(64, 128, 128, 4, 4):
        num_tiles = cdiv(m, tile.m) * cdiv(n, tile.n)
        if 4 * num_tiles >= 3 * multiprocessors and most_stages(tile, itemsize, shared_memory) >= 3:
            return tile
    return Tile(64, 64, 128, 4, 4)
