"""The product of a few tokens with each sum taken along the depth in order, as the tile for many tokens takes it.

That puts weight rows in the lanes, so the weight is transposed in registers as it streams by, 16 words at a time.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from crossrank.kernels.cpu import mixed
from crossrank.kernels.cpu.tiles import multiply_add, transposed
from crossrank.numerics.pointers import Place, procedure
from crossrank.toolchain.cpu.loops import Carried, over_vectors, steps
from crossrank.toolchain.cpu.simd import HAS_BF16_DOT, LANES, shuffle
from crossrank.toolchain.cpu.vectors import F32, I32, I64, Vector


def _mixed_columns(rows: list[Place]) -> Iterator[Vector]:
    """Of bfloat16 rows, for registers of 8 lanes. Words are transposed, and widened only as each column is used."""
    halves = zip(_transposed_words(rows[:8]), _transposed_words(rows[8:]), strict=True)
    words = [shuffle(low, high, list(range(LANES))).bitcast(I32) for low, high in halves]
    return ((word & -0x10000 if odd else word << 16).bitcast(F32) for odd in (False, True) for word in words)


def _transposed_words(rows: list[Place]) -> Iterator[Vector]:
    """8 by 8. The loads do the only step that crosses a register's halves."""
    for first in 0, 4:
        quarters = [(row.words() + first).read(4) for row in rows]
        a, b, c, d = (shuffle(quarters[r], quarters[r + 4], list(range(8))) for r in range(4))
        for lanes in [0, 8, 1, 9, 4, 12, 5, 13], [2, 10, 3, 11, 6, 14, 7, 15]:
            upper, lower = shuffle(a, b, lanes), shuffle(c, d, lanes)
            yield from (shuffle(upper, lower, [n + i for n in (0, 1, 8, 9, 4, 5, 12, 13)]) for i in (0, 2))


def _adding(paired: bool) -> Any:
    """`(sums, rows, stride, last_row, x, pitch, first, end, count, ahead)`

    For t < count, the lanes at sums[32t] gain the products of 16 rows with token t of x, over the words from
    `first` to `end`. x is as `tiles.dots` takes it. As much as is read is prefetched from `ahead` on.
    """

    def emit(sums: Place, rows: Place, stride: Any, last_row: Any, x: Place, pitch: Any, *rest: Any) -> None:
        (first, end, count, ahead), builder = rest, sums.builder
        numbers = [builder.select(builder.icmp_signed("<", last_row, I64(r)), last_row, I64(r)) for r in range(LANES)]
        starts = [rows + builder.mul(number, stride) for number in numbers]

        def add_products(total: Vector, columns: Iterable[Vector], words: Place) -> Vector:
            for index, column in enumerate(columns):
                word = (words + index).read(1)
                total = multiply_add(shuffle(word, word, [0] * LANES), column, total, paired)
            return total

        def sweep(like: Place) -> None:
            def columns_at(k: Any, rest: Any) -> Iterable[Vector]:
                for line in range(0, LANES * LANES, 64 // like.known.itemsize):
                    (Place(builder, ahead.start, like.kind, like.format) + builder.mul(k, I64(LANES)) + line).prefetch()
                places = [Place(builder, start.start, like.kind, like.format) + k for start in starts]
                if rest is None and mixed.is_mixed(like):
                    return _mixed_columns(places)
                return transposed([mixed.read(place, rest) for place in places])

            def step_of_one(offset: Any, rest: Any) -> None:
                k = builder.add(first, offset)
                total.set(add_products(total.get(), columns_at(k, rest), x + k))

            def step(offset: Any, rest: Any) -> None:
                columns = list(columns_at(k := builder.add(first, offset), rest))
                with steps(builder, count, 1) as token:
                    place = sums + builder.mul(token, I64(2 * LANES))
                    place.write(add_products(place.read(), columns, x + builder.mul(token, pitch) + k))

            size = builder.sub(end, first)
            size = builder.and_(size, I64(-LANES)) if paired else size
            with builder.if_else(builder.icmp_signed("==", count, I64(1))) as (one, several):
                with one:  # neither the sum nor the columns then pass through memory
                    total = Carried(sums.read())
                    over_vectors(builder, size, step_of_one)
                    sums.write(total.get())
                with several:
                    over_vectors(builder, size, step)

        (rows.words() if paired else rows).resolved(sweep)

    return procedure(emit)


add = _adding(paired=False)
add_pairs = _adding(paired=HAS_BF16_DOT)
