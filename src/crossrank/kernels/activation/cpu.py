"""Activation and multiply on the CPU."""

from torch import Tensor

from crossrank.kernels.cpu.rows import share
from crossrank.numerics.pointers import floats, load, store, tagged
from crossrank.toolchain.cpu import simd, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_SILU, _GELU, _GELU_TANH = range(3)
_ACTIVATIONS = {"silu": _SILU, "gelu": _GELU, "gelu_tanh": _GELU_TANH}


def act_and_mul(x: Tensor, activation: str, out: Tensor) -> None:
    tensors = tagged(x), x.stride(0), tagged(out), out.stride(0)
    threads.run(_act_and_mul, threads.num_parts(x.numel()), *tensors, *out.shape, _ACTIVATIONS[activation])


@jit
def _act_and_mul(
    part: int, num_parts: int, x_ptr: int, x_stride: int, out_ptr: int, out_stride: int,
    num_tokens: int, width: int, activation: int,
) -> None:  # fmt: skip
    for token in range(*share(num_tokens, part, num_parts)):
        x, out = floats(x_ptr) + token * x_stride, floats(out_ptr) + token * out_stride
        for i in range(0, width, LANES):
            gate = load(x, i, width)
            if activation == _SILU:
                gate = simd.silu(gate)
            elif activation == _GELU:
                gate = simd.gelu(gate)
            else:
                gate = simd.gelu_tanh(gate)
            store(out, i, width, gate * load(x + width, i, width))
