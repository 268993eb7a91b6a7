"""Moving rows into expert order, and summing them back."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, early_start, launch_options, tile_place, tiling
from crossrank.numerics.cuda import narrow, widen


def expand_rows(x: Tensor, row_to_slot: Tensor, top_k: int, out: Tensor) -> None:
    grid, tile = tiling(out, 2048)
    _expand[grid](x, row_to_slot, out, x.stride(0), out.stride(0), len(x), len(out), top_k, **tile, **launch_options(x))


def combine_rows(rows: Tensor, slot_to_row: Tensor | None, weights: Tensor, out: Tensor) -> None:
    grid, tile = tiling(out, 1024)
    index_stride = 0 if slot_to_row is None else slot_to_row.stride(0)
    _combine[grid](
        rows, slot_to_row, weights, out, rows.stride(0), index_stride, weights.stride(0), out.stride(0),
        len(rows), len(out), weights.shape[1], **tile, enable_fp_fusion=False, **early_start(rows),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens", "num_rows"])
def _expand(
    x_ptr, row_to_slot_ptr, out_ptr, x_stride, out_stride, num_tokens, num_rows,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_place(num_rows, WIDTH, ROWS, BLOCK)
    await_inputs()
    slot = tl.load(row_to_slot_ptr + row, row < num_rows, -1)[:, None]
    token = (slot // TOP_K).to(tl.int64)
    values = tl.load(x_ptr + token * x_stride + column, mask & (slot >= 0) & (token < num_tokens), 0.0)
    tl.store(out_ptr + row[:, None] * out_stride + column, values, mask)


@triton.jit(do_not_specialize=["num_rows", "num_tokens"])
def _combine(
    rows_ptr, slot_to_row_ptr, weights_ptr, out_ptr, rows_stride, index_stride, weights_stride, out_stride,
    num_rows, num_tokens, TOP_K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, column, mask = tile_place(num_tokens, WIDTH, ROWS, BLOCK)
    await_inputs()
    # Indices first, then rows, then the sum, so that the loads of each kind are in flight together.
    slots = ()  # type: tuple
    for slot in tl.static_range(TOP_K):
        if slot_to_row_ptr is None:
            row = token * TOP_K + slot
        else:
            row = tl.load(slot_to_row_ptr + token * index_stride + slot, token < num_tokens, -1).to(tl.int64)
        slots += ((row, tl.load(weights_ptr + token * weights_stride + slot, token < num_tokens)),)
    terms = ()  # type: tuple
    for slot in tl.static_range(TOP_K):
        row, weight = slots[slot]
        used = (row >= 0) & (row < num_rows)
        values = tl.load(rows_ptr + row[:, None] * rows_stride + column, mask & used[:, None], 0.0)
        terms += ((tl.where(used, weight, 0.0)[:, None], values),)
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for slot in tl.static_range(TOP_K):
        total += terms[slot][0] * widen(terms[slot][1])
    tl.store(out_ptr + token[:, None] * out_stride + column, narrow(total, out_ptr.dtype.element_ty), mask)
