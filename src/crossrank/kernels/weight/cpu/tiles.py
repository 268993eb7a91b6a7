"""The register tile: two panels of a weight times a few tokens, summed chunk by chunk along the whole depth.

A token's sums are the same whichever tokens are beside it.
"""

import itertools
from typing import Any

from crossrank.kernels.weight.cpu import dots, staging
from crossrank.kernels.weight.cpu.decoders import Decoder
from crossrank.numerics.pointers import Place, procedure
from crossrank.numerics.quantized import CHUNK
from crossrank.toolchain.cpu.loops import Carried, steps
from crossrank.toolchain.cpu.simd import FLOATS, HAS_AVX512, LANES, shuffle
from crossrank.toolchain.cpu.vectors import F32, I8, I32, I64, Vector
from crossrank.toolchain.numba_private import cgutils

TOKENS = 4
SUMS = 4 * LANES  # floats from one token's sums to the next's
_QUADS = CHUNK // 4
_AHEAD_BYTES = 2048


class _Panel:
    """Emits the loads of one panel, whose first block is number `first_block` of the weight."""

    def __init__(self, decoder: Decoder, data: Any, scales: Place, zeros: Any, first_block: Any) -> None:
        self.decoder, self.data, self._scales, self._zeros, self._first_block = (
            decoder,
            data,
            scales,
            zeros,
            first_block,
        )

    def chunk(self, index: Any) -> Any:
        builder = self._scales.builder
        return builder.add(self.data, builder.mul(index, I64(self.decoder.chunk_bytes)))

    def block(self, index: Any) -> tuple[Vector, Vector | None]:
        builder = self._scales.builder
        element = builder.mul(builder.add(self._first_block, index), I64(LANES))
        return self.decoder.scale(self._scales, element), self.decoder.zero(builder, self._zeros, element)


def _broadcast(builder: Any, address: Any, offset: int, element: Any, lanes: int = LANES) -> Vector:
    one = Vector.load(builder, builder.add(address, I64(offset)), element, 1)
    return shuffle(one, one, [0] * lanes)


def _prefetch(builder: Any, address: Any, *, read_once: bool) -> None:
    Place(builder, builder.inttoptr(address, I8.as_pointer()), I64(0), None).prefetch(read_once=read_once)


def _rounded_sums(
    builder: Any, decoder: Decoder, chunks: list[Any], zeros: list[Any], xs: list[Any]
) -> list[list[Vector]]:
    """[token][panel]. The sums start from the zero point's term, which staging has prepared."""
    sums, size = [], dots.operand_bytes(decoder.format)
    for x in xs:
        term = _broadcast(builder, x, staging.TERM, I32)
        starts = (term if zero is None else term * zero for zero in zeros)
        sums.append([[dots.Sum(piece, decoder.format) for piece in dots.pieces(start)] for start in starts])

    for quad in range(_QUADS):
        codes = [piece for chunk in chunks for piece in dots.pieces(decoder.quad(builder, chunk, quad))]
        for part, operands in enumerate(zip(*(dots.operands(each, decoder.format) for each in codes), strict=True)):
            for x, token_sums in zip(xs, sums, strict=True):
                word = _broadcast(builder, x, staging.NUMBERS + 4 * (size * quad + part), I32, dots.WIDTH)
                for operand, total in zip(operands, itertools.chain(*token_sums), strict=True):
                    total.add(operand, word)
        if (quad + 1) % dots.MOST_ADDS[decoder.format] == 0:
            totals = [[dots.joined([piece.settle() for piece in each]) for each in token] for token in sums]
    return [[total.cast("sitofp", F32) for total in token] for token in totals]


