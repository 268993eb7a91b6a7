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


def operand_bytes(format: str) -> int:
    """Without VNNI, pairs of products of whole bytes would saturate, so those are multiplied in 16 bits."""
    return 2 if format == "int8" and not HAS_VNNI else 1


def operands(codes: Vector, format: str) -> list[Vector]:
    """Of four codes to a word: those, or as 16 bits the first and third, and then the second and fourth."""
    if operand_bytes(format) == 1:
        return [codes]
    pairs = _split(codes, I16)
    return [pairs & 0xFF, pairs >> 8]


def pieces(whole: Vector) -> list[Vector]:
    return [shuffle(whole, whole, list(range(first, first + WIDTH))) for first in range(0, LANES, WIDTH)]


def joined(pieces: list[Vector]) -> Vector:
    return shuffle(pieces[0], pieces[-1], list(range(LANES)))


class Sum:
    """In WIDTH lanes. Without VNNI, products of small codes are added in 16 bits until `settle`."""

    def __init__(self, start: Vector, format: str) -> None:
        self._wide, self._takes_pairs = Carried(start), operand_bytes(format) == 2
        self._zeros = Vector(start.builder, ir.VectorType(I16, 2 * WIDTH)(None))
        self._narrow = Carried(self._zeros)

    def add(self, codes: Vector, x: Vector) -> None:
        """Unsigned `operands` and signed activations, in the same order."""
        if HAS_VNNI:
            self._wide.set(_call(f"avx512.vpdpbusd.{32 * WIDTH}", I32, self._wide.get(), codes, x))
        elif self._takes_pairs:
            self._add_pairs(codes, _split(x, I16))
        else:
            pairs = _call("avx2.pmadd.ub.sw", I16, _split(codes, I8), _split(x, I8))
            self._narrow.set(_pinned(self._narrow.get() + pairs))

    def settle(self) -> Vector:
        """The sum so far. It is due after `MOST_ADDS` of `add`."""
        if not (HAS_VNNI or self._takes_pairs):
            self._add_pairs(self._narrow.get(), self._zeros.splat(1))
            self._narrow.set(self._zeros)
        return self._wide.get()

    def _add_pairs(self, a: Vector, b: Vector) -> None:
        self._wide.set(_pinned(self._wide.get() + _call("avx2.pmadd.wd", I32, a, b)))


def _pinned(total: Vector) -> Vector:
    """Through an empty instruction, or LLVM would regroup integer sums into trees, and run out of registers."""
    signature = ir.FunctionType(total.value.type, [total.value.type])
    return Vector(total.builder, total.builder.asm(signature, "", "=x,0", [total.value], side_effect=True))


def _split(words: Vector, element: Any) -> Vector:
    narrower = ir.VectorType(element, 32 * words.lanes // element.width)
    return Vector(words.builder, words.builder.bitcast(words.value, narrower))


def _call(name: str, element: Any, *operands: Vector) -> Vector:
    builder, values = operands[0].builder, [operand.value for operand in operands]
    signature = ir.FunctionType(ir.VectorType(element, 32 * WIDTH // element.width), [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}")
    return Vector(builder, builder.call(function, values))
