"""Rounds activations to FP8, with a scale for each row's 128 columns, as FP8 checkpoints were trained or tuned for."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.kernels.cuda.schedule import Schedule, layout_of, load_tile, row_ptrs
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv

GROUP = 128
_GROUP = tl.constexpr(GROUP)


def to_fp8(x: Tensor, schedule: Schedule | None) -> tuple[Tensor, Tensor]:
    """Of the schedule's rows, or else of all. Neighbouring rows' scales lie together."""
    *rows, depth = x.shape
    num_groups, tile_rows = cdiv(depth, GROUP), schedule.tile_rows if schedule else 16 if len(x) <= 512 else 64
    codes = x.new_empty((*rows, num_groups * GROUP), dtype=torch.float8_e4m3fn)
    scales = x.new_empty((num_groups, *rows), dtype=torch.float32).movedim(0, -1)
    num_tiles = schedule.max_tiles if schedule else cdiv(len(x), tile_rows)
    _to_fp8[(num_tiles * num_groups,)](
        layout_of(x), layout_of(codes), layout_of(scales), schedule and schedule.table, scales.stride(-1), len(x),
        K=depth, ROWS=tile_rows, num_warps=8 if tile_rows > 64 else 4, **launch_options(x),
    )  # fmt: skip
    return codes, scales


@device_function
def round_rows(rows):
    """FP8 and a scale for each. An infinity makes NaN of its own code, and a NaN stays one."""
    scale = tl.maximum(tl.max(tl.abs(widen(rows)), 1), 1e-30) * (1 / 448)
    return narrow(widen(rows) * (1 / scale)[:, None], tl.float8e4nv), scale


@triton.jit(do_not_specialize=["group_stride", "num_rows"])
def _to_fp8(x, codes, scales, table_ptr, group_stride, num_rows, K: tl.constexpr, ROWS: tl.constexpr):
    NUM_GROUPS: tl.constexpr = (K + _GROUP - 1) // _GROUP
    tile, group = tl.program_id(0) // NUM_GROUPS, tl.program_id(0) % NUM_GROUPS
    await_inputs()
    if table_ptr is None:
        expert, start, end = tl.full((), 0, tl.int32), tile * ROWS, num_rows
    else:
        expert, start, end = load_tile(table_ptr, tile)
        end = tl.where(tile < tl.load(table_ptr), end, start)
    if start < end:
        row, k = start + tl.arange(0, ROWS), group * _GROUP + tl.arange(0, _GROUP)[None, :]
        live = row[:, None] < end
        mask = live & ((k < K) | (K == NUM_GROUPS * _GROUP))
        rounded, scale = round_rows(tl.load(row_ptrs(x, expert, row)[:, None] + k, mask, 0.0))
        tl.store(row_ptrs(codes, expert, row)[:, None] + k, rounded, live)
        tl.store(row_ptrs(scales, expert, row) + group.to(tl.int64) * group_stride, scale, row < end)
