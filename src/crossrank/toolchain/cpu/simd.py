"""Vectors of 16 float32 lanes as Numba values, with `+ - * /` and `<`; a number may stand for any vector operand.

LLVM splits a vector into the registers that the processor has, and no operation is fused or reordered unless it says
so. `pointers` loads and stores them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from crossrank.toolchain.cpu.vectors import F32, I32, Vector
from crossrank.toolchain.numba_private import cpu_features

LANES = 16
FLOATS = ir.VectorType(F32, LANES)
_FEATURES = cpu_features()
HAS_AVX512 = "+avx512bw" in _FEATURES and "+avx512vl" in _FEATURES
HAS_BF16_DOT = HAS_AVX512 and "+avx512bf16" in _FEATURES
REGISTER_LANES = LANES if HAS_AVX512 else LANES // 2


class _Lanes(types.Type):
    pass


lanes_type, _mask_type = _Lanes("float32x16"), _Lanes("boolx16")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, type: Any) -> None:
        super().__init__(manager, type, FLOATS if type == lanes_type else ir.VectorType(ir.IntType(1), LANES))


def as_vector(context: Any, builder: Any, value: Any, type: Any) -> Vector:
    if isinstance(type, _Lanes):
        return Vector(builder, value)
    return Vector(builder, FLOATS(None)).splat(context.cast(builder, value, type, types.float32))


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = emit(*(as_vector(context, builder, *pair) for pair in zip(arguments, signature.args, strict=True)))
        return result.value if isinstance(result, Vector) else result

    return lower


def _define_operator(functions: tuple[Any, ...], emit: Callable[..., Vector], result: Any = lanes_type) -> None:
    def typer(a: Any, b: Any) -> Any:
        known = all(type == lanes_type or isinstance(type, types.Number) for type in (a, b))
        return result if known and lanes_type in (a, b) else None

    for function in functions:
        type_callable(function)(lambda context: typer)
        for operands in (_Lanes, _Lanes), (_Lanes, types.Number), (types.Number, _Lanes):
            lower_builtin(function, *operands)(_lowering(emit))


_define_operator((operator.add, operator.iadd), operator.add)
_define_operator((operator.sub, operator.isub), operator.sub)
_define_operator((operator.mul, operator.imul), operator.mul)
_define_operator((operator.truediv, operator.itruediv), lambda a, b: a.binary("fdiv", b))
_define_operator((operator.lt,), lambda a, b: a.compare("<", b), _mask_type)


def _unary(emit: Callable[[Vector], Any], result: Any = lanes_type) -> Any:
    return intrinsic(lambda typing_context, x: (result(x), _lowering(emit)))


def shuffle(a: Vector, b: Vector, lanes: list[int]) -> Vector:
    """For intrinsics: lanes picked from a and b, whose own are numbered on from a's."""
    return Vector(a.builder, a.builder.shuffle_vector(a.value, b.value, ir.VectorType(I32, len(lanes))(lanes)))


def registers(x: Vector) -> list[Vector]:
    """For intrinsics: the vector in one piece with AVX-512, and in two without."""
    return [shuffle(x, x, list(range(start, start + REGISTER_LANES))) for start in range(0, LANES, REGISTER_LANES)]


