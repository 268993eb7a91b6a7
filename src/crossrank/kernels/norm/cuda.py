"""Triton RMS norms. A program holds whole rows in registers, and reads a row twice only if it is too long for that."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options, prefetch_rows, silu
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import device_function

_LEAST_TILE = 2048
_LONGEST_ROW = 16384


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch(x, None, None, weight, eps, offset, out)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch(x, residual, None, weight, eps, offset, out)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    _launch(x, None, gate, weight, eps, 0.0, out)


def _launch(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor, eps: float, offset: float, out: Tensor
) -> None:
    width = x.shape[-1]
    num_rows = x.numel() // width
    block = min(triton.next_power_of_2(width), _LONGEST_ROW)
    rows = max(_LEAST_TILE // block, 1)
    strides = [0 if t is None else t.stride(dim) for t in (x, residual, gate, out) for dim in (0, -2)]
    _norm[(triton.cdiv(num_rows, rows),)](
        x, residual, gate, weight, out, *strides, num_rows, eps, offset,
        HEADS=x.shape[1] if x.ndim == 3 else 1, WIDTH=width, ROWS=rows, BLOCK=block,
        num_warps=min(rows * block // 256, 16), **launch_options(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _norm(
    x_ptr, residual_ptr, gate_ptr, weight_ptr, out_ptr,
    x_stride, x_head_stride, residual_stride, residual_head_stride,
    gate_stride, gate_head_stride, out_stride, out_head_stride,
    num_rows, eps, offset,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    prefetch_rows(weight_ptr, 0, tl.program_id(0) == 0, WIDTH)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    token, head, live = row // HEADS, row % HEADS, row < num_rows
    x_ptr += token * x_stride + head * x_head_stride
    out_ptr += token * out_stride + head * out_head_stride
    if residual_ptr is not None:
        residual_ptr += token * residual_stride + head * residual_head_stride
    if gate_ptr is not None:
        gate_ptr += token * gate_stride + head * gate_head_stride
    column = tl.arange(0, BLOCK)[None, :]
    await_inputs()

    if WIDTH <= BLOCK:
        factor = _factor(weight_ptr, gate_ptr, offset, column, live, WIDTH)
        x = _input(x_ptr, residual_ptr, column, live & (column < WIDTH))
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) * (1.0 / WIDTH) + eps)
        tl.store(out_ptr + column, narrow(x * scale * factor, out_ptr.dtype.element_ty), live & (column < WIDTH))
    else:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            x = _input(x_ptr, residual_ptr, start + column, live & (start + column < WIDTH))
            squares += x * x
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) * (1.0 / WIDTH) + eps)
        if residual_ptr is not None:
            x_ptr = residual_ptr
            tl.debug_barrier()
        for start in range(0, WIDTH, BLOCK):
            mask = live & (start + column < WIDTH)
            x = widen(tl.load(x_ptr + start + column, mask))
            normed = x * scale * _factor(weight_ptr, gate_ptr, offset, start + column, live, WIDTH)
            tl.store(out_ptr + start + column, narrow(normed, out_ptr.dtype.element_ty), mask)


@device_function
def _input(x_ptr, residual_ptr, column, mask):
    """x, or its rounded sum with the residual, which that sum replaces."""
    x = widen(tl.load(x_ptr + column, mask, 0.0))
    if residual_ptr is not None:
        total = narrow(x + widen(tl.load(residual_ptr + column, mask, 0.0)), x_ptr.dtype.element_ty)
        tl.store(residual_ptr + column, total, mask)
        x = widen(total)
    return x


@device_function
def _factor(weight_ptr, gate_ptr, offset, column, live, WIDTH: tl.constexpr):
    factor = widen(tl.load(weight_ptr + column, column < WIDTH, 0.0)) + offset
    if gate_ptr is not None:
        factor = factor * silu(widen(tl.load(gate_ptr + column, live & (column < WIDTH), 0.0)))
    return factor
