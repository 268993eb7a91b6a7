"""Triton gated activations."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, early_start, sigmoid, silu, tile_place, tiling
from crossrank.numerics.cuda import narrow, widen


def act_and_mul(x: Tensor, activation: str, out: Tensor) -> None:
    grid, tile = tiling(out, 1024)
    _act_and_mul[grid](
        x, out, x.stride(0), out.stride(0), len(out), activation, **tile, enable_fp_fusion=False, **early_start(x)
    )


@triton.jit(do_not_specialize=["num_rows"])
def _act_and_mul(
    x_ptr, out_ptr, x_stride, out_stride, num_rows,
    ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, column, mask = tile_place(num_rows, WIDTH, ROWS, BLOCK)
    x_ptr += row[:, None] * x_stride + column
    await_inputs()
    gate, up = widen(tl.load(x_ptr, mask)), widen(tl.load(x_ptr + WIDTH, mask))
    if ACTIVATION == "silu":
        gate = silu(gate)
    elif ACTIVATION == "gelu":
        gate *= 0.5 + 0.5 * tl.erf(gate * 0.7071067811865476)
    else:
        # (1 + tanh z) / 2 is sigmoid 2z.
        gate *= sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    tl.store(out_ptr + row[:, None] * out_stride + column, narrow(gate * up, out_ptr.dtype.element_ty), mask)
