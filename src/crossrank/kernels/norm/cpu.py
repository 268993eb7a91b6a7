"""The norms on the CPU: one kernel, in which the residual and the gate are optional."""

import math
from typing import Any

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, share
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
    tensors = *Rows.of(x), *Rows.of(residual), *Rows.of(gate), *Rows.of(out), tagged(weight)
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
    part: int, num_parts: int,
    x_ptr: int, x_stride: int, x_group: int,
    residual_ptr: int, residual_stride: int, residual_group: int,
    gate_ptr: int, gate_stride: int, gate_group: int,
    out_ptr: int, out_stride: int, out_group: int,
    weight_ptr: int, num_rows: int, group_size: int, width: int, eps: float, offset: float,
) -> None:  # fmt: skip
    for index in range(*share(num_rows, part, num_parts)):
        group, row = index // group_size, index % group_size
        x = floats(x_ptr) + (group * x_group + row * x_stride)
        if residual_ptr:
            residual = floats(residual_ptr) + (group * residual_group + row * residual_stride)
            for i in range(0, width, LANES):
                store(residual, i, width, load(x, i, width) + load(residual, i, width))
            x = residual
        scale = inverse_rms(x, width, eps)
        gate = floats(gate_ptr) + (group * gate_group + row * gate_stride)
        out = floats(out_ptr) + (group * out_group + row * out_stride)
        for i in range(0, width, LANES):
            normed = load(x, i, width) * scale * (load(floats(weight_ptr), i, width) + offset)
            store(out, i, width, normed * simd.silu(load(gate, i, width)) if gate_ptr else normed)
