"""Triton device functions: conversions, and the reduction rule on elements and on packed words.

Triton's interpreter misrounds bfloat16 and FP8 casts and has no PTX, so each hardware conversion has an integer twin,
which also serves GPUs that lack the instruction. FORMAT is a `Format.name` and RULE a `Rule.code`.
"""

import triton
import triton.language as tl

from crossrank.toolchain.cuda.jit import INTERPRETED, device_function
from crossrank.toolchain.triton_private import cuda_capability_geq


@device_function
def widen(x):
    """A float16, bfloat16, float32 or float8e4nv tensor as float32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        return decode(x.to(tl.int16, bitcast=True), "bfloat16")
    elif INTERPRETED and x.dtype == tl.float8e4nv:
        return decode(x.to(tl.int8, bitcast=True), "e4m3fn")
    else:
        return x.to(tl.float32)


@device_function
def narrow(x, dtype: tl.constexpr):
    """A float32 tensor rounded to nearest even. float8e4nv saturates."""
    if INTERPRETED and dtype == tl.bfloat16:
        return encode(x, "bfloat16").to(tl.int16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        return encode(x, "e4m3fn").to(tl.int8).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@device_function
def dot(a, b, acc=None):
    """`acc + a @ b` in float32, never through TF32."""
    if INTERPRETED or a.dtype == tl.float32:
        return tl.dot(widen(a), widen(b), acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)


@device_function
def decode(bits, FORMAT: tl.constexpr):
    """The value in the low bits of an integer tensor: float32 or int32, and float64 or int64 for 8-byte formats."""
    if FORMAT == "float64":
        return bits.to(tl.float64, bitcast=True)
    elif FORMAT == "int64":
        return bits
    else:
        return _decode_int32(bits.to(tl.int32), FORMAT)


@device_function
def _decode_int32(bits, FORMAT: tl.constexpr):
    if FORMAT == "float32":
        return _as_float(bits)
    elif FORMAT == "bfloat16":
        return _as_float(bits << 16)
    elif FORMAT == "float16":
        return _from_half(bits)
    elif FORMAT == "e5m2":
        return _from_half(bits << 8)
    elif FORMAT == "e4m3b15":
        return _from_e4m3b15(bits)
    elif FORMAT == "e4m3fn":
        return tl.where(bits & 0x7F == 0x7F, float("nan"), _from_e4m3b15(bits) * 256.0)
    elif FORMAT == "e4m3fnuz":
        return tl.where(bits & 0xFF == 0x80, float("nan"), _from_e4m3b15(bits) * 128.0)
    elif FORMAT == "int8":
        return bits << 24 >> 24
    elif FORMAT == "int32":
        return bits
    else:
        tl.static_assert(FORMAT == "uint8" or FORMAT == "bool")
        return bits & 0xFF


@device_function
def encode(value, FORMAT: tl.constexpr):
    """The inverse of `decode`, rounding as the format does: int32 with zeros above the code, or int64."""
    if FORMAT == "float64":
        return value.to(tl.int64, bitcast=True)
    elif FORMAT == "int32" or FORMAT == "int64":
        return value
    elif FORMAT == "float32":
        return _as_bits(value)
    elif _converts_pairs(FORMAT):
        return _encode_pair(value, tl.zeros_like(value), FORMAT)
    elif FORMAT == "bfloat16":
        bits = _as_bits(value)
        return tl.where(value != value, 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 & 0xFFFF)
    elif FORMAT == "float16":
        return value.to(tl.float16).to(tl.uint16, bitcast=True).to(tl.int32)
    elif FORMAT == "e5m2":
        return tl.where(value != value, 0x7F, _round_fp8(value, 2, 15, 57344.0) + _is_infinite(value))
    elif FORMAT == "e4m3b15":
        return tl.where(value != value, 0x7E, _round_fp8(value, 3, 15, 1.75))
    elif FORMAT == "e4m3fn":
        return tl.where(value != value, 0x7F, _round_fp8(value, 3, 7, 448.0))
    elif FORMAT == "e4m3fnuz":
        code = _round_fp8(value, 3, 8, 240.0)
        return tl.where(value != value, 0x80, tl.where(code == 0x80, 0, code))
    else:
        return value & 0xFF


@device_function
def _round_fp8(value, MANTISSA: tl.constexpr, BIAS: tl.constexpr, LARGEST: tl.constexpr):
    """Adding a power of two whose last place is the format's last place makes the float32 adder do the rounding."""
    magnitude = tl.minimum(tl.abs(value), LARGEST)
    exponent = tl.maximum(_as_bits(magnitude) >> 23, 128 - BIAS)
    power = (exponent + (23 - MANTISSA)) << 23
    significand = _as_bits(magnitude + _as_float(power)) - power
    return significand + ((exponent - (128 - BIAS)) << MANTISSA) | _as_bits(value) >> 24 & 0x80


