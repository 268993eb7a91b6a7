"""The norms on the CPU: one kernel, in which the residual and the gate are optional."""

import math
from typing import Any

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, row_at, share
from crossrank.numerics.pointers import floats, load, store, tagged
from crossrank.toolchain.cpu import simd, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch(x, None, None, weight, eps, offset, out)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, out: Tensor) -> None:
    _launch(x, residual, None, weight, eps, offset, out)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
    _launch(x, None, gate, weight, eps, 0.0, out)


def _launch(
    x: Tensor, residual: Tensor | None, gate: Tensor | None, weight: Tensor, eps: float, offset: float, out: Tensor
) -> None:
    *_, group_size, width = x.shape
    tensors = Rows.of(x), Rows.of(residual), Rows.of(gate), Rows.of(out), tagged(weight)
    threads.run(_norm, threads.num_parts(x.numel()), *tensors, x.numel() // width, group_size, width, eps, offset)


@jit
def inverse_rms(x: Any, width: int, eps: float) -> float:
    even = odd = simd.splat(0.0)
    for i in range(0, width, 2 * LANES):
        first, second = load(x, i, width), load(x, i + LANES, width)
        even, odd = simd.fma(first, first, even), simd.fma(second, second, odd)
    return 1.0 / math.sqrt(simd.total(even + odd) / width + eps)


@jit
def _norm(
    part: int, num_parts: int, xs: Rows, residuals: Rows, gates: Rows, outs: Rows,
    weight_ptr: int, num_rows: int, group_size: int, width: int, eps: float, offset: float,
) -> None:  # fmt: skip
    for index in range(*share(num_rows, part, num_parts)):
        group, row = index // group_size, index % group_size
        x = row_at(xs, group, row)
        if residuals.tagged:
            residual = row_at(residuals, group, row)
            for i in range(0, width, LANES):
                store(residual, i, width, load(x, i, width) + load(residual, i, width))
            x = residual
        scale = inverse_rms(x, width, eps)
        gate = row_at(gates, group, row)
        out = row_at(outs, group, row)
        for i in range(0, width, LANES):
            normed = load(x, i, width) * scale * (load(floats(weight_ptr), i, width) + offset)
            store(out, i, width, normed * simd.silu(load(gate, i, width)) if gates.tagged else normed)
