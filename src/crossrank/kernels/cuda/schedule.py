"""The tiles of Triton's grouped products.

Each expert's rows are cut into tiles on the device, so that a program finds its work in one load.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import add_bias, await_inputs, gated, launch_options
from crossrank.numerics.cuda import narrow
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv

_BLOCK = tl.constexpr(512)


class Schedule(NamedTuple):
    """The table holds the number of tiles, then each tile's expert, first row and its expert's end row."""

    table: Tensor
    max_tiles: int
    tile_rows: int


def plan(x: Tensor, sizes: Tensor, offsets: Tensor | None, tile_rows: int) -> Schedule:
    """Tiles for x [rows, K], or for x [E, capacity, K], where rows count from each expert's own first."""
    num_experts, limit, padded = sizes.numel(), x.shape[-2], x.ndim == 3
    max_tiles = num_experts * cdiv(limit, tile_rows) if padded else most_tiles(limit, num_experts, tile_rows)
    schedule = Schedule(sizes.new_empty(1 + 3 * max_tiles), max_tiles, tile_rows)
    fill(schedule, sizes, offsets, limit, padded=padded)
    return schedule


def most_tiles(num_rows: int, num_experts: int, tile_rows: int) -> int:
    return min(num_rows // tile_rows + num_experts, num_rows)


def fill(schedule: Schedule, sizes: Tensor, offsets: Tensor | None, limit: int, *, padded: bool) -> None:
    (table, max_tiles, tile_rows), count = schedule, sizes.numel()
    _plan[(count,)](sizes, offsets, table, limit, max_tiles, count, padded, tile_rows, **launch_options(sizes))


@device_function
def load_tile(table_ptr, tile):
    entry_ptr = table_ptr + 1 + 3 * tile
    return tl.load(entry_ptr), tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)


def layout_of(tensor: Tensor) -> tuple[Tensor, int, int]:
    """The tensor, and its strides from expert to expert and from row to row."""
    return tensor, tensor.stride(0) if tensor.ndim == 3 else 0, tensor.stride(-2)


@device_function
def row_ptrs(layout, expert, row):
    return layout[0] + expert.to(tl.int64) * layout[1] + row.to(tl.int64) * layout[2]


@device_function
def finish_tile(total, bias, out, expert, row, end, first, N: tl.constexpr, GATING: tl.constexpr):
    """Stores a tile's sums from column `first` on. With GATING they are gate columns and then their up columns."""
    BLOCK_N: tl.constexpr = total.shape[1] if GATING is None else total.shape[1] // 2
    if bias.ptr is not None:
        lane = tl.arange(0, total.shape[1])[None, :]
        column = tl.minimum(first + lane % BLOCK_N, N - 1) + lane // BLOCK_N * N
        total = add_bias(total, tl.load(bias.ptr + expert.to(tl.int64) * bias.strides[0] + column))
    if GATING is None:
        result = total
    else:
        gate, up = tl.split(tl.permute(tl.reshape(total, (total.shape[0], 2, BLOCK_N)), (0, 2, 1)))
        result = gated(gate, up, GATING)
    n = first + tl.arange(0, BLOCK_N)[None, :]
    mask = (row[:, None] < end) & ((n < N) | (N // BLOCK_N * BLOCK_N == N))
    tl.store(row_ptrs(out, expert, row)[:, None] + n, narrow(result, out[0].dtype.element_ty), mask)


@device_function
def _load_sizes(sizes_ptr, expert, mask, limit):
    return tl.minimum(tl.maximum(tl.load(sizes_ptr + expert, mask, 0), 0), limit).to(tl.int64)


@triton.jit(do_not_specialize=["limit", "max_tiles"])
def _plan(
    sizes_ptr, offsets_ptr, table_ptr, limit, max_tiles, E: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
):
    """Whatever the sizes and offsets are, every tile's rows lie within [0, limit)."""
    expert, lane = tl.program_id(0), tl.arange(0, _BLOCK)
    await_inputs()
    size = _load_sizes(sizes_ptr, expert, expert < E, limit)
    rows_before = tl.full((_BLOCK,), 0, tl.int64)
    tiles_before = tl.full((_BLOCK,), 0, tl.int64)
    for other in range(0, E, _BLOCK):
        sizes = _load_sizes(sizes_ptr, other + lane, other + lane < expert, limit)
        rows_before += sizes
        tiles_before += (sizes + ROWS - 1) // ROWS
    if PADDED:
        start = 0
    elif offsets_ptr is None:
        start = tl.sum(rows_before)
    else:
        start = tl.load(offsets_ptr + expert).to(tl.int64)
    end = tl.maximum(tl.minimum(start + size, limit), 0)
    first_tile = tl.sum(tiles_before)
    end_tile = tl.minimum(first_tile + (size + ROWS - 1) // ROWS, max_tiles)
    for base in range(first_tile, end_tile, _BLOCK):
        tile = base + lane
        entry_ptrs, mask = table_ptr + 1 + 3 * tile, tile < end_tile
        tl.store(entry_ptrs, expert, mask)
        tl.store(entry_ptrs + 1, tl.minimum(tl.maximum(start, 0) + (tile - first_tile) * ROWS, end), mask)
        tl.store(entry_ptrs + 2, end, mask)
    tl.store(table_ptr, end_tile, expert == E - 1)
