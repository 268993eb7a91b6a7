"""How each kernel covers a message. Ranks must choose alike, so this looks only at what they agree on."""

from typing import NamedTuple

from crossrank.runtime.cuda import layout
from crossrank.toolchain import target
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


class Grid(NamedTuple):
    num_blocks: int
    num_warps: int
    block: int  # words in a tile


def for_packets(nbytes: int, tiles_at_once: int, num_blocks: int, multiprocessors: int) -> Grid:
    """A block for each multiprocessor at most: two would spread out and keep a late peer's larger kernels off them."""
    most = min(2 * num_blocks, multiprocessors)
    warps = min(max(next_power_of_2(cdiv(nbytes, most * tiles_at_once * 256)), 4), 16)
    block = 2048 // next_power_of_2(tiles_at_once) if target.INTERPRETED else 32 * warps
    block = max(block, 64)
    return Grid(_clamp(cdiv(nbytes, tiles_at_once * block * 8), most), warps, block)


def for_stages(piece_bytes: int, size: int, num_blocks: int) -> Grid:
    """`piece_bytes` go to each rank. A thread has 16 bytes of every piece in flight, and more when pieces are long."""
    ranks = next_power_of_2(size)
    block = 1024
    if piece_bytes > num_blocks * block * 8:
        block = max(block, 8192 // ranks)
    block = min(block, layout.STAGE_BYTES // 8 // ranks)
    return Grid(_clamp(cdiv(piece_bytes, block * 8), num_blocks), min(16, block // 64), block)


def cell_bytes(size: int) -> int:
    return int(layout.MAILBOX_BYTES // (max(4, next_power_of_2(size)) * layout.MAILBOX_BLOCKS * 2))


def for_transfer(nbytes: int, size: int, num_blocks: int) -> Grid:
    """A rank's sends and receives may all wait at once, each on its own stream, and must all be resident."""
    most = 1 if target.INTERPRETED else _clamp(num_blocks // size, layout.MAILBOX_BLOCKS)
    return Grid(_clamp(cdiv(nbytes, cell_bytes(size)), most), 16, min(4096, cell_bytes(size) // 8))


def _clamp(count: int, most: int) -> int:
    return max(1, min(count, most))
