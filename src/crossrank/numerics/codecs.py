"""Every format's conversions as LLVM vector IR, for Numba intrinsics.

FP8 codes are float16 patterns cut short, up to a power of two. So they pass through the processor's float16
conversions, and their bit work is done in 16-bit lanes, twice as many to a register as float32 has.
"""

import platform
from typing import Any

from llvmlite import ir

from crossrank.numerics.formats import BFLOAT16, E4M3B15, E4M3FN, E4M3FNUZ, E5M2, FLOAT16, FLOAT32, FLOAT64, Format
from crossrank.toolchain.cpu.vectors import F16, F32, F64, I8, I16, I32, Vector
from crossrank.toolchain.numba_private import cpu_features


def load(builder: Any, address: Any, format: Format, lanes: int, *, scaled: bool = True) -> Vector:
    """`lanes` decoded elements from an int64 address."""
    return decode(Vector.load(builder, address, ir.IntType(8 * format.itemsize), lanes), format, scaled=scaled)


def decode(bits: Vector, format: Format, *, scaled: bool = True) -> Vector:
    """Integers of the format's width as float32, or float64. Integer formats stay as they are.

    Without `scaled`, FP8 values come as if their bias were 15, which saves a multiplication where only ratios matter.
    """
    if format is FLOAT32 or format is FLOAT64:
        return bits.bitcast(F32 if format is FLOAT32 else F64)
    if format is BFLOAT16:
        return (bits.zext(I32) << 16).bitcast(F32)
    if format is FLOAT16:
        return _from_half(bits)
    if format is E5M2:
        return _from_half(bits.zext(I16) << 8)
    if not format.is_fp8:
        return bits
    half = bits.sext(I16) << 7 & 0xBF80
    if format is E4M3FN:
        # Only a magnitude of all ones carries into the top bit of the exponent, which makes it a NaN.
        half |= half + 0x80 & 0x4000
    elif format is E4M3FNUZ:
        half = half.unless(half.compare("==", 0x8000), 0x7E00)
    return _from_half(half) * 2.0 ** (15 - format.bias) if scaled else _from_half(half)


def encode(values: Vector, format: Format, *, scaled: bool = True) -> Vector:
    """The inverse of `decode`, rounding to nearest even. FP8 saturates."""
    if format is FLOAT32 or format is FLOAT64:
        return values.bitcast(ir.IntType(8 * format.itemsize))
    if format is BFLOAT16:
        bits = values.bitcast(I32)
        return (_round_off(bits, 16).unless(values.is_nan(), 0x7FFFFFFF) >> 16).trunc(I16)
    if format is FLOAT16:
        return _to_half(values)
    if format.is_fp8:
        return _to_fp8(values * 2.0 ** (format.bias - 15) if scaled else values, format)
    return values


def round_to(values: Vector, format: Format, *, scaled: bool = True) -> Vector:
    return decode(encode(values, format, scaled=scaled), format, scaled=scaled)


def _to_fp8(values: Vector, format: Format) -> Vector:
    # Rounding to odd at five fraction bits leaves float16 nothing to round, so only the last rounding counts.
    bits = values.bitcast(I32)
    odd = (bits | (bits & 0x3FFFF) + 0x3FFFF) & ~0x3FFFF
    if format is E5M2:
        # Finite values must not overflow float16. Adding to the sign bit moves infinity and NaN out of the range.
        too_large = ((odd & 0x7FFFFFFF) + 0x800000).compare(">", 0x47600000 + 0x800000)
        half = _to_half(odd.unless(too_large, odd & ~0x7FFFFFFF | 0x47600000).bitcast(F32))
        return (_round_off(half, 8).unless((half & 0x7FFF).compare(">", 0x7C00), 0x7F00) >> 8).trunc(I8)
    half = _to_half(odd.bitcast(F32))
    magnitude = half & 0x7FFF
    is_nan = magnitude.compare(">", 0x7C00)
    code = _round_off(magnitude.call("umin", 0x3F80 if format is E4M3FNUZ else 0x3F00), 7) >> 7
    signed = code | half >> 8 & 0x80
    if format is E4M3FNUZ:
        return signed.unless(code.compare("==", 0), 0).unless(is_nan, 0x80).trunc(I8)
    return signed.unless(is_nan, 0x7E if format is E4M3B15 else 0x7F).trunc(I8)


def _round_off(bits: Vector, places: int) -> Vector:
    """Rounds to nearest even at bit `places`, leaving the bits below it for the caller to drop."""
    return bits + (bits >> places & 1) + ((1 << places - 1) - 1)


def _from_half(half: Vector) -> Vector:
    if _converts_half():
        return half.bitcast(F16).fpext(F32)
    magnitude = (half & 0x7FFF).zext(I32) << 13
    subnormal = ((magnitude + (113 << 23)).bitcast(F32) - 2.0**-14).bitcast(I32)
    bits = (magnitude + (112 << 23)).unless(magnitude.compare("<", 1 << 23), subnormal)
    bits = bits.unless(magnitude.compare(">=", 31 << 23), magnitude | 255 << 23)
    return (bits | (half & 0x8000).zext(I32) << 16).bitcast(F32)


def _to_half(values: Vector) -> Vector:
    if _converts_half():
        return values.trunc(F16).bitcast(I16)
    magnitude = (values.bitcast(I32) & 0x7FFFFFFF).call("umin", 143 << 23)
    # The last place of 0.5 in float32 is that of float16's subnormals.
    subnormal = (magnitude.bitcast(F32) + 0.5).bitcast(I32) - (126 << 23)
    half = (_round_off(magnitude - (112 << 23), 13) >> 13).unless(magnitude.compare("<", 113 << 23), subnormal)
    return (half.unless(values.is_nan(), 0x7E00) | values.bitcast(I32) >> 16 & 0x8000).trunc(I16)


def _converts_half() -> bool:
    """Without the instructions, LLVM would call a library that Numba doesn't link."""
    return "+f16c" in cpu_features() or platform.machine() in ("aarch64", "arm64")