@device_function
def _encode_pair(low, high, FORMAT: tl.constexpr):
    """Two codes side by side, from one instruction."""
    if FORMAT == "bfloat16":
        return _convert_pair("cvt.rn.bf16x2.f32 $0, $2, $1;", low, high)
    elif FORMAT == "float16":
        return _convert_pair("cvt.rn.f16x2.f32 $0, $2, $1;", low, high)
    elif FORMAT == "e5m2":
        # The instruction saturates infinity too, to the code just below infinity's.
        codes = _convert_pair("{.reg .b16 h; cvt.rn.satfinite.e5m2x2.f32 h, $2, $1; cvt.u32.u16 $0, h;}", low, high)
        return codes + _is_infinite(low) + (_is_infinite(high) << 8)
    else:
        if FORMAT == "e4m3b15":
            # e4m3fn scaled by 256. This minimum drops NaN.
            low, high = tl.minimum(low, 1.75) * 256.0, tl.minimum(high, 1.75) * 256.0
        return _convert_pair("{.reg .b16 h; cvt.rn.satfinite.e4m3x2.f32 h, $2, $1; cvt.u32.u16 $0, h;}", low, high)


@device_function
def _convert_pair(PTX: tl.constexpr, low, high):
    return tl.inline_asm_elementwise(PTX, "=r,f,f", [low, high], tl.int32, is_pure=True, pack=1)


@device_function
def unpack(words, FORMAT: tl.constexpr):
    """The values in int32 words (int64 for 8-byte formats): a tuple with a tensor for each lane, lowest first."""
    WIDTH: tl.constexpr = _width(FORMAT)
    if WIDTH >= 32:
        return (decode(words, FORMAT),)
    elif FORMAT == "bfloat16":
        return _as_float(words << 16), _as_float(words & -0x10000)
    elif WIDTH == 16:
        return decode(words, FORMAT), decode(words >> 16, FORMAT)
    elif FORMAT == "e4m3fn" and _converts_pairs(FORMAT):
        PTX: tl.constexpr = (
            "{.reg .b16 a, b; mov.b32 {a, b}, $2; cvt.rn.f16x2.e4m3x2 $0, a; cvt.rn.f16x2.e4m3x2 $1, b;}"
        )
        low, high = tl.inline_asm_elementwise(PTX, "=r,=r,r", [words], (tl.int32, tl.int32), is_pure=True, pack=1)
        return _from_half(low), _from_half(low >> 16), _from_half(high), _from_half(high >> 16)
    else:
        return (
            decode(words, FORMAT),
            decode(words >> 8, FORMAT),
            decode(words >> 16, FORMAT),
            decode(words >> 24, FORMAT),
        )


@device_function
def pack(lanes, FORMAT: tl.constexpr):
    """The inverse of `unpack`, rounding as the format does."""
    WIDTH: tl.constexpr = _width(FORMAT)
    if _converts_pairs(FORMAT):
        words = _encode_pair(lanes[0], lanes[1], FORMAT)
        if WIDTH == 8:
            words |= _encode_pair(lanes[2], lanes[3], FORMAT) << 16
    else:
        words = encode(lanes[0], FORMAT)
        for lane in tl.static_range(1, len(lanes)):
            words |= encode(lanes[lane], FORMAT) << lane * WIDTH
    return words


@device_function
def fold_first(words, RULE: tl.constexpr):
    """Starts a fold of packed words with rank 0's. Returns the accumulator, a tuple of tensors of the words' shape."""
    lanes = unpack(words, src_format(RULE))
    acc = ()
    for lane in tl.static_range(len(lanes)):
        acc += (to_accumulator(lanes[lane], RULE),)  # type: ignore[assignment]
    return acc


