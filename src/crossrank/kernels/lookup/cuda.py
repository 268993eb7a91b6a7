"""The lookup in Triton."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.kernels.weight.cuda.decoders import code_ptrs, columns_of, load_scales, numbers, scale_of, unpack
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import narrow
from crossrank.toolchain.cuda.sizes import cdiv

_BYTES = 512


def look_up(ids: Tensor, table: Storage, scale: float, out: Tensor) -> None:
    pointers, form = unpack(table)
    grid = len(ids), cdiv(form.row_bytes, _BYTES)
    _look_up[grid](ids, pointers, out, out.stride(0), scale, form, _BYTES, **launch_options(out))


@triton.jit
def _look_up(ids_ptr, weight, out_ptr, out_stride, factor, F: tl.constexpr, BYTES: tl.constexpr):
    token, byte = tl.program_id(0).to(tl.int64), tl.program_id(1) * BYTES + tl.arange(0, BYTES)
    await_inputs()
    row, expert = tl.load(ids_ptr + token), tl.full((), 0, tl.int32)
    live = (row >= 0) & (row < F.height) & (byte < F.row_bytes)
    codes = tl.load(code_ptrs(weight, expert, row, F) + byte, live, 0.0)
    scales, zeros = load_scales(weight, expert, row, byte, live, F)
    for plane in tl.static_range(F.planes + tl.constexpr(0)):
        k, values = columns_of(byte, plane, F), numbers(codes, zeros, plane, F) * scale_of(scales) * factor
        tl.store(out_ptr + token * out_stride + k, narrow(values, out_ptr.dtype.element_ty), k < F.depth)
