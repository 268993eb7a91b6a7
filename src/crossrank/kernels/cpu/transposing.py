"""The product of a few tokens with each sum taken along the depth in order, as the tile for many tokens takes it.

That puts weight rows in the lanes, so the weight is transposed in registers as it streams by, 16 words at a time.
"""

from typing import Any

from crossrank.kernels.cpu import mixed
from crossrank.kernels.cpu.tiles import multiply_add, transposed
from crossrank.numerics.pointers import Place, procedure
from crossrank.toolchain.cpu.loops import over_vectors, steps
from crossrank.toolchain.cpu.simd import HAS_BF16_DOT, LANES, shuffle
from crossrank.toolchain.cpu.vectors import I64


def _adding(paired: bool) -> Any:
    """`(sums, rows, stride, last_row, x, pitch, first, end, count, ahead)`

    For t < count, the lanes at sums[32t] gain the products of 16 rows with token t of x, over the words from
    `first` to `end`. x is as `tiles.dots` takes it. As much as is read is prefetched from `ahead` on.
    """

    def emit(sums: Place, rows: Place, stride: Any, last_row: Any, x: Place, pitch: Any, *rest: Any) -> None:
        (first, end, count, ahead), builder = rest, sums.builder
        numbers = [builder.select(builder.icmp_signed("<", last_row, I64(r)), last_row, I64(r)) for r in range(LANES)]
        starts = [rows + builder.mul(number, stride) for number in numbers]

        def sweep(like: Place) -> None:
            def step(offset: Any, rest: Any) -> None:
                k = builder.add(first, offset)
                places = [Place(builder, start.start, like.kind, like.format) + k for start in starts]
                columns = transposed([mixed.read(place, rest) for place in places])
                for line in range(0, LANES * LANES, 64 // like.known.itemsize):
                    (Place(builder, ahead.start, like.kind, like.format) + builder.mul(k, I64(LANES)) + line).prefetch()
                with steps(builder, count, 1) as token:
                    place, words = sums + builder.mul(token, I64(2 * LANES)), x + builder.mul(token, pitch) + k
                    total = place.read()
                    for index, column in enumerate(columns):
                        word = (words + index).read(1)
                        total = multiply_add(shuffle(word, word, [0] * LANES), column, total, paired)
                    place.write(total)

            size = builder.sub(end, first)
            over_vectors(builder, builder.and_(size, I64(-LANES)) if paired else size, step)

        (rows.words() if paired else rows).resolved(sweep)

    return procedure(emit)


add = _adding(paired=False)
add_pairs = _adding(paired=HAS_BF16_DOT)
