"""Tile sizes and grids, chosen on the host."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from crossrank.toolchain import target
from crossrank.toolchain.cuda.launch import TRITON_TYPES
from crossrank.toolchain.cuda.sizes import next_power_of_2

_INTEGERS = {1: tl.int8, 2: tl.int16, 4: tl.int32}


class RowTile(NamedTuple):
    nbytes: int  # of one row, that a program moves at a time
    warps: int
    blocks: int  # in the grid at most, for each multiprocessor that the group may use


class RouteTile(NamedTuple):
    most_slots: float  # of the batches that it serves
    slots: int  # that a program looks at in one step
    experts: int  # that a program counts
    warps: int


# For low-latency mode, then for high-throughput mode.
ROW_TILES = {
    "fetch": (RowTile(4096, 4, 32), RowTile(8192, 4, 64)),
    "deliver": (RowTile(4096, 4, 32), RowTile(8192, 4, 64)),
    "quantize": (RowTile(2048, 4, 32), RowTile(2048, 2, 128)),
    "send": (RowTile(2048, 4, 16), RowTile(4096, 4, 64)),
    "add": (RowTile(2048, 4, 16), RowTile(4096, 4, 64)),
}
# A source's slots are scanned in order, so a large batch wants few, wide steps. One warp needs no barriers.
ANNOUNCE_TILES = RouteTile(32, 32, 8, 1), RouteTile(2048, 1024, 4, 8), RouteTile(float("inf"), 8192, 2, 16)
NUMBER_TILES = RouteTile(32, 64, 0, 1), RouteTile(float("inf"), 1024, 0, 8)


def route_tile(choices: tuple[RouteTile, ...], num_tokens: int, num_slots: int) -> RouteTile:
    padded = max(num_tokens, 1) * next_power_of_2(num_slots)
    tile = next(tile for tile in choices if padded <= tile.most_slots)
    return tile._replace(experts=128) if target.INTERPRETED else tile  # whose time goes by programs, not by elements


def rows_of(dtype: torch.dtype, hidden: int, aligned: bool, *, as_bits: bool, nbytes: int = 0) -> dict[str, Any]:
    """The constants for rows that a kernel takes `nbytes` at a time. `aligned` is about the tensors' first bytes."""
    row_bytes = hidden * dtype.itemsize
    aligned = aligned and row_bytes % 16 == 0
    unit = 4 if aligned and as_bits else dtype.itemsize
    return {
        "dtype": _INTEGERS[unit] if as_bits else TRITON_TYPES[dtype],
        "width": row_bytes // unit,
        "aligned": aligned,
        "block": min(nbytes // unit, max(128, next_power_of_2(row_bytes // unit))),
    }


def most_blocks(link: Any, per_multiprocessor: int) -> int:
    return int(link.num_blocks) * (1 if target.INTERPRETED else per_multiprocessor)
