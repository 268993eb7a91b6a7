"""For intrinsics: sums of four products of bytes, with the instructions that this processor has."""

from typing import Any

from llvmlite import ir

from crossrank.toolchain.cpu.loops import Carried
from crossrank.toolchain.cpu.simd import HAS_AVX512, LANES, shuffle
from crossrank.toolchain.cpu.vectors import I8, I16, I32, Vector
from crossrank.toolchain.numba_private import cgutils, cpu_features

HAS_INTEGER_DOT = "+avx2" in cpu_features()
HAS_WIDE_VNNI = HAS_AVX512 and "+avx512vnni" in cpu_features()
HAS_VNNI = HAS_WIDE_VNNI or "+avxvnni" in cpu_features()
WIDTH = LANES if HAS_WIDE_VNNI else LANES // 2  # lanes of one instruction
MOST_ADDS = {"int8": 8, "int4": 8, "mxfp4": 4}  # 16 bits hold 16 products of 127 and 15, or 8 of 127 and 24


def signed_offset(format: str) -> int:
    """What a `Sum` takes off each code. Without VNNI, pairs of products of whole bytes would saturate."""
    return 128 if format == "int8" and not HAS_VNNI else 0


def pieces(whole: Vector) -> list[Vector]:
    return [shuffle(whole, whole, list(range(first, first + WIDTH))) for first in range(0, LANES, WIDTH)]


def joined(pieces: list[Vector]) -> Vector:
    return shuffle(pieces[0], pieces[-1], list(range(LANES)))


class Sum:
    """In WIDTH lanes. Without VNNI, products of small codes are added in 16 bits until `settle`."""

    def __init__(self, start: Vector, format: str) -> None:
        self._wide, self._format = Carried(start), format
        self._zeros = Vector(start.builder, ir.VectorType(I16, 2 * WIDTH)(None))
        self._narrow = Carried(self._zeros)

    def add(self, codes: Vector, x: Vector) -> None:
        """Unsigned codes and signed activations, four to a word."""
        if HAS_VNNI:
            return self._wide.set(_call(f"avx512.vpdpbusd.{32 * WIDTH}", I32, self._wide.get(), codes, x))
        codes, x = (
            Vector(each.builder, each.builder.bitcast(each.value, ir.VectorType(I8, 32))) for each in (codes, x)
        )
        if not signed_offset(self._format):
            return self._narrow.set(self._narrow.get() + _call("avx2.pmadd.ub.sw", I16, codes, x))
        signed = codes.binary("xor", -128)
        codes, x = _call("avx2.psign.b", I8, signed, signed), _call("avx2.psign.b", I8, x, signed)
        self._widen(_call("avx2.pmadd.ub.sw", I16, codes, x))

    def settle(self) -> Vector:
        """The sum so far. It is due after `MOST_ADDS` of `add`."""
        if not (HAS_VNNI or signed_offset(self._format)):
            self._widen(self._narrow.get())
            self._narrow.set(self._zeros)
        return self._wide.get()

    def _widen(self, pairs: Vector) -> None:
        self._wide.set(self._wide.get() + _call("avx2.pmadd.wd", I32, pairs, pairs.splat(1)))


def _call(name: str, element: Any, *operands: Vector) -> Vector:
    builder, values = operands[0].builder, [operand.value for operand in operands]
    signature = ir.FunctionType(ir.VectorType(element, 32 * WIDTH // element.width), [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return Vector(builder, builder.call(function, values))
