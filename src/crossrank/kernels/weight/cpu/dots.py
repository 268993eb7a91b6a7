"""For intrinsics: sums of four products of bytes, with the instructions that this processor has."""

import functools
import operator
from typing import Any

from llvmlite import ir

from crossrank.toolchain.cpu.simd import HAS_AVX512, LANES, shuffle
from crossrank.toolchain.cpu.vectors import I8, I16, I32, Vector
from crossrank.toolchain.numba_private import cgutils, cpu_features

HAS_INTEGER_DOT = "+avx2" in cpu_features()
HAS_WIDE_VNNI = HAS_AVX512 and "+avx512vnni" in cpu_features()
_HAS_VNNI = HAS_WIDE_VNNI or "+avxvnni" in cpu_features()
WIDTH = LANES if HAS_WIDE_VNNI else LANES // 2  # lanes of one instruction


def signed_offset(format: str) -> int:
    """What `add_products` takes off each code. Without VNNI, pairs of products of whole bytes would saturate."""
    return 128 if format == "int8" and not _HAS_VNNI else 0


def pieces(whole: Vector) -> list[Vector]:
    return [shuffle(whole, whole, list(range(first, first + WIDTH))) for first in range(0, LANES, WIDTH)]


def add_products(sums: Vector, pairs: list[tuple[Vector, Vector]], format: str) -> Vector:
    """Each of up to four pairs has unsigned codes and signed activations, four to a word, in WIDTH lanes."""
    if _HAS_VNNI:
        for codes, x in pairs:
            sums = _call(f"avx512.vpdpbusd.{32 * WIDTH}", I32, sums, codes, x)
        return sums
    halves = []
    for codes, x in pairs:
        codes, x = (
            Vector(each.builder, each.builder.bitcast(each.value, ir.VectorType(I8, 32))) for each in (codes, x)
        )
        if signed_offset(format):
            signed = codes.binary("xor", -128)
            codes, x = _call("avx2.psign.b", I8, signed, signed), _call("avx2.psign.b", I8, x, signed)
        halves.append(_call("avx2.pmadd.ub.sw", I16, codes, x))
    for half in halves if signed_offset(format) else [functools.reduce(operator.add, halves)]:
        sums += _call("avx2.pmadd.wd", I32, half, half.splat(1))
    return sums


def _call(name: str, element: Any, *operands: Vector) -> Vector:
    builder, values = operands[0].builder, [operand.value for operand in operands]
    signature = ir.FunctionType(ir.VectorType(element, 32 * WIDTH // element.width), [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return Vector(builder, builder.call(function, values))
