"""One token's experts with the bits of the grouped products. Each slot is a tile, so nothing is sorted."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options, prefetch_rows
from crossrank.kernels.cuda.schedule import finish_tile, layout_of
from crossrank.kernels.dense.cuda import matrix_products, tiles
from crossrank.kernels.permute.cuda import combine_rows
from crossrank.kernels.weight.cuda.vectors import load_expert
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.cuda.sizes import cdiv


def ordered_experts(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], out: Tensor,
) -> None:  # fmt: skip
    num_slots, (_, hidden, width) = ids.numel(), w2.shape
    inner, rows, slot_to_row = x.new_empty(num_slots, width), x.new_empty(num_slots, hidden), ids.new_empty(ids.shape)
    _launch(x.expand(num_slots, -1), w13, b13, ids, first_expert, tuple(gating), slot_to_row, inner)
    _launch(inner, w2, b2, ids, first_expert, None, None, rows)
    combine_rows(rows, slot_to_row, weights, out)


def _launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, first_expert: int, gating: Sequence[float] | None,
    slot_to_row: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    tile, width = tiles.for_slots(x.itemsize), out.shape[1]
    columns = tile.n // 2 if gating else tile.n
    _multiply_slots[(len(out) * cdiv(width, columns),)](
        x, x.stride(0), layout_of(weight), Strided.of(bias), ids, slot_to_row, layout_of(out), first_expert,
        tiles.PREFETCHED_IN_ORDER // (tile.n * x.shape[1] * x.itemsize), E=len(weight), N=width, K=x.shape[1],
        GATING=gating, BLOCK_N=columns, BLOCK_K=tile.k,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_expert", "num_prefetching"])
def _multiply_slots(
    x_ptr, x_stride, weight, bias, ids_ptr, slot_to_row_ptr, out, first_expert, num_prefetching,
    E: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GATING: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The first product has GATING. It holds the second back until the ids are there, for that one to prefetch."""
    NUM_BLOCKS: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    HALVES: tl.constexpr = 1 if GATING is None else 2
    slot, first = tl.program_id(0) // NUM_BLOCKS, tl.program_id(0) % NUM_BLOCKS * BLOCK_N
    if GATING is not None:
        await_inputs(HOLD_NEXT=True)
    expert, used = load_expert(ids_ptr + slot, first_expert, E)
    expert_ptr = weight[0] + expert * weight[1]
    if GATING is None:
        if used & (tl.program_id(0) < num_prefetching):
            prefetch_rows(expert_ptr + first.to(tl.int64) * weight[2], weight[2], tl.minimum(N - first, BLOCK_N), K)
        await_inputs()
    else:
        tl.store(slot_to_row_ptr + slot, tl.where(used, slot, -1), first == 0)
    if used:
        lane, row = tl.arange(0, HALVES * BLOCK_N), slot + tl.arange(0, 16)
        column = first + lane % BLOCK_N
        row_ptrs = expert_ptr + (column + lane // BLOCK_N * N).to(tl.int64) * weight[2]
        live = (column < N) | (N % BLOCK_N == 0)
        total = matrix_products(x_ptr + row * x_stride, row == slot, row_ptrs, live, K, BLOCK_K)
        finish_tile(total, bias, out, expert, row, slot + 1, first, N, GATING)
