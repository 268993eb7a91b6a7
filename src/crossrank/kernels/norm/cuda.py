"""Triton RMS norms. A program holds whole rows in registers, and reads a row twice only if it is too long for that."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, early_start, prefetch_rows, silu
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Constants, Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_LEAST_TILE = 2048
_LONGEST_ROW = 16384


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    heads: int  # rows of one token
    width: int
    rows: int  # in a tile
    block: int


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
    block = min(next_power_of_2(width), _LONGEST_ROW)
    rows = max(_LEAST_TILE // block, 1)
    xs, residuals, gates, outs = (
        Strided(t, None if t is None else (t.stride(0), t.stride(-2))) for t in (x, residual, gate, out)
    )
    _norm[(cdiv(num_rows, rows),)](
        xs, residuals, gates, weight, outs, num_rows, eps, offset,
        _Form(x.shape[1] if x.ndim == 3 else 1, width, rows, block),
        num_warps=min(rows * block // 256, 16), enable_fp_fusion=False, **early_start(x),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_rows"])
def _norm(xs, residuals, gates, weight_ptr, outs, num_rows, eps, offset, F: tl.constexpr):
    prefetch_rows(weight_ptr, 0, tl.program_id(0) == 0, F.width)
    row = tl.program_id(0).to(tl.int64) * F.rows + tl.arange(0, F.rows)[:, None]
    token, head, live = row // F.heads, row % F.heads, row < num_rows
    x_ptr, out_ptr = _rows(xs, token, head), _rows(outs, token, head)
    residual_ptr = None if residuals.ptr is None else _rows(residuals, token, head)
    gate_ptr = None if gates.ptr is None else _rows(gates, token, head)
    column = tl.arange(0, F.block)[None, :]
    await_inputs()

    if F.width <= F.block:
        factor = _factor(weight_ptr, gate_ptr, offset, column, live, F.width)
        x = _input(x_ptr, residual_ptr, column, live & (column < F.width))
        scale = tl.rsqrt(pairwise_sum(x * x) * (1.0 / F.width) + eps)
        tl.store(out_ptr + column, narrow(x * scale * factor, out_ptr.dtype.element_ty), live & (column < F.width))
    else:
        squares = tl.full((F.rows, F.block), 0, tl.float32)
        for start in range(0, F.width, F.block):
            x = _input(x_ptr, residual_ptr, start + column, live & (start + column < F.width))
            squares = tl.fma(x, x, squares)
        scale = tl.rsqrt(pairwise_sum(squares) * (1.0 / F.width) + eps)
        if residual_ptr is not None:
            x_ptr = residual_ptr
            tl.debug_barrier()
        for start in range(0, F.width, F.block):
            mask = live & (start + column < F.width)
            x = widen(tl.load(x_ptr + start + column, mask))
            normed = x * scale * _factor(weight_ptr, gate_ptr, offset, start + column, live, F.width)
            tl.store(out_ptr + start + column, narrow(normed, out_ptr.dtype.element_ty), mask)


@device_function
def _rows(x, token, head):
    return x.ptr + (token * x.strides[0] + head * x.strides[1])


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
