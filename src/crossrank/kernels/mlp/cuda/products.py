"""Grouped products with a bias or a transposed weight, and a weight's gradient."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, is_aligned, launch_options
from crossrank.kernels.cuda.schedule import Schedule, fill, load_tile, most_tiles
from crossrank.kernels.grouped.cuda import multiply, tiles
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.sizes import cdiv

_EXPERTS = tl.constexpr(256)


def plan_products(sizes: Tensor, num_rows: int, itemsize: int, plan: Tensor) -> None:
    fill(_schedule(plan, num_rows, sizes.numel(), itemsize), sizes, None, num_rows, padded=False)


def _schedule(table: Tensor, num_rows: int, num_experts: int, itemsize: int) -> Schedule:
    tile_rows = tiles.num_rows(num_rows / num_experts, itemsize)
    return Schedule(table, most_tiles(num_rows, num_experts, tile_rows), tile_rows)


def expert_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, plan: Tensor, row_to_slot: Tensor | None,
    top_k: int, transposed: bool, out: Tensor,
) -> None:  # fmt: skip
    schedule = _schedule(plan, out.shape[0], sizes.numel(), x.itemsize)
    if bias is None and not transposed:
        return multiply(x, weight, schedule, out, row_to_slot=row_to_slot, top_k=top_k)
    limits, (depth, width) = limits_of(x.device), (x.shape[1], out.shape[1])
    tuned = depth > 0 and _is_tuned(x, weight)
    tile = tiles.for_product(schedule.tile_rows, x.itemsize, tuned, schedule.max_tiles, limits)
    programs = min(schedule.max_tiles * cdiv(width, tile.n), limits.multiprocessors * tiles.PROGRAMS)
    _biased_product[(programs,)](
        x, weight, bias, out, row_to_slot, schedule.table,
        x.stride(0), *(weight.mT if transposed else weight).stride(), 0 if bias is None else bias.stride(0),
        out.stride(0), TOP_K=top_k, N=width, K=depth, BLOCK_M=schedule.tile_rows, BLOCK_N=tile.n, BLOCK_K=tile.k,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(x),
    )  # fmt: skip


def expert_outer(a: Tensor, b: Tensor, sizes: Tensor, out: Tensor) -> None:
    """An expert has few rows beside its weight's size, so two programs share a multiprocessor: one stores, one adds."""
    num_experts, height, width = out.shape
    block = 128 if _is_tuned(a, b) else 64
    _outer[(num_experts * cdiv(height, block) * cdiv(width, block),)](
        a, b, sizes, out, a.stride(0), b.stride(0), *out.stride()[:2], len(a), E=num_experts, M=height, N=width,
        BLOCK=block, BLOCK_K=128 // a.itemsize, num_warps=4, num_stages=3, **launch_options(a),
    )  # fmt: skip


def _is_tuned(first: Tensor, second: Tensor) -> bool:
    return first.itemsize == 2 and is_aligned(first) and is_aligned(second)


@triton.jit
def _biased_product(
    x_ptr, weight_ptr, bias_ptr, out_ptr, row_to_slot_ptr, table_ptr,
    x_stride, expert_stride, n_stride, k_stride, bias_stride, out_stride,
    TOP_K: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Triton specialises whichever of the weight's strides is 1, and loads vectors along it."""
    NUM_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    k = tl.arange(0, BLOCK_K)
    await_inputs()
    for job in range(tl.program_id(0), tl.load(table_ptr) * NUM_BLOCKS, tl.num_programs(0)):
        expert, start, end = load_tile(table_ptr, job // NUM_BLOCKS)
        row, n = start + tl.arange(0, BLOCK_M), job % NUM_BLOCKS * BLOCK_N + tl.arange(0, BLOCK_N)
        src_row = row if row_to_slot_ptr is None else tl.load(row_to_slot_ptr + row, row < end, 0) // TOP_K
        x_ptrs = x_ptr + src_row.to(tl.int64)[:, None] * x_stride + k[None, :]
        weight_ptrs = weight_ptr + expert.to(tl.int64) * expert_stride
        weight_ptrs += n.to(tl.int64)[None, :] * n_stride + k.to(tl.int64)[:, None] * k_stride
        in_width = (n < N) | (N % BLOCK_N == 0)

        total = tl.full((BLOCK_M, BLOCK_N), 0.0, tl.float32)
        for depth in range(0, K, BLOCK_K):
            inside = (depth + k < K) | (K % BLOCK_K == 0)
            rows = tl.load(x_ptrs + depth, (row[:, None] < end) & inside[None, :], 0.0)
            step = tl.cast(depth, tl.int64) * k_stride
            total = dot(rows, tl.load(weight_ptrs + step, in_width[None, :] & inside[:, None], 0.0), total)
        if bias_ptr is not None:
            total += widen(tl.load(bias_ptr + expert.to(tl.int64) * bias_stride + n, in_width, 0.0))[None, :]
        out_ptrs = out_ptr + row.to(tl.int64)[:, None] * out_stride + n[None, :]
        tl.store(out_ptrs, narrow(total, out_ptr.dtype.element_ty), (row[:, None] < end) & in_width[None, :])


@triton.jit(do_not_specialize=["num_rows"])
def _outer(
    a_ptr, b_ptr, sizes_ptr, out_ptr, a_stride, b_stride, expert_stride, out_stride, num_rows,
    E: tl.constexpr, M: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Neighbouring programs serve one expert, whose rows then stay in L2."""
    ACROSS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    NUM_TILES: tl.constexpr = (M + BLOCK - 1) // BLOCK * ACROSS
    expert, tile = tl.program_id(0) // NUM_TILES, tl.program_id(0) % NUM_TILES
    m, n = tile // ACROSS * BLOCK + tl.arange(0, BLOCK), tile % ACROSS * BLOCK + tl.arange(0, BLOCK)
    in_height, in_width = (m < M) | (M % BLOCK == 0), (n < N) | (N % BLOCK == 0)
    await_inputs()
    before = tl.full((_EXPERTS,), 0, tl.int32)
    for first in range(0, E, _EXPERTS):
        other = first + tl.arange(0, _EXPERTS)
        before += tl.load(sizes_ptr + other, other < expert, 0)
    start = tl.sum(before)
    end = tl.minimum(start + tl.load(sizes_ptr + expert), num_rows)

    total = tl.full((BLOCK, BLOCK), 0.0, tl.float32)
    for base in range(start, end, BLOCK_K):
        row = base + tl.arange(0, BLOCK_K)
        inside, offset = row[:, None] < end, row.to(tl.int64)[:, None]
        left = tl.load(a_ptr + offset * a_stride + m[None, :], inside & in_height[None, :], 0.0)
        right = tl.load(b_ptr + offset * b_stride + n[None, :], inside & in_width[None, :], 0.0)
        total = dot(tl.trans(left), right, total)
    out_ptrs = out_ptr + expert.to(tl.int64) * expert_stride + m.to(tl.int64)[:, None] * out_stride + n[None, :]
    tl.store(out_ptrs, narrow(total, out_ptr.dtype.element_ty), in_height[:, None] & in_width[None, :])