def _float_sums(
    builder: Any, decoder: Decoder, chunks: list[Any], zeros: list[Any], xs: list[Any]
) -> list[list[Vector]]:
    sums = [[Carried(Vector(builder, FLOATS(None))) for _ in chunks] for _ in xs]
    with steps(builder, I64(CHUNK), 8) as first:
        eights = [builder.add(chunk, builder.mul(first, I64(decoder.chunk_bytes // CHUNK))) for chunk in chunks]
        for quad in range(2):
            columns = [decoder.columns(builder, eight, quad, zero) for eight, zero in zip(eights, zeros, strict=True)]
            for column in range(4):
                for x, token_sums in zip(xs, sums, strict=True):
                    value = _broadcast(builder, builder.add(x, builder.mul(first, I64(4))), 16 * quad + 4 * column, F32)
                    for values, total in zip(columns, token_sums, strict=True):
                        total.set(values[column].call("fmuladd", value, total.get()))
    return [[total.get() for total in token] for token in sums]


def _sweep(out: Place, panels: list[_Panel], xs: list[Any], depth: tuple[Any, Any], ahead: Any, rounded: bool) -> None:
    builder, decoder, (num_chunks, block_chunks) = out.builder, panels[0].decoder, depth
    totals = [[Carried(Vector(builder, FLOATS(None))) for _ in panels] for _ in xs]
    block, block_end = cgutils.alloca_once_value(builder, I64(0)), cgutils.alloca_once_value(builder, block_chunks)
    staged_bytes = staging.chunk_bytes(dots.operand_bytes(decoder.format) if rounded else 4)
    with steps(builder, num_chunks, 1) as index:
        is_next = builder.icmp_signed("==", index, builder.load(block_end))
        builder.store(builder.add(builder.load(block), builder.zext(is_next, I64)), block)
        builder.store(builder.add(builder.load(block_end), builder.select(is_next, block_chunks, I64(0))), block_end)
        scales, zeros = zip(*(panel.block(builder.load(block)) for panel in panels), strict=True)
        chunks = [panel.chunk(index) for panel in panels]
        for panel, chunk in zip(panels, chunks, strict=True):
            if len(xs) == TOKENS:
                _prefetch(
                    builder, builder.add(builder.add(panel.data, ahead), builder.shl(index, I64(6))), read_once=False
                )
            for line in range(0, decoder.chunk_bytes, 64) if len(xs) < TOKENS else ():
                _prefetch(builder, builder.add(chunk, I64(_AHEAD_BYTES + line)), read_once=True)
        tokens = [builder.add(x, builder.mul(index, I64(staged_bytes))) for x in xs]
        sums = (_rounded_sums if rounded else _float_sums)(builder, decoder, chunks, list(zeros), tokens)
        for token, token_sums, token_totals in zip(tokens, sums, totals, strict=True):
            for scale, partial, total in zip(scales, token_sums, token_totals, strict=True):
                factor = scale * _broadcast(builder, token, staging.SCALE, F32) if rounded else scale
                total.set(partial.call("fmuladd", factor, total.get()))
    for number, token_totals in enumerate(totals):
        for place, total in enumerate(token_totals):
            (out + (number * SUMS + place * LANES)).write(total.get())


def tile_product(decoder: Decoder, rounded: bool) -> Any:
    """`(out, data, scales, zeros, first, second, num_chunks, block_chunks, num_blocks, tokens, count, ahead)`

    For t < count, the lanes at out[SUMS · t] and the 16 after them become the products of panels `first` and
    `second` with the staged row at the address tokens[t]. A full tile prefetches a line for each chunk, from
    `ahead` bytes after each panel's start on; the others are bound by memory, and prefetch all that they read.
    """

    def emit(out: Place, data: Any, scales: Place, zeros: Any, first: Any, second: Any, *rest: Any) -> None:
        (num_chunks, block_chunks, num_blocks, tokens, count, ahead), builder = rest, out.builder
        panel_bytes = builder.mul(num_chunks, I64(decoder.chunk_bytes))
        panels = [
            _Panel(
                decoder, builder.add(data, builder.mul(each, panel_bytes)), scales, zeros, builder.mul(each, num_blocks)
            )
            for each in (first, second)
        ]
        for num_tokens in range(1, TOKENS + 1):
            with builder.if_then(builder.icmp_signed("==", count, I64(num_tokens))):
                xs = [tokens.element(I64(token)) for token in range(num_tokens)]
                if HAS_AVX512 or num_tokens == 1:
                    _sweep(out, panels, xs, (num_chunks, block_chunks), ahead, rounded)
                    continue
                for place, panel in enumerate(panels):  # 16 registers hold the sums of only one
                    _sweep(out + place * LANES, [panel], xs, (num_chunks, block_chunks), ahead, rounded)

    return procedure(emit)
