"""The Triton grouped product. Neighbouring programs share rows or an expert's weight, so each is read once."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from crossrank.kernels.cuda import await_inputs, is_aligned, launch_options
from crossrank.kernels.cuda.schedule import Schedule, finish_tile, layout_of, load_tile, plan, row_ptrs
from crossrank.kernels.grouped import reference
from crossrank.kernels.grouped.cuda import tiles
from crossrank.kernels.weight.cuda import matrices
from crossrank.kernels.weight.cuda.tiles import FP8_ROWS
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import decode, dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.cuda.sizes import cdiv

_SCALE_GROUP = tl.constexpr(reference.SCALE_GROUP)


def grouped_matmul(
    x: Tensor, weight: Tensor | Storage, sizes: Tensor, offsets: Tensor | None, scales: Tensor | None,
    bias: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    weight = matrices.decoded(weight) if invariant else weight  # with a plain one, every tile adds in order
    # The padded layout has room for every token in every expert; an expert typically gets a sixteenth of them.
    rows_an_expert = x.shape[1] / 16 if x.ndim == 3 else len(x) / len(sizes)
    schedule = plan(x, sizes, offsets, tile_rows(rows_an_expert, out.dtype, weight))
    multiply(x, weight, schedule, out, bias=bias, gating=gating, scales=scales)


def tile_rows(rows_an_expert: float, dtype: torch.dtype, *weights: Tensor | Storage) -> int:
    """For a schedule that serves all these weights."""
    rows = tiles.num_rows(rows_an_expert, dtype.itemsize)
    return min(rows, FP8_ROWS) if any(matrices.multiplies_in_fp8(weight, dtype) for weight in weights) else rows


def multiply(
    x: Tensor,
    weight: Tensor | Storage,
    schedule: Schedule,
    out: Tensor,
    *,
    bias: Tensor | None = None,
    gating: Sequence[float] = (),
    scales: Tensor | None = None,
    row_to_slot: Tensor | None = None,
    top_k: int = 1,
) -> None:
    """With `row_to_slot`, x is in token order and row r is its token row_to_slot[r] // top_k."""
    if isinstance(weight, Storage):
        return matrices.multiply(x, weight, schedule, out, bias, gating, scales, row_to_slot, top_k)
    (num_experts, _, depth), width, halves = weight.shape, out.shape[-1], 2 if gating else 1
    limits = limits_of(x.device)
    if scales is not None and limits.capability < 89:
        x = x.view(torch.uint8)  # Triton refuses even a pointer to FP8 there
    tuned = weight.itemsize == 2 and depth > 0 and is_aligned(x) and is_aligned(weight)
    tile = tiles.for_product(schedule.tile_rows, weight.itemsize, tuned, schedule.max_tiles, limits)
    columns = tile.n // halves
    weight_blocks = x_blocks = None
    if tile.persistent:
        expert_stride, row_stride, _ = weight.stride()
        shape, strides = [num_experts, halves, width, depth], [expert_stride, width * row_stride, row_stride, 1]
        weight_blocks = TensorDescriptor(weight, shape, strides, [1, halves, columns, tile.k])
        if x.ndim == 2 and row_to_slot is None:
            x_blocks = TensorDescriptor.from_tensor(x, [schedule.tile_rows, tile.k])
    most_programs = limits.multiprocessors * (1 if tile.persistent else tiles.PROGRAMS)
    _multiply[(min(schedule.max_tiles * cdiv(width, columns), most_programs),)](
        layout_of(x), layout_of(weight), None if scales is None else layout_of(scales), Strided.of(bias),
        layout_of(out), x_blocks, weight_blocks, row_to_slot, schedule.table, GATING=tuple(gating) or None,
        TOP_K=top_k, N=width, K=depth, BLOCK_M=schedule.tile_rows, BLOCK_N=columns, BLOCK_K=tile.k,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(x),
    )  # fmt: skip


@triton.jit
def _multiply(
    x, weight, scales, bias, out, x_blocks, weight_blocks, row_to_slot_ptr, table_ptr,
    TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GATING: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """With GATING a weight tile is BLOCK_N gate rows and then their up rows, so that one product serves both."""
    HALVES: tl.constexpr = 1 if GATING is None else 2
    NUM_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    DTYPE: tl.constexpr = weight[0].dtype.element_ty
    lane, k = tl.arange(0, HALVES * BLOCK_N)[None, :], tl.arange(0, BLOCK_K)
    await_inputs()
    num_jobs = tl.load(table_ptr) * NUM_BLOCKS
    for job in tl.range(tl.program_id(0), num_jobs, tl.num_programs(0), flatten=weight_blocks is not None):
        expert, start, end = load_tile(table_ptr, job // NUM_BLOCKS)
        first = job % NUM_BLOCKS * BLOCK_N
        row = start + tl.arange(0, BLOCK_M)
        src_row = row if row_to_slot_ptr is None else tl.load(row_to_slot_ptr + row, row < end, 0) // TOP_K
        x_ptrs = row_ptrs(x, expert, src_row)[:, None] + k[None, :]
        weight_ptrs = row_ptrs(weight, expert, first + lane % BLOCK_N + lane // BLOCK_N * N) + k[:, None]
        in_weight = (first + lane % BLOCK_N < N) | (N % BLOCK_N == 0)

        total = tl.full((BLOCK_M, HALVES * BLOCK_N), 0.0, tl.float32)
        for depth in range(0, K, BLOCK_K):
            inside = (depth + k < K) | (K % BLOCK_K == 0)
            if x_blocks is None:
                rows = tl.load(x_ptrs + depth, (row[:, None] < end) & inside[None, :], 0.0)
            else:
                rows = x_blocks.load([start, depth])
            if scales is not None:
                scale = tl.load(row_ptrs(scales, expert, row) + depth // _SCALE_GROUP, row < end, 0.0)
                values = decode(rows, "e4m3fn") if rows.dtype == tl.uint8 else widen(rows)
                rows = narrow(values * scale[:, None], DTYPE)
            if weight_blocks is None:
                columns = tl.load(weight_ptrs + depth, in_weight & inside[:, None], 0.0)
            else:
                columns = weight_blocks.load([expert, 0, first, depth]).reshape(HALVES * BLOCK_N, BLOCK_K).T
            total = dot(rows, columns, total)
        finish_tile(total, bias, out, expert, row, end, first, N, GATING)
