"""What the Triton kernels share: covering rows with tiles, and starting a kernel before the one ahead of it has ended.

A kernel launched with `early_start` or `launch_options` calls `await_inputs()` in every program, before any load or
store. Its launch then overlaps the previous kernel (programmatic dependent launch, from Hopper on).
"""

import triton.language as tl
from torch import Tensor

from crossrank.numerics.cuda import widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import INTERPRETED, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2
from crossrank.toolchain.triton_private import cuda_capability_geq


def early_start(tensor: Tensor) -> dict[str, bool]:
    return {"launch_pdl": limits_of(tensor.device).capability >= 90}


def launch_options(tensor: Tensor) -> dict[str, bool]:
    """An early start and fused multiply-adds. Triton warns from 3.9 on unless a launch chooses for or against those."""
    return {"enable_fp_fusion": True, **early_start(tensor)}


def is_aligned(tensor: Tensor) -> bool:
    """As Triton's vector loads and the tensor copy engine need it."""
    return tensor.data_ptr() % 16 == 0 and all(stride and stride % 16 == 0 for stride in tensor.stride()[:-1])


def tiling(out: Tensor, size: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the constants with which `tile_place` covers the rows of `out` in tiles of `size` elements."""
    width = out.shape[-1]
    block = min(next_power_of_2(width), size)
    rows = size // block
    num_tiles = cdiv(out.numel() // width, rows) * cdiv(width, block)
    return (num_tiles,), {"WIDTH": width, "ROWS": rows, "BLOCK": block}


@device_function
def tile_place(num_rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's 64-bit rows [ROWS], its columns [1, BLOCK], and which elements of the tile exist.

    Load what belongs to a row as [ROWS]: as [ROWS, 1] a thread would load it once for each of its columns.
    """
    NUM_BLOCKS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % NUM_BLOCKS * BLOCK + tl.arange(0, BLOCK)[None, :]
    return row, column, (row[:, None] < num_rows) & (column < WIDTH)


@device_function
def await_inputs(HOLD_NEXT: tl.constexpr = False):
    """Wait until all earlier kernels have ended and their writes are visible.

    The next kernel may be scheduled from now on, or with HOLD_NEXT only after the wait.
    """
    if not INTERPRETED:
        if cuda_capability_geq(9, 0):
            if not HOLD_NEXT:
                tl.extra.cuda.gdc_launch_dependents()
            tl.extra.cuda.gdc_wait()
            if HOLD_NEXT:
                tl.extra.cuda.gdc_launch_dependents()


@device_function
def prefetch_rows(ptr, stride, num_rows, WIDTH: tl.constexpr):
    """Ask for rows of WIDTH elements, at most one a thread, to be brought into L2.

    L2 is coherent, so this may come before `await_inputs`: weights then arrive while the previous kernel still runs.
    """
    if not INTERPRETED:
        ITEM: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth // 8
        if cuda_capability_geq(9, 0) and WIDTH * ITEM >= 16:
            PTX: tl.constexpr = """{
                .reg .pred p; .reg .b32 row; .reg .b64 a;
                mov.u32 row, %tid.x; setp.lt.s32 p, row, $3;
                cvt.u64.u32 a, row; mad.lo.s64 a, a, $2, $1; and.b64 a, a, -16;
                @p cp.async.bulk.prefetch.L2.global [a], $4;
                mov.u32 $0, 0;
            }"""
            address, step = ptr.to(tl.int64), tl.cast(stride, tl.int64) * ITEM
            operands = [address, step, tl.cast(num_rows, tl.int32), tl.cast(WIDTH * ITEM // 16 * 16, tl.int32)]
            tl.inline_asm_elementwise(PTX, "=r,l,l,r,r", operands, tl.int32, is_pure=False, pack=1)


@device_function
def sigmoid(x):
    return tl.fdiv(1.0, 1.0 + tl.exp(-x))


@device_function
def silu(x):
    return tl.fdiv(x, 1.0 + tl.exp(-x))


@device_function
def gated(gate, up, GATING: tl.constexpr):
    """SwiGLU, for the numbers (alpha, limit, up_offset) of an `Activation`."""
    if GATING[1] < 3e38:
        gate = tl.where(gate > GATING[1], GATING[1], gate)
        up = tl.where(up > GATING[1], GATING[1], tl.where(up < -GATING[1], -GATING[1], up))
    if GATING[2] != 0:
        up += GATING[2]
    return tl.fdiv(gate, 1.0 + tl.exp(-GATING[0] * gate)) * up


@device_function
def add_bias(sums, bias):
    """Where a tile's depth is one step, Triton would make a plain `+` the first term of the product, not the last."""
    return tl.fma(tl.broadcast_to(widen(bias), sums.shape), tl.full(sums.shape, 1.0, tl.float32), sums)
