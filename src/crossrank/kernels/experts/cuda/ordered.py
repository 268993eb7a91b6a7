"""A few tokens' experts in two launches, with the bits of the grouped products and their sum. Nothing is sorted.

Neighbouring programs take the same rows for different slots, so an expert that two tokens chose leaves memory once.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import add_bias, await_inputs, early_start, launch_options
from crossrank.kernels.cuda.schedule import finish_tile, layout_of, row_ptrs
from crossrank.kernels.dense.cuda import matrix_products, tiles
from crossrank.kernels.weight.cuda.vectors import load_expert
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

MOST_SLOTS = 16  # of a token, which share a tile


def ordered_experts(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], out: Tensor,
) -> None:  # fmt: skip
    (num_tokens, top_k), (num_experts, hidden, width) = ids.shape, w2.shape
    inner, slots = x.new_empty(ids.numel(), width), next_power_of_2(top_k)
    sizes = {"E": num_experts, "H": hidden, "WIDTH": width, "TOP_K": top_k}
    up, down = tiles.for_slots(x.itemsize)
    _gate_and_up[(len(inner) * cdiv(width, up.n // 2),)](
        x, x.stride(0), layout_of(w13), Strided.of(b13), ids, ids.stride(0), layout_of(inner), first_expert, len(inner),
        **sizes, GATING=tuple(gating), BLOCK_N=up.n // 2, BLOCK_K=up.k,
        num_warps=up.num_warps, num_stages=up.num_stages, **launch_options(x),
    )  # fmt: skip
    _down_and_sum[(num_tokens * cdiv(hidden, down.n // slots),)](
        inner, layout_of(w2), Strided.of(b2), ids, ids.stride(0), weights, weights.stride(0), out, out.stride(0),
        first_expert, num_tokens, **sizes, SLOTS=slots, BLOCK_N=down.n // slots, BLOCK_K=down.k,
        num_warps=down.num_warps, num_stages=down.num_stages, enable_fp_fusion=False, **early_start(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_expert", "num_slots"])
def _gate_and_up(
    x_ptr, x_stride, w13, bias, ids_ptr, ids_stride, inner, first_expert, num_slots,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, GATING: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    slot, first = tl.program_id(0) % num_slots, tl.program_id(0) // num_slots * BLOCK_N
    token = (slot // TOP_K).to(tl.int64)
    # The next kernel reads ids and weights before its own wait, so it may start only once they are known to be there.
    await_inputs(HOLD_NEXT=True)
    expert, used = load_expert(ids_ptr + token * ids_stride + slot % TOP_K, first_expert, E)
    if used:
        lane, row = tl.arange(0, 2 * BLOCK_N), slot + tl.arange(0, 16)
        column = first + lane % BLOCK_N
        weight_ptrs = row_ptrs(w13, expert, column + lane // BLOCK_N * WIDTH)
        live = (column < WIDTH) | (WIDTH % BLOCK_N == 0)
        total = matrix_products(x_ptr + token * x_stride + 0 * row, row == slot, weight_ptrs, live, H, BLOCK_K)
        finish_tile(total, bias, inner, expert, row, slot + 1, first, WIDTH, GATING)


@triton.jit(do_not_specialize=["first_expert", "num_tokens"])
def _down_and_sum(
    inner_ptr, w2, bias, ids_ptr, ids_stride, weights_ptr, weights_stride, out_ptr, out_stride, first_expert,
    num_tokens, E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A tile has the same few rows of each slot's expert. Each meets every slot's input, and keeps its own result."""
    token, first = (tl.program_id(0) % num_tokens).to(tl.int64), tl.program_id(0) // num_tokens * BLOCK_N
    lane = tl.arange(0, BLOCK_N * SLOTS)
    slot, column, other = lane % SLOTS, first + lane // SLOTS, tl.arange(0, max(SLOTS, 8))
    expert, used = _load_experts(ids_ptr + token * ids_stride, slot, first_expert, E, TOP_K)
    _, has_input = _load_experts(ids_ptr + token * ids_stride, other, first_expert, E, TOP_K)
    weight = tl.load(weights_ptr + token * weights_stride + slot, slot < TOP_K, 0.0)
    used &= column < H
    await_inputs()
    inner_ptrs = inner_ptr + (token * TOP_K + other) * WIDTH
    products = matrix_products(row_ptrs(w2, expert, column), used, inner_ptrs, has_input, WIDTH, BLOCK_K)
    own = tl.sum(tl.where(slot[:, None] == other[None, :], products, 0.0), 1)
    if bias.ptr is not None:
        own = add_bias(own, tl.load(bias.ptr + expert * bias.strides[0] + column, used, 0.0))
    terms = tl.where(used, weight * widen(narrow(own, inner_ptr.dtype.element_ty)), 0.0)
    terms, total = tl.reshape(terms, (BLOCK_N, SLOTS)), tl.full((BLOCK_N,), 0.0, tl.float32)
    for each in tl.static_range(TOP_K):
        total += tl.sum(tl.where(tl.arange(0, SLOTS)[None, :] == each, terms, 0.0), 1)
    n = first + tl.arange(0, BLOCK_N)
    tl.store(out_ptr + token * out_stride + n, narrow(total, out_ptr.dtype.element_ty), n < H)


@device_function
def _load_experts(ids_ptr, slot, first_expert, E: tl.constexpr, TOP_K: tl.constexpr):
    expert = tl.load(ids_ptr + slot, slot < TOP_K, 0).to(tl.int64) - first_expert
    return expert, (expert >= 0) & (expert < E) & (slot < TOP_K)
