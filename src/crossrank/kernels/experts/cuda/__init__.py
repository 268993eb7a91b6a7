"""Triton expert layers: straight from the chosen weights while slots rarely share an expert, else grouped by expert."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options, tile_place, tiling
from crossrank.kernels.cuda.schedule import plan
from crossrank.kernels.experts.cuda.direct import direct_experts
from crossrank.kernels.experts.cuda.ordered import MOST_SLOTS, ordered_experts
from crossrank.kernels.grouped.cuda import multiply, tile_rows
from crossrank.kernels.permute.cuda import combine_rows, expert_index
from crossrank.kernels.weight.cuda.matrices import decoded
from crossrank.kernels.weight.storage import Storage


def routed_experts(
    x: Tensor, w13: Tensor | Storage, w2: Tensor | Storage, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    (num_tokens, top_k), (num_experts, _, width) = ids.shape, w2.shape
    # Without a sort, the weights of about slots² / 2E experts are read again; sorting costs as much as 8 of them.
    is_few = (num_tokens == 1 or ids.numel() ** 2 <= 16 * num_experts) and width > 0
    # Multiply-adds are quicker for one token, and where its slots would leave gaps in a matrix tile.
    suits_matrices = invariant or (num_tokens > 1 and top_k.bit_count() == 1)
    if is_few and suits_matrices and 0 < top_k <= MOST_SLOTS and isinstance(w13, Tensor) and isinstance(w2, Tensor):
        return ordered_experts(x, w13, w2, ids, weights, first_expert, b13, b2, gating, out)
    if invariant:
        return grouped_experts(x, decoded(w13), decoded(w2), ids, weights, first_expert, b13, b2, gating, out)
    (direct_experts if is_few else grouped_experts)(x, w13, w2, ids, weights, first_expert, b13, b2, gating, out)


def grouped_experts(
    x: Tensor, w13: Tensor | Storage, w2: Tensor | Storage, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], out: Tensor,
) -> None:  # fmt: skip
    """The first product gathers its rows from x and applies the activation, so nothing is expanded."""
    num_slots, (num_experts, hidden, width) = ids.numel(), w2.shape
    slot_to_row, row_to_slot, sizes = (ids.new_empty(size) for size in (num_slots, num_slots, num_experts))
    expert_index((ids - first_expert if first_expert else ids).contiguous().view(-1), slot_to_row, row_to_slot, sizes)
    inner, rows = x.new_empty(num_slots, width), x.new_empty(num_slots, hidden)
    schedule = plan(inner, sizes, None, tile_rows(num_slots / num_experts, x.dtype, w13, w2))
    if width:
        multiply(x, w13, schedule, inner, bias=b13, gating=gating, row_to_slot=row_to_slot, top_k=ids.shape[1])
    multiply(inner, w2, schedule, rows, bias=b2)
    combine_rows(rows, slot_to_row.view(ids.shape), weights, out)


def gather_weights(weight: Tensor, ids: Tensor, out: Tensor) -> None:
    num_rows = out.shape[0] * out.shape[1]
    grid, tile = tiling(out, 4096)
    _gather[grid](
        weight, ids, out, *weight.stride()[:2], *out.stride()[:2], num_rows, *weight.shape[:2],
        **tile, **launch_options(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _gather(
    weight_ptr, ids_ptr, out_ptr, expert_stride, row_stride, out_expert_stride, out_row_stride, num_rows,
    E: tl.constexpr, N: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_place(num_rows, WIDTH, ROWS, BLOCK)
    await_inputs()
    expert = tl.load(ids_ptr + row // N, row < num_rows, -1).to(tl.int64)[:, None]
    row = row[:, None]
    src_ptrs = weight_ptr + expert * expert_stride + row % N * row_stride + column
    values = tl.load(src_ptrs, mask & (expert >= 0) & (expert < E), 0.0)
    tl.store(out_ptr + row // N * out_expert_stride + row % N * out_row_stride + column, values, mask)