@device_function
def fold_next(acc, words, RULE: tl.constexpr):
    lanes = fold_first(words, RULE)
    folded = ()
    for lane in tl.static_range(len(lanes)):
        folded += (combine(acc[lane], lanes[lane], RULE),)  # type: ignore[assignment]
    return folded


@device_function
def fold_finish(acc, num_ranks, RULE: tl.constexpr):
    """The result as packed words. The rule's source and destination must be one format."""
    tl.static_assert(src_format(RULE) == dst_format(RULE))
    lanes = ()
    for lane in tl.static_range(len(acc)):
        lanes += (divide(acc[lane], num_ranks, RULE),)  # type: ignore[assignment]
    return pack(lanes, dst_format(RULE))


@device_function
def to_accumulator(value, RULE: tl.constexpr):
    """A decoded source value as the accumulator holds it."""
    if _accum_format(RULE) == src_format(RULE):
        return value
    else:
        return _round_to(value, _accum_format(RULE))


@device_function
def combine(acc, value, RULE: tl.constexpr):
    """One step of the fold."""
    OP: tl.constexpr = _step(RULE)
    if OP == "sum":
        result = acc + value
    elif OP == "prod":
        result = acc * value
    elif OP == "min":
        result = _smaller(acc, value)
    elif OP == "band":
        result = acc & value
    elif OP == "bor":
        result = acc | value
    elif OP == "bxor":
        result = acc ^ value
    else:
        result = _larger(acc, value)
    return _round_to(result, _accum_format(RULE))


@device_function
def divide(acc, divisor, RULE: tl.constexpr):
    """The last step of `avg`; other operations have none."""
    if _field(RULE, 0) != "avg":
        return acc
    elif acc.dtype == tl.float32:
        return _round_to(tl.div_rn(acc, tl.cast(divisor, tl.float32)), _accum_format(RULE))
    elif acc.dtype == tl.float64:
        return acc / tl.cast(divisor, tl.float64)
    else:
        return acc // tl.cast(divisor, acc.dtype)


@device_function
def _smaller(a, b):
    if a.dtype.is_floating():
        return tl.where((a != a) | (a < b) | (a == b) & _is_signed(a), a, b)
    else:
        return tl.minimum(a, b)


@device_function
def _larger(a, b):
    if a.dtype.is_floating():
        return tl.where((a != a) | (a > b) | (a == b) & _is_signed(b), a, b)
    else:
        return tl.maximum(a, b)


@device_function
def _round_to(value, FORMAT: tl.constexpr):
    if _width(FORMAT) >= 32:
        return value
    elif FORMAT == "e4m3fn" and _converts_pairs(FORMAT):
        return unpack(encode(value, FORMAT), FORMAT)[0]
    else:
        return decode(encode(value, FORMAT), FORMAT)


@device_function
def _from_e4m3b15(bits):
    return _from_half((bits & 0x7F) << 7 | (bits & 0x80) << 8)


@device_function
def _from_half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@device_function
def _as_float(bits):
    return bits.to(tl.float32, bitcast=True)


@device_function
def _as_bits(value):
    return value.to(tl.int32, bitcast=True)


@device_function
def _is_signed(value):
    return value.to(tl.int64 if value.dtype == tl.float64 else tl.int32, bitcast=True) < 0


@device_function
def _is_infinite(value):
    return (_as_bits(value) & 0x7FFFFFFF == 0x7F800000).to(tl.int32)


@triton.constexpr_function
def _converts_pairs(format):
    if INTERPRETED:
        return False
    if format in ("e4m3fn", "e4m3b15", "e5m2"):
        return cuda_capability_geq(8, 9)
    return format in ("float16", "bfloat16") and cuda_capability_geq(8)


@triton.constexpr_function
def _width(format):
    return {"64": 64, "32": 32, "16": 16}.get(format[-2:], 8)


@triton.constexpr_function
def _field(rule, index):
    return rule.split("_")[index]


@triton.constexpr_function
def _step(rule):
    if src_format(rule) == "bool" and _field(rule, 0) not in ("band", "bor", "bxor"):
        return "max" if _field(rule, 0) in ("sum", "max") else "min"
    return "sum" if _field(rule, 0) == "avg" else _field(rule, 0)


@triton.constexpr_function
def src_format(rule):
    return _field(rule, 1)


@triton.constexpr_function
def _accum_format(rule):
    return _field(rule, 2)


@triton.constexpr_function
def dst_format(rule):
    return _field(rule, 3)
