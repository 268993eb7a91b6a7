"""For intrinsics: a panel's chunk of 32 columns, in each format, as bytes for integer dot products or as floats."""

from typing import Any, NamedTuple

from llvmlite import ir

from crossrank.numerics import codecs
from crossrank.numerics.formats import E4M3FN
from crossrank.numerics.pointers import Place
from crossrank.numerics.quantized import BITS, CHUNK
from crossrank.toolchain.cpu.simd import LANES
from crossrank.toolchain.cpu.vectors import F32, I8, I32, I64, Vector

# The code of zero where there are no zero points. MXFP4's numbers are doubled, which makes integers of them.
USUAL_ZERO = {"int4": 8, "int8": 128, "mxfp4": 12, "fp8": 0}


class Decoder(NamedTuple):
    format: str
    has_zeros: bool

    @property
    def chunk_bytes(self) -> int:
        return LANES * CHUNK * BITS[self.format] // 8

    def quad(self, builder: Any, chunk: Any, index: int) -> Vector:
        """Columns 4 · index to 4 · index + 3 of the chunk at an address, as unsigned bytes in each row's word."""
        line = index * BITS[self.format] // 8
        words = Vector.load(builder, builder.add(chunk, I64(64 * line)), I32, LANES)
        if self.format == "int8":
            return words
        nibbles = (words >> 4 if index % 2 else words) & 0x0F0F0F0F
        return _from_e2m1(nibbles) if self.format == "mxfp4" else nibbles

    def columns(self, builder: Any, chunk: Any, index: int, zero: Vector | None) -> list[Vector]:
        """The same four columns as float32, still to be multiplied by `scale`."""
        if self.format == "fp8":
            addresses = (builder.add(chunk, I64(LANES * (4 * index + column))) for column in range(4))
            return [codecs.load(builder, address, E4M3FN, LANES, scaled=False) for address in addresses]
        words, offset = self.quad(builder, chunk, index), USUAL_ZERO[self.format] if zero is None else zero
        return [((words >> 8 * column & 0xFF) - offset).cast("sitofp", F32) for column in range(4)]

    def scale(self, scales: Place, index: Any) -> Vector:
        """Of 16 rows, from element `index` on. MXFP4's bytes come as a pointer of any kind."""
        if self.format != "mxfp4":
            values = (scales + index).read()
            return values * 256.0 if self.format == "fp8" else values
        builder = scales.builder
        exponents = Vector.load(builder, builder.add(builder.ptrtoint(scales.start, I64), index), I8, LANES).zext(I32)
        # Exponents of 0 and 1, whose halves would be subnormal, count as a scale of 0. That of 255 is NaN.
        return (exponents.call("usub.sat", 1) << 23).unless(exponents.compare("==", 255), -1).bitcast(F32)

    def zero(self, builder: Any, zeros: Any, index: Any) -> Vector | None:
        return Vector.load(builder, builder.add(zeros, index), I8, LANES).zext(I32) if self.has_zeros else None


def _from_e2m1(nibbles: Vector) -> Vector:
    """Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12."""
    builder = nibbles.builder
    codes = Vector(builder, builder.bitcast(nibbles.value, ir.VectorType(I8, 4 * LANES)))
    small = codes & 7
    last = small.call("usub.sat", 6)
    doubled, zero = small + small.call("usub.sat", 4) + last + last, codes.splat(USUAL_ZERO["mxfp4"])
    return Vector(
        builder,
        builder.bitcast((zero + doubled).unless(codes.compare(">", 7), zero - doubled).value, nibbles.value.type),
    )
