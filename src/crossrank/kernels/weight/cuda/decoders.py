"""Loads and decodes a tile of a quantised weight. A *unit* is 16 bytes of a row, which never span two scales.

A weight reaches a kernel as the pointers (codes, scales, zero points), with its `Form`.
"""

from dataclasses import dataclass

import torch
import triton.language as tl
from torch import Tensor

from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import decode, narrow, widen
from crossrank.numerics.quantized import BITS
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import INTERPRETED, Constants, device_function

_ALL = 1 << 30
# As `numbers` does for MXFP4, for four bytes and their four bfloat16 scales.
_PAIRS = """{
    .reg .b32 n, a, b, t, big, none;
    mov.b32 big, 0x7E807E80; mov.b32 none, 0x80008000;
    shl.b32 n, $2, SHIFT; and.b32 n, n, 0xF0F0F0F0;
    prmt.b32 a, n, 0, 0x1404; shr.b32 t, a, 6; or.b32 a, a, t; and.b32 a, a, 0x81C081C0;
    prmt.b32 b, n, 0, 0x3424; shr.b32 t, b, 6; or.b32 b, b, t; and.b32 b, b, 0x81C081C0;
    fma.rn.bf16x2 a, a, big, none; fma.rn.bf16x2 b, b, big, none;
    fma.rn.bf16x2 $0, a, $3, none; fma.rn.bf16x2 $1, b, $4, none;
}"""
_LOW_PAIRS, _HIGH_PAIRS = (tl.constexpr(_PAIRS.replace("SHIFT", shift)) for shift in "40")


@dataclass(frozen=True, repr=False)
class Form(Constants):
    format: str
    planes: int  # codes in a byte
    height: int
    depth: int
    row_bytes: int
    block_rows: int
    block_bytes: int
    blocks_down: int
    blocks_across: int


def unpack(weight: Storage) -> tuple[tuple[Tensor, Tensor, Tensor | None], Form]:
    codes = weight.codes
    (format, (rows, columns), *_), data = codes.scheme, codes.data
    if format == "fp8" and limits_of(data.device).capability >= 89:  # before, Triton refuses even a pointer to FP8
        data = data.view(torch.float8_e4m3fn)
    planes, (_, down, across) = 8 // BITS[format], codes.scales.shape
    height, depth = weight.shape[-2:]
    form = Form(format, planes, height, depth, data.shape[2], rows or _ALL, columns // planes or _ALL, down, across)
    return (data, codes.scales, codes.zeros), form


@device_function
def code_ptrs(weight, expert, n, F: tl.constexpr):
    return weight[0] + (expert.to(tl.int64) * F.height + n) * F.row_bytes


@device_function
def load_scales(weight, expert, n, byte, live, F: tl.constexpr):
    """The scales and zero points of rows n at a byte of theirs, which may lie past the end, as they are stored."""
    across = tl.minimum(byte // F.block_bytes, F.blocks_across - 1)
    index = (expert.to(tl.int64) * F.blocks_down + n // F.block_rows) * F.blocks_across + across
    scales = tl.load(weight[1] + index, live, 0)
    if weight[2] is None:
        return scales, tl.full(scales.shape, 128 if F.planes == 1 else 8, tl.uint8)
    else:
        return scales, tl.load(weight[2] + index, live, 0)


@device_function
def scale_of(stored):
    if stored.dtype == tl.uint8:
        exponent = stored.to(tl.int32)
        return tl.where(exponent == 255, float("nan"), (exponent << 23).to(tl.float32, bitcast=True))
    else:
        return widen(stored)


@device_function
def numbers(codes, zeros, PLANE: tl.constexpr, F: tl.constexpr):
    """Unscaled float32 values of each byte, or of its low or high half."""
    if F.format == "fp8":
        return decode(codes, "e4m3fn") if codes.dtype == tl.uint8 else widen(codes)
    elif F.format == "mxfp4":
        # The sign, exponent and fraction bits go to their places, where they stand for a tiny multiple of the value.
        bits = codes.to(tl.int32) << 28 - 4 * PLANE >> 6 & -0x7E400000
        return bits.to(tl.float32, bitcast=True) * 8.507059173023462e37
    else:
        # In the fraction of 2²³ an integer is a float already, and conversions run at an eighth of the speed.
        bits = codes.to(tl.int32) if F.planes == 1 else codes.to(tl.int32) >> 4 * PLANE & 15
        origin = (zeros.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        return (bits | 0x4B000000).to(tl.float32, bitcast=True) - origin


@device_function
def values(codes, scales, zeros, PLANE: tl.constexpr, F: tl.constexpr, DTYPE: tl.constexpr):
    """`numbers` times their scales, rounded. Only MXFP4's scales come as bfloat16, and then it works on pairs."""
    if not INTERPRETED and scales.dtype == tl.bfloat16:
        PTX: tl.constexpr = _HIGH_PAIRS if PLANE else _LOW_PAIRS
        return tl.inline_asm_elementwise(PTX, "=r,=r,r,r,r", [codes, scales], tl.bfloat16, is_pure=True, pack=4)
    else:
        return narrow(numbers(codes, zeros, PLANE, F) * widen(scales), DTYPE)


@device_function
def columns_of(byte, PLANE: tl.constexpr, F: tl.constexpr):
    return byte if F.planes == 1 else byte // 16 * 32 + byte % 16 + 16 * PLANE
