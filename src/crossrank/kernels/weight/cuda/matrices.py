"""Many rows times a quantised weight, or each expert's, on the matrix units.

FP8 weights meet FP8 activations there as they are. Any other tile is decoded in registers to the activations' dtype.
Hopper multiplies 64 rows of its first operand at a time and takes only that one from registers, so the weight goes
first where it is decoded or the tokens are few.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.kernels.cuda.schedule import Schedule, finish_tile, layout_of, load_tile, row_ptrs
from crossrank.kernels.weight.cuda import tiles
from crossrank.kernels.weight.cuda.activations import GROUP, round_rows, to_fp8
from crossrank.kernels.weight.cuda.decoders import code_ptrs, columns_of, load_scales, scale_of, unpack, values
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import decode, dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv

Operand = TypeVar("Operand", bound=Tensor | Storage)
_GROUP = tl.constexpr(GROUP)


def decoded(weight: Operand) -> Operand:
    """For an invariant product. All decoding tiles add in one order, and FP8's rounding of activations is left out."""
    return weight._replace(quantize_activations=False) if isinstance(weight, Storage) else weight


def multiplies_in_fp8(weight: Tensor | Storage, dtype: torch.dtype) -> bool:
    if not isinstance(weight, Storage) or not weight.quantize_activations or dtype == torch.float32:
        return False
    (format, (_, columns), *_), depth = weight.codes.scheme, weight.shape[-1]
    return format == "fp8" and columns % GROUP == 0 and depth > 0 and limits_of(weight.device).capability >= 89


