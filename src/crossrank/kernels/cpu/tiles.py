"""The register tiles of the CPU's matrix products.

Many tokens lie along the lanes, *packed* as [vector][depth][16], and the other operand's elements are broadcast from
wherever they are. So weights are never rearranged. A *paired* operand holds two bfloat16 in each 32-bit word, for the
processors that multiply those directly; they count subnormals as 0.
"""

import functools
import itertools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crossrank.kernels.cpu import mixed
from crossrank.numerics.pointers import Place, lowering, procedure
from crossrank.toolchain.cpu.loops import Carried, over_vectors, steps
from crossrank.toolchain.cpu.simd import FLOATS, HAS_AVX512, HAS_BF16_DOT, LANES, registers, shuffle, sum_of_lanes
from crossrank.toolchain.cpu.vectors import F32, I32, I64, Vector
from crossrank.toolchain.numba_private import cgutils

# As many sums as hide the latency of two multiply-add units and still leave registers for the operands.
TILE_ROWS, _TILE_VECTORS = (8, 2) if HAS_AVX512 else (4, 1)
STEP_TOKENS = _TILE_VECTORS * LANES
_DOT_COUNTS = (1, 4, 8) if HAS_AVX512 else (1, 2, 3, 4, 5)
DOT_TOKENS = _DOT_COUNTS[-1]
_AHEAD_BYTES = 2048  # 1 and 4 KiB were no faster
BLOCK = 2 * LANES  # rows of the weight whose results are finished together
Matrix = tuple[Any, int, int, int, int]  # pointer, row stride, the second half's first row, height, depth


