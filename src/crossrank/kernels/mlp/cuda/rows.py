"""The steps that work on one row at a time."""

import math

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options, sigmoid, tile_place, tiling
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def activate(
    x: Tensor, grad: Tensor | None, function: str, gate: str, alpha: float, limit: float, clamp_after: bool,
    up_offset: float, out: Tensor,
) -> None:  # fmt: skip
    grid, tile = tiling(out if grad is None else grad, 1024)
    clamp = "never" if limit == math.inf else "after" if clamp_after else "before"
    _activate[grid](
        x, grad, out, x.stride(0), 0 if grad is None else grad.stride(0), out.stride(0), len(x),
        alpha, 0.0 if clamp == "never" else limit, up_offset, function, gate, clamp, **tile, **launch_options(x),
    )  # fmt: skip


def combine_gradients(
    grad: Tensor, rows: Tensor, slot_to_row: Tensor, weights: Tensor, rows_grad: Tensor, weights_grad: Tensor
) -> None:
    tensors, width = (grad, rows, slot_to_row, weights, rows_grad, weights_grad), rows.shape[1]
    block = min(next_power_of_2(width), 2048)
    _combine_gradients[(cdiv(weights.numel(), 2048 // block),)](
        *tensors, *(tensor.stride(0) for tensor in tensors), weights.numel(), len(rows),
        TOP_K=weights.shape[1], WIDTH=width, SLOTS=2048 // block, BLOCK=block, **launch_options(rows),
    )  # fmt: skip


@device_function
def _value_and_slope(g, alpha, FUNCTION: tl.constexpr):
    if FUNCTION == "silu":
        s = sigmoid(g * alpha)
        value, slope = g * s, s + g * s * (1.0 - s) * alpha
    elif FUNCTION == "gelu_tanh":
        s = sigmoid(1.5957691216057308 * g * (1.0 + 0.044715 * g * g))
        value, slope = g * s, s + g * s * (1.0 - s) * 1.5957691216057308 * (1.0 + 0.134145 * g * g)
    elif FUNCTION == "gelu":
        s = 0.5 + 0.5 * tl.erf(g * 0.7071067811865476)
        value, slope = g * s, s + g * tl.exp(-0.5 * g * g) * 0.3989422804014327
    elif FUNCTION == "relu":
        value, slope = tl.where(g < 0.0, 0.0, g), tl.where(g > 0.0, 1.0, 0.0)
    else:
        positive = tl.where(g < 0.0, 0.0, g)
        value, slope = positive * positive, 2.0 * positive
    return value, slope


@triton.jit(do_not_specialize=["num_rows"])
def _activate(
    x_ptr, grad_ptr, out_ptr, x_stride, grad_stride, out_stride, num_rows, alpha, limit, up_offset,
    FUNCTION: tl.constexpr, GATE: tl.constexpr, CLAMP: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    row, column, mask = tile_place(num_rows, WIDTH, ROWS, BLOCK)
    x_ptr += row[:, None] * x_stride
    out_ptr += row[:, None] * out_stride
    pair = tl.program_id(0) % ((WIDTH + BLOCK - 1) // BLOCK) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)[None, :]
    pair_mask = (row[:, None] < num_rows) & (pair < 2 * WIDTH)
    await_inputs()
    if GATE == "interleaved":
        g, u = tl.split(tl.reshape(widen(tl.load(x_ptr + pair, pair_mask, 0.0)), (ROWS, BLOCK, 2)))
    else:
        g = widen(tl.load(x_ptr + column, mask, 0.0))
        u = widen(tl.load(x_ptr + WIDTH + column, mask, 0.0)) if GATE == "halves" else g

    value, slope = _value_and_slope(tl.where(g > limit, limit, g) if CLAMP == "before" else g, alpha, FUNCTION)
    if CLAMP == "before":
        slope = tl.where(g > limit, 0.0, slope)
    elif CLAMP == "after":
        value, slope = tl.where(value > limit, limit, value), tl.where(value > limit, 0.0, slope)
    if GATE == "none":
        factor = 1.0
    elif CLAMP == "never":
        factor = u + up_offset
    else:
        factor = tl.where(u > limit, limit, tl.where(u < -limit, -limit, u)) + up_offset

    if grad_ptr is None:
        tl.store(out_ptr + column, narrow(value * factor, DTYPE), mask)
    else:
        incoming = widen(tl.load(grad_ptr + row[:, None] * grad_stride + column, mask, 0.0))
        g_grad, u_grad = incoming * factor * slope, incoming * value
        if CLAMP != "never":
            u_grad = tl.where(tl.abs(u) > limit, 0.0, u_grad)
        if GATE == "interleaved":
            tl.store(out_ptr + pair, narrow(tl.reshape(tl.join(g_grad, u_grad), (ROWS, 2 * BLOCK)), DTYPE), pair_mask)
        else:
            tl.store(out_ptr + column, narrow(g_grad, DTYPE), mask)
            if GATE == "halves":
                tl.store(out_ptr + WIDTH + column, narrow(u_grad, DTYPE), mask)


@triton.jit(do_not_specialize=["num_slots", "num_rows"])
def _combine_gradients(
    grad_ptr, rows_ptr, slot_to_row_ptr, weights_ptr, rows_grad_ptr, weights_grad_ptr,
    grad_stride, rows_stride, index_stride, weights_stride, rows_grad_stride, weights_grad_stride, num_slots, num_rows,
    TOP_K: tl.constexpr, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    slot = tl.program_id(0).to(tl.int64) * SLOTS + tl.arange(0, SLOTS)
    token, choice, exists = slot // TOP_K, slot % TOP_K, slot < num_slots
    await_inputs()
    row = tl.load(slot_to_row_ptr + token * index_stride + choice, exists, -1).to(tl.int64)[:, None]
    weight = tl.load(weights_ptr + token * weights_stride + choice, exists, 0.0)[:, None]
    total = tl.full((SLOTS, BLOCK), 0.0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        mask = (row >= 0) & (row < num_rows) & (column < WIDTH)
        incoming = widen(tl.load(grad_ptr + token[:, None] * grad_stride + column, mask, 0.0))
        total += incoming * widen(tl.load(rows_ptr + row * rows_stride + column, mask, 0.0))
        result = narrow(incoming * weight, rows_grad_ptr.dtype.element_ty)
        tl.store(rows_grad_ptr + row * rows_grad_stride + column, result, mask)
    tl.store(weights_grad_ptr + token * weights_grad_stride + choice, tl.sum(total, 1), exists)