def multiply(
    x: Tensor,
    weight: Storage,
    schedule: Schedule | None,
    out: Tensor,
    bias: Tensor | None = None,
    gating: Sequence[float] = (),
    scales: Tensor | None = None,
    row_to_slot: Tensor | None = None,
    top_k: int = 1,
) -> None:
    """As the grouped product's `multiply`. Without a schedule, all rows meet the one matrix."""
    (pointers, form), limits = unpack(weight), limits_of(x.device)
    dtype = x.dtype if scales is None else out.dtype
    in_fp8, halves, width = multiplies_in_fp8(weight, dtype), 2 if gating else 1, out.shape[-1]
    x_blocks = weight_blocks = None
    if in_fp8:
        tile_rows = schedule.tile_rows if schedule else tiles.FP8_ROWS
        num_tiles = None if schedule else cdiv(len(x), tile_rows)
        tile = tiles.for_fp8(tile_rows, form.height, form.depth, num_tiles, limits)
        if is_ours := scales is None and tiles.rounds_first(tile_rows, row_to_slot is not None):
            x, scales = to_fp8(x, schedule if row_to_slot is None else None)
        if tile.copy_engine:
            size, pitch = [len(pointers[0]), halves, width, form.row_bytes], form.row_bytes
            strides = [form.height * pitch, width * pitch, pitch, 1]
            weight_blocks = TensorDescriptor(pointers[0], size, strides, [1, halves, tile.n // halves, GROUP])
            if is_ours and x.ndim == 2 and row_to_slot is None:
                x_blocks = TensorDescriptor.from_tensor(x, [tile.m, GROUP])
    else:
        tile_rows = schedule.tile_rows if schedule else tiles.dense_rows(len(x))
        tile = tiles.for_decoding(tile_rows, dtype.itemsize, limits)
        if scales is not None and limits.capability < 89:
            x = x.view(torch.uint8)
    num_jobs = cdiv(width, tile.n // halves) * (schedule.max_tiles if schedule else cdiv(len(x), tile.m))
    _multiply[(min(num_jobs, limits.multiprocessors * tiles.PROGRAMS) if schedule else num_jobs,)](
        layout_of(x), None if scales is None else layout_of(scales), pointers,
        Strided.of(bias if bias is None or bias.ndim == 2 else bias[None]), layout_of(out), x_blocks, weight_blocks,
        row_to_slot, schedule and schedule.table, 0 if scales is None else scales.stride(-1), len(x),
        form, in_fp8, top_k, tuple(gating) or None, tile.m, tile.n // halves, tile.bytes, tile.num_stages,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(x),
    )  # fmt: skip


@device_function
def _fp8_products(
    rows, weight, columns, x_blocks, weight_blocks, start, F: tl.constexpr, HALVES: tl.constexpr, STAGES: tl.constexpr
):
    x_ptrs, scale_ptrs, group_stride, live = rows
    expert, first, n = columns
    M: tl.constexpr = live.shape[0]
    LANES: tl.constexpr = n.shape[0]
    HALF: tl.constexpr = LANES // HALVES
    # Where a tile's half lies within one block, its scale is a single number, and a step costs one multiply-add.
    ONE_SCALE: tl.constexpr = tl.constexpr(F.block_rows) % HALF == 0 and tl.constexpr(F.height) % LANES == 0
    k, weight_ptrs = tl.arange(0, _GROUP)[None, :], code_ptrs(weight, expert, n, F)[:, None]
    total = tl.full((LANES, M) if M < 64 else (M, LANES), 0.0, tl.float32)
    zeros = tl.full((M,), 0, tl.int32)
    # With its own `num_stages` a loop loads ahead not only the operands, but all tensors: here the scales.
    for depth in tl.range(0, F.depth, _GROUP, num_stages=STAGES):
        inside = (depth + k < F.depth) | (tl.constexpr(F.depth) % _GROUP == 0)
        if x_blocks is None:
            x = tl.load(x_ptrs[:, None] + depth + k, live[:, None] & inside, 0.0)
        else:
            x = x_blocks.load([start, depth])
        if weight_blocks is None:
            codes = tl.load(weight_ptrs + depth + k, inside, 0.0)
        else:
            codes = weight_blocks.load([expert, 0, first, depth]).reshape(LANES, _GROUP)
        if x.dtype == tl.float8e4nv:
            rounded, x_scales = x, tl.load(scale_ptrs + depth // _GROUP * group_stride.to(tl.int64), live, 0.0)
        else:
            rounded, x_scales = round_rows(x)
        if M < 64:
            scales = scale_of(load_scales(weight, expert, n, depth, n >= 0, F)[0])
            total += dot(codes, rounded.T) * (scales[:, None] * x_scales[None, :])
        elif ONE_SCALE:
            factors = (x_scales * scale_of(load_scales(weight, expert, first + zeros, depth, live, F)[0]))[:, None]
            if HALVES == 2:
                up = scale_of(load_scales(weight, expert, first + F.height // 2 + zeros, depth, live, F)[0])
                factors = tl.where(tl.arange(0, LANES)[None, :] < LANES // 2, factors, (x_scales * up)[:, None])
            total += dot(rounded, codes.T) * factors
        elif F.blocks_across == 1:
            total += dot(rounded, codes.T) * x_scales[:, None]
        else:
            scales = scale_of(load_scales(weight, expert, n, depth, n >= 0, F)[0])
            total += dot(rounded, codes.T) * (x_scales[:, None] * scales[None, :])
    if M < 64:
        return total.T
    elif not ONE_SCALE and F.blocks_across == 1:
        return total * scale_of(load_scales(weight, expert, n, 0, n >= 0, F)[0])[None, :]
    else:
        return total


@device_function
def _decoded_products(
    rows, weight, columns, F: tl.constexpr, BYTES: tl.constexpr, DTYPE: tl.constexpr, STAGES: tl.constexpr
):
    x_ptrs, scale_ptrs, group_stride, live = rows
    expert, _, n = columns
    LANES: tl.constexpr = n.shape[0]
    ONE_SCALE: tl.constexpr = F.block_bytes % BYTES == 0
    weight_ptrs, unit = code_ptrs(weight, expert, n, F)[:, None], 16 * tl.arange(0, 1 if ONE_SCALE else BYTES // 16)
    total = tl.full((LANES, live.shape[0]), 0.0, tl.float32)
    for start in tl.range(0, F.row_bytes, BYTES, num_stages=STAGES):
        byte = start + tl.arange(0, BYTES)
        codes = tl.load(weight_ptrs + byte[None, :], (byte[None, :] < F.row_bytes) | (F.row_bytes % BYTES == 0), 0.0)
        stored, zeros = load_scales(weight, expert, n[:, None], start + unit[None, :], n[:, None] >= 0, F)
        scales = narrow(scale_of(stored), DTYPE) if F.format == "mxfp4" and DTYPE == tl.bfloat16 else scale_of(stored)
        if not ONE_SCALE:
            scales, zeros = _for_each_byte(scales), _for_each_byte(zeros)
        for plane in tl.static_range(F.planes + tl.constexpr(0)):
            k = columns_of(byte, plane, F)[:, None]
            mask = live[None, :] & ((k < F.depth) | (F.depth % (BYTES * F.planes) == 0))
            x = tl.load(x_ptrs[None, :] + k, mask, 0.0)
            if x.dtype.primitive_bitwidth == 8:
                x_scales = tl.load(scale_ptrs[None, :] + k // _GROUP * group_stride, mask, 0.0)
                x = narrow((decode(x, "e4m3fn") if x.dtype == tl.uint8 else widen(x)) * x_scales, DTYPE)
            total = dot(values(codes, scales, zeros, plane, F, x.dtype), x, total)
    return total.T


@device_function
def _for_each_byte(units):
    ROWS: tl.constexpr = units.shape[0]
    UNITS: tl.constexpr = units.shape[1]
    return tl.reshape(tl.broadcast_to(units[:, :, None], (ROWS, UNITS, 16)), (ROWS, UNITS * 16))


@triton.jit(do_not_specialize=["group_stride", "num_rows"])
def _multiply(
    x, x_scales, weight, bias, out, x_blocks, weight_blocks, row_to_slot_ptr, table_ptr, group_stride, num_rows,
    F: tl.constexpr, IN_FP8: tl.constexpr, TOP_K: tl.constexpr, GATING: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BYTES: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    HALVES: tl.constexpr = 1 if GATING is None else 2
    N: tl.constexpr = F.height // HALVES
    NUM_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    lane = tl.arange(0, HALVES * BLOCK_N)
    await_inputs()
    num_tiles = (num_rows + BLOCK_M - 1) // BLOCK_M if table_ptr is None else tl.load(table_ptr)
    for job in range(tl.program_id(0), num_tiles * NUM_BLOCKS, tl.num_programs(0)):
        if table_ptr is None:
            # Up to 8 neighbouring programs take different tokens and the same weight rows, which are then read once.
            band, place = job // (8 * NUM_BLOCKS) * 8, job % (8 * NUM_BLOCKS)
            size = tl.minimum(num_tiles - band, 8)
            expert, start, end = tl.full((), 0, tl.int32), (band + place % size) * BLOCK_M, num_rows
            first = place // size * BLOCK_N
        else:
            expert, start, end = load_tile(table_ptr, job // NUM_BLOCKS)
            first = job % NUM_BLOCKS * BLOCK_N
        row = start + tl.arange(0, BLOCK_M)
        src_row = row if row_to_slot_ptr is None else tl.load(row_to_slot_ptr + row, row < end, 0) // TOP_K
        x_ptrs = row_ptrs(x, expert, src_row)
        rows = x_ptrs, x_ptrs if x_scales is None else row_ptrs(x_scales, expert, src_row), group_stride, row < end
        columns = expert, first, tl.minimum(first + lane % BLOCK_N, N - 1) + lane // BLOCK_N * N
        if IN_FP8:
            total = _fp8_products(rows, weight, columns, x_blocks, weight_blocks, start, F, HALVES, STAGES)
        else:
            total = _decoded_products(rows, weight, columns, F, BYTES, out[0].dtype.element_ty, STAGES)
        finish_tile(total, bias, out, expert, row, end, first, N, GATING)