def fold_halves(x: Vector, join: Callable[[Vector, Vector], Vector], lanes: int) -> Vector:
    """For intrinsics: join the vector's two halves until `lanes` are left."""
    while (half := x.lanes // 2) >= lanes:
        x = join(shuffle(x, x, list(range(half))), shuffle(x, x, list(range(half, 2 * half))))
    return x


def _reduce(x: Vector, join: Callable[[Vector, Vector], Vector]) -> Any:
    return x.builder.extract_element(fold_halves(x, join, 1).value, I32(0))


def sum_of_lanes(x: Vector) -> Any:
    """For intrinsics: what `total` computes."""
    return _reduce(x, operator.add)


def _maximum(a: Vector, b: Any) -> Vector:
    return a.unless(a.compare("<", b), b)


def _polynomial(x: Vector, *coefficients: float) -> Vector:
    result = x.splat(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result.call("fmuladd", x, coefficient)
    return result


def _exp(x: Vector) -> Vector:
    """Within 2 units in the last place. Results that would be subnormal, and so slow, are 0."""
    tiny = x.compare("<", -87.3)
    x = x.unless(x.compare(">", 89.0), 89.0).unless(tiny, 0.0)
    # Adding 1.5 · 2²³ rounds to an integer, and leaves that integer in the low bits.
    shifted = x.call("fmuladd", math.log2(math.e), 1.5 * 2**23)
    power = shifted - 1.5 * 2**23
    rest = power.call("fmuladd", 0.693359375 - math.log(2), power.call("fmuladd", -0.693359375, x))
    series = _polynomial(rest, *(1 / math.factorial(n) for n in range(7, -1, -1)))
    # In two factors, since 2¹²⁸ is no float32.
    exponent = shifted.bitcast(I32) - 0x4B400000
    half = exponent.binary("ashr", 1)
    return (series * (half + 127 << 23).bitcast(F32) * (exponent - half + 127 << 23).bitcast(F32)).unless(tiny, 0.0)


def _exp2_up_to_0(x: Vector) -> Vector:
    """2ˣ for x ≤ 0, as accurate as `_exp` in half its operations. It is 0 below 2⁻¹²⁶·⁵."""
    x = _maximum(x, -127.0)
    shifted = x + (1.5 * 2**23 + 127)  # its low bits become the biased exponent of 2 to the nearest integer
    rest = x - (shifted - (1.5 * 2**23 + 127))
    fit = _polynomial(rest, 1.32647271e-3, 9.67151286e-3, 5.55073375e-2, 0.240222421, 0.693146978, 1.0)  # minimax
    return fit * (shifted.bitcast(I32) << 23).bitcast(F32)


def _over_one_plus_exp(numerator: Vector, x: Vector) -> Vector:
    return numerator.binary("fdiv", _exp(x * -1.0) + 1.0)


def _gelu(x: Vector) -> Vector:
    # erfc(z) = t · exp(p(2t - 1) - z²) for t = 2 / (2 + z); p is a least-squares fit, good to 4e-8 up to z = 12.
    z = x.call("fabs") * math.sqrt(0.5)
    t = z.splat(2.0).binary("fdiv", z + 2.0)
    fit = _polynomial(
        t.call("fmuladd", 2.0, -1.0),
        *(-1.29598296e-4, 4.97769871e-4, -4.48179421e-5, -2.27885726e-3, 1.70686816e-3, 8.814549e-3),
        *(-9.8626285e-3, -4.68950536e-2, 4.7342642e-2, 0.672643218, -0.671794077),
    )
    tail = t * 0.5 * _exp(fit - z * z)
    return x * tail.unless(x.compare(">", 0.0), x.splat(1.0) - tail)


splat = _unary(lambda x: x)
total = _unary(sum_of_lanes, types.float32)
largest = _unary(lambda x: _reduce(x, _maximum), types.float32)
exp = _unary(_exp)
exp2_up_to_0 = _unary(_exp2_up_to_0)
sigmoid = _unary(lambda x: _over_one_plus_exp(x.splat(1.0), x))
silu = _unary(lambda x: _over_one_plus_exp(x, x))
gelu = _unary(_gelu)
gelu_tanh = _unary(lambda x: _over_one_plus_exp(x, x * (x * x * 0.044715 + 1.0) * math.sqrt(8 / math.pi)))
each_twice = _unary(lambda x: shuffle(x, x, [lane // 2 for lane in range(LANES)]))
swap_neighbours = _unary(lambda x: shuffle(x, x, [lane ^ 1 for lane in range(LANES)]))


@intrinsic
def lane_numbers(typing_context: Any) -> Any:
    return lanes_type(), lambda *_: FLOATS([float(lane) for lane in range(LANES)])


@intrinsic
def maximum(typing_context: Any, a: Any, b: Any) -> Any:
    """`a` wherever either is NaN."""
    return lanes_type(a, b), _lowering(_maximum)


@intrinsic
def fma(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    """a · b + c, rounded once where the processor can."""
    return lanes_type(a, b, c), _lowering(lambda a, b, c: a.call("fmuladd", b, c))


@intrinsic
def where(typing_context: Any, mask: Any, a: Any, b: Any) -> Any:
    return lanes_type(_mask_type, a, b), _lowering(lambda mask, a, b: b.unless(mask, a))