def multiply_add(a: Vector, b: Vector, sums: Vector, paired: bool) -> Vector:
    if not paired:
        return a.call("fmuladd", b, sums)
    # llvmlite has no bfloat type, and LLVM accepts this older signature of the instruction in its place.
    signature = ir.FunctionType(FLOATS, [FLOATS, *[ir.VectorType(I32, LANES)] * 2])
    dot = cgutils.get_or_insert_function(a.builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return Vector(a.builder, a.builder.call(dot, [sums.value, a.bitcast(I32).value, b.bitcast(I32).value]))


def rows_up_to(first: Place, stride: Any, last: Any, count: int) -> list[Place]:
    """For intrinsics: `count` rows as words, with row `last` in place of those after it."""
    builder = first.builder
    numbers = [builder.select(builder.icmp_signed("<", last, I64(r)), last, I64(r)) for r in range(count)]
    return [(first + builder.mul(number, stride)).words() for number in numbers]


def _tile_product(paired: bool) -> Any:
    """`(c, c_vector, a, a_row, a_step, last_row, b, b_vector, num_vectors, depth, accumulate, ahead, ahead_step)`

    For r < TILE_ROWS and each vector v, the lanes at c[v · c_vector + 16r] become, or gain if `accumulate`, the
    sum over k < depth of a[min(r, last_row) · a_row + k · a_step] times the lanes at b[v · b_vector + 16k].
    Every step also prefetches, from `ahead` on and `ahead_step` elements apart. A paired depth is even.
    """

    def emit(c: Place, c_vector: Any, a: Place, a_row: Any, a_step: Any, last_row: Any, *rest: Any) -> None:
        b, b_vector, num_vectors, depth, accumulate, ahead, ahead_step = rest
        builder, zero = c.builder, Vector(c.builder, FLOATS(None))
        rows = rows_up_to(a, a_row, last_row, TILE_ROWS)

        def step(vectors: list[Any], k: Any, sums: list[list[Carried]]) -> None:
            columns = [(b + builder.mul(v, b_vector) + builder.mul(k, I64(LANES))).read() for v in vectors]
            for row, row_sums in zip(rows, sums, strict=True):
                element = (row + builder.mul(k, a_step)).read(1)
                element = shuffle(element, element, [0] * LANES)
                for column, total in zip(columns, row_sums, strict=True):
                    total.set(multiply_add(column, element, total.get(), paired))

        def tile(first: Any, count: int) -> None:
            vectors = [builder.add(first, I64(v)) for v in range(count)]
            places = [[c + builder.mul(v, c_vector) + r * LANES for v in vectors] for r in range(TILE_ROWS)]
            sums = [[Carried(zero.unless(Vector(builder, accumulate), p.read())) for p in row] for row in places]
            # The paired instruction is so slow to finish that a lone vector needs a second set of sums.
            chains = [sums, [[Carried(zero)] for _ in rows]] if paired and count == 1 else [sums]
            before = builder.mul(builder.sdiv(first, I64(_TILE_VECTORS)), depth)
            with steps(builder, depth, len(chains)) as k:
                (ahead + builder.mul(builder.add(before, k), ahead_step)).prefetch()
                for offset, chain in enumerate(chains):
                    step(vectors, builder.add(k, I64(offset)), chain)
            for r, row_places in enumerate(places):
                for v, place in enumerate(row_places):
                    place.write(functools.reduce(operator.add, (chain[r][v].get() for chain in chains)))

        whole = builder.and_(num_vectors, I64(-_TILE_VECTORS))
        with steps(builder, whole, _TILE_VECTORS) as first:
            tile(first, _TILE_VECTORS)
        if _TILE_VECTORS > 1:
            with builder.if_then(builder.icmp_signed("<", whole, num_vectors)):
                tile(whole, 1)

    return procedure(emit)


multiply = _tile_product(paired=False)
multiply_pairs = _tile_product(paired=HAS_BF16_DOT)


def _dots(out: Place, rows: list[Place], x: Place, x_stride: Any, depth: Any, num_tokens: int, paired: bool) -> None:
    builder = out.builder
    sums = [[Carried(registers(Vector(builder, FLOATS(None)))[0]) for _ in rows] for _ in range(num_tokens)]

    def sweep(first: Place) -> None:
        def step(k: Any, count: Any) -> None:
            places = [Place(builder, row.start, first.kind, first.format) + k for row in rows]
            weights = [mixed.read(place, count) for place in places]
            for place in places:
                (place.words() + _AHEAD_BYTES // 4).prefetch(read_once=True)
            tokens = [(x + builder.mul(I64(token), x_stride) + k).read() for token in range(num_tokens)]
            for piece in zip(*map(registers, weights + tokens), strict=True):
                for values, token_sums in zip(piece[len(rows) :], sums, strict=True):
                    for weight, total in zip(piece, token_sums, strict=False):
                        total.set(multiply_add(weight, values, total.get(), paired))

        over_vectors(builder, depth, step)

    (rows[0].words() if paired else rows[0]).resolved(sweep)
    for index, total in enumerate(itertools.chain(*sums)):
        builder.store(sum_of_lanes(total.get()), builder.bitcast((out + index * LANES).start, F32.as_pointer()))


def _dot_product(paired: bool) -> Any:
    def emit(out: Place, first: Place, second: Place, x: Place, x_stride: Any, depth: Any, count: Any) -> None:
        builder = out.builder
        depth = builder.and_(depth, I64(-LANES)) if paired else depth  # which tells LLVM that there is no rest
        for fewer, num_tokens in itertools.pairwise((0, *_DOT_COUNTS)):
            with builder.if_then(
                builder.icmp_unsigned("<", builder.sub(count, I64(fewer + 1)), I64(num_tokens - fewer))
            ):
                _dots(out, [first, second], x, x_stride, depth, num_tokens, paired)

    @intrinsic
    def dots(
        typing_context: Any, out: Any, first: Any, second: Any, x: Any, stride: Any, depth: Any, count: Any
    ) -> Any:
        """For t < count, out[32t] and out[32t + 16] become the products of two rows with token t of x.

        x has DOT_TOKENS rows unless `count` is 1, each `mixed` and padded with zeros. A paired depth is whole vectors.
        """
        return types.none(out, first, second, x, stride, depth, count), lowering(emit)

    return dots


dots = _dot_product(paired=False)
dots_of_pairs = _dot_product(paired=HAS_BF16_DOT)


def _transpose(dst: Place, dst_stride: Any, src: Place, src_stride: Any) -> None:
    """Each pass exchanges one bit of the row's number with that bit of the lane's."""
    builder = dst.builder
    rows = [(src + builder.mul(I64(r), src_stride)).read() for r in range(LANES)]
    for bit in 1, 2, 4, 8:
        low = [lane - bit + LANES if lane & bit else lane for lane in range(LANES)]
        high = [lane + LANES if lane & bit else lane + bit for lane in range(LANES)]
        rows = [shuffle(rows[r & ~bit], rows[r | bit], high if r & bit else low) for r in range(LANES)]
    for r, row in enumerate(rows):
        (dst + builder.mul(I64(r), dst_stride)).write(row)


@intrinsic
def transpose(typing_context: Any, dst: Any, dst_stride: Any, src: Any, src_stride: Any) -> Any:
    """16 rows of 16 words."""
    return types.none(dst, dst_stride, src, src_stride), lowering(_transpose)
