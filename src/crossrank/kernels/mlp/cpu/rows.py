"""The steps that work on one row at a time."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, row_at, share
from crossrank.kernels.gating import FUNCTIONS, GATES
from crossrank.kernels.mlp.cpu import lanes
from crossrank.numerics.pointers import int32s, load, store
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_SILU, _GELU, _GELU_TANH, _RELU = map(FUNCTIONS.index, ("silu", "gelu", "gelu_tanh", "relu"))
_HALVES, _INTERLEAVED = map(GATES.index, ("halves", "interleaved"))
_TANH_SCALE, _DENSITY = math.sqrt(8 / math.pi), 1 / math.sqrt(2 * math.pi)


class _Form(NamedTuple):
    function: int
    gate: int
    alpha: float
    before: float  # the gate's limits
    after: float
    limit: float
    up_offset: float


def activate(
    x: Tensor, grad: Tensor | None, function: str, gate: str, alpha: float, limit: float, clamp_after: bool,
    up_offset: float, out: Tensor,
) -> None:  # fmt: skip
    before, after = (math.inf, limit) if clamp_after else (limit, math.inf)
    form = _Form(FUNCTIONS.index(function), GATES.index(gate), alpha, before, after, limit, up_offset)
    shape = (out if grad is None else grad).shape
    threads.run(_activate, threads.num_parts(4 * x.numel()), Rows.of(x), Rows.of(grad), Rows.of(out), form, *shape)


@jit(forceinline=True)
def _value_and_slope(g: Any, function: int, alpha: float) -> tuple[Any, Any]:
    if function == _SILU:
        s = simd.sigmoid(g * alpha)
        return g * s, s + g * s * (1.0 - s) * alpha
    if function == _GELU_TANH:
        s = simd.sigmoid(g * (g * g * 0.044715 + 1.0) * _TANH_SCALE)
        return g * s, s + g * s * (1.0 - s) * (g * g * (3 * 0.044715) + 1.0) * _TANH_SCALE
    if function == _GELU:
        value = simd.gelu(g)
        return value, simd.where(g * g < 1e-30, 0.5, value / g) + g * simd.exp(g * g * -0.5) * _DENSITY
    positive = simd.maximum(g, 0.0)
    if function == _RELU:
        return positive, simd.where(0.0 < g, 1.0, 0.0)
    return positive * positive, positive * 2.0


@jit
def _activate(
    part: int, num_parts: int, xs: Rows, grads: Rows, outs: Rows, form: _Form, num_rows: int, width: int
) -> None:
    function, gate, alpha, before, after, limit, up_offset = form
    for row in range(*share(num_rows, part, num_parts)):
        x, grad, out = row_at(xs, 0, row), row_at(grads, 0, row), row_at(outs, 0, row)
        for i in range(0, width, LANES):
            if gate == _INTERLEAVED:
                low, high = load(x, 2 * i, 2 * width), load(x, 2 * i + LANES, 2 * width)
                g, u = lanes.evens(low, high), lanes.odds(low, high)
            else:
                g, u = load(x, i, width), load(x + width, i, width) if gate == _HALVES else simd.splat(0.0)
            raw, slope = _value_and_slope(simd.where(before < g, before, g), function, alpha)
            value, factor = simd.where(after < raw, after, raw), simd.splat(1.0)
            if gate == _HALVES or gate == _INTERLEAVED:
                factor = simd.maximum(simd.where(limit < u, limit, u), -limit) + up_offset
            if not grads.tagged:
                store(out, i, width, value * factor)
                continue
            incoming = load(grad, i, width)
            g_grad = simd.where(before < g, 0.0, simd.where(after < raw, 0.0, incoming * factor * slope))
            u_grad = simd.where(limit < u, 0.0, simd.where(u < -limit, 0.0, incoming * value))
            if gate == _INTERLEAVED:
                store(out, 2 * i, 2 * width, lanes.zip_low(g_grad, u_grad))
                store(out, 2 * i + LANES, 2 * width, lanes.zip_high(g_grad, u_grad))
            else:
                store(out, i, width, g_grad)
                if gate == _HALVES:
                    store(out + width, i, width, u_grad)


def combine_gradients(
    grad: Tensor, rows: Tensor, slot_to_row: Tensor, weights: Tensor, rows_grad: Tensor, weights_grad: Tensor
) -> None:
    threads.run(
        _combine_gradients, threads.num_parts(rows.numel()), *map(Rows.of, (grad, rows, weights, rows_grad)),
        Rows.of(weights_grad), tape.address(slot_to_row), slot_to_row.stride(0), *weights.shape, *rows.shape,
    )  # fmt: skip


@jit
def _combine_gradients(
    part: int, num_parts: int, grads: Rows, rows: Rows, weights: Rows, rows_grad: Rows, weights_grad: Rows,
    slots_ptr: int, slots_stride: int, num_tokens: int, top_k: int, num_rows: int, width: int,
) -> None:  # fmt: skip
    for token in range(*share(num_tokens, part, num_parts)):
        grad = row_at(grads, 0, token)
        for choice in range(top_k):
            index, total = int32s(slots_ptr)[token * slots_stride + choice], simd.splat(0.0)
            if 0 <= index < num_rows:
                row, out = row_at(rows, 0, index), row_at(rows_grad, 0, index)
                weight = row_at(weights, 0, token)[choice]
                for i in range(0, width, LANES):
                    incoming = load(grad, i, width)
                    total = simd.fma(incoming, load(row, i, width), total)
                    store(out, i, width, incoming * weight)
            row_at(weights_grad, 0, token)[choice] = simd.total(total)
