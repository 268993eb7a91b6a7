"""Two query heads' products with cached places, which are read where they are and converted once for both.

`offsets` holds the places' offsets from a KV head's pointer. For every 16 elements that a product reads, it prefetches
`ahead_step` more from `ahead` on: memory delivers lines that are asked for in order nearly twice as fast as others.

Queries and sums are float32 rows padded with zeros to a multiple of STEP. Their lanes are `mixed`, except those of the
queries of `score_in_order`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numba import types
from numba.extending import intrinsic

from crossrank.kernels.cpu import mixed
from crossrank.numerics.formats import BFLOAT16
from crossrank.numerics.pointers import Place, lowering
from crossrank.toolchain.cpu.loops import Carried, over_vectors, steps
from crossrank.toolchain.cpu.simd import FLOATS, LANES, fold_halves, registers, shuffle
from crossrank.toolchain.cpu.vectors import F32, I32, I64, Vector

STEP = 2 * LANES  # a cache line of bfloat16
KEYS_AT_ONCE = 4


def _read_step(row: Place, count: Any) -> list[Vector]:
    rest = None if count is None else row.builder.sub(count, I64(LANES))
    return [mixed.read(row, count), mixed.read(row + LANES, rest)]


def _prefetch_step(cache: Place, ahead: Place, ahead_step: Any, i: Any, num_rows: int, j: Any) -> None:
    """As much as the step at element i of row j reads."""
    builder, ahead = cache.builder, Place(cache.builder, ahead.start, cache.kind, cache.format)
    before = builder.add(builder.mul(builder.lshr(i, I64(4)), I64(num_rows)), builder.shl(j, I64(1)))
    for line in range(cache.known.itemsize // 2):
        (ahead + builder.mul(builder.add(before, I64(line)), ahead_step)).prefetch()


def _over_steps(cache: Place, size: Any, emit: Callable[[Place, Any, Any], None]) -> None:
    """`emit(cache, i, count)` as in `over_vectors`, for a cache whose dtype is known."""
    cache.resolved(lambda known: over_vectors(cache.builder, size, functools.partial(emit, known), STEP))


def _deal(a: Vector, b: Vector, unit: int) -> tuple[Vector, Vector]:
    """Each 4 units of lanes become a's even units and then b's, and in the second result their odd ones."""
    starts = [start + side for start in range(0, a.lanes, 4 * unit) for side in (0, a.lanes)]
    evens = [start + first + lane for start in starts for first in (0, 2 * unit) for lane in range(unit)]
    return shuffle(a, b, evens), shuffle(a, b, [lane + unit for lane in evens])


def _add_neighbours(a: Vector, b: Vector) -> Vector:
    """Each 4 lanes become a's two sums of neighbours and then b's, so that nothing leaves its 128 bits."""
    evens, odds = _deal(a, b, 1)
    return evens + odds


def _four_totals(sums: list[Vector]) -> Vector:
    return fold_halves(_add_neighbours(_add_neighbours(*sums[:2]), _add_neighbours(*sums[2:])), operator.add, 4)


def _score_keys(
    scores: Place, queries: Place, pitch: Any, keys: Place, offsets: Place, size: Any, ahead: Place, ahead_step: Any
) -> None:
    zero = registers(Vector(scores.builder, FLOATS(None)))[0]
    sums = [[Carried(zero) for _ in range(KEYS_AT_ONCE)] for _ in range(2)]
    places = [offsets.element(I64(j)) for j in range(KEYS_AT_ONCE)]

    def add(keys: Place, i: Any, count: Any) -> None:
        for j in range(KEYS_AT_ONCE):
            _prefetch_step(keys, ahead, ahead_step, i, KEYS_AT_ONCE, I64(j))
        rows = [_read_step(keys + offset + i, count) for offset in places]
        for half in range(2):
            heads = [registers((query + i + half * LANES).read()) for query in (queries, queries + pitch)]
            for j, row in enumerate(rows):
                for query, totals in zip(heads, sums, strict=True):
                    for key_part, query_part in zip(registers(row[half]), query, strict=True):
                        totals[j].set(key_part.call("fmuladd", query_part, totals[j].get()))

    _over_steps(keys, size, add)
    for head, totals in enumerate(sums):
        (scores + head * LANES).write(_four_totals([total.get() for total in totals]))


@intrinsic
def score_keys(
    typing_context: Any, scores: Any, queries: Any, pitch: Any, keys: Any, offsets: Any, size: Any,
    ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    """scores[16h + j] ← the query at queries[h · pitch] times key j, for h < 2 and j < KEYS_AT_ONCE."""
    return types.none(scores, queries, pitch, keys, offsets, size, ahead, ahead_step), lowering(_score_keys)


def _transpose_four(rows: Sequence[Vector], unit: int) -> list[Vector]:
    evens, odds = zip(_deal(rows[0], rows[1], unit), _deal(rows[2], rows[3], unit), strict=True)
    (first, third), (second, fourth) = _deal(evens[0], evens[1], unit), _deal(odds[0], odds[1], unit)
    return [first, second, third, fourth]


def _columns(rows: list[Vector]) -> list[Vector]:
    """Of 16 rows, in registers, by shuffles that need no table of lanes."""
    quads = [_transpose_four(rows[first : first + 4], 1) for first in range(0, LANES, 4)]
    spread = [_transpose_four(alike, 4) for alike in zip(*quads, strict=True)]
    return [spread[i % 4][i // 4] for i in range(LANES)]


def _score_in_order(
    scores: Place, queries: Place, pitch: Any, keys: Place, offsets: Place, size: Any, ahead: Place, ahead_step: Any
) -> None:
    builder = scores.builder
    sums = [Carried(Vector(builder, FLOATS(None))) for _ in range(2)]

    def multiply(column: Vector, i: Any) -> None:
        for query, total in zip((queries, queries + pitch), sums, strict=True):
            total.set(column.call("fmuladd", column.splat(query.element(i)), total.get()))

    def add_words(keys: Place, i: Any) -> None:
        """Two bfloat16 are transposed as one word."""
        rows = [(keys + i + offsets.element(I64(j))).words().read() for j in range(LANES)]
        for j, column in enumerate(_columns(rows)):
            _prefetch_step(keys, ahead, ahead_step, i, LANES, I64(j))
            multiply((column.bitcast(I32) << 16).bitcast(F32), builder.add(i, I64(2 * j)))
            multiply((column.bitcast(I32) & -0x10000).bitcast(F32), builder.add(i, I64(2 * j + 1)))

    def add(keys: Place, first: Any, offset: Any, count: Any) -> None:
        i = builder.add(first, offset)
        rows = [(keys + i + offsets.element(I64(j))).read(count=count) for j in range(LANES)]
        for j, column in enumerate(_columns(rows)):
            if j % 2 == 0:
                _prefetch_step(keys, ahead, ahead_step, i, LANES, I64(j // 2))
            multiply(column, builder.add(i, I64(j)))

    def sweep(keys: Place) -> None:
        first = I64(0)
        if keys.known is BFLOAT16:
            first = builder.and_(size, I64(-STEP))
            with steps(builder, first, STEP) as i:
                add_words(keys, i)
        over_vectors(builder, builder.sub(size, first), functools.partial(add, keys, first))

    keys.resolved(sweep)
    for head, total in enumerate(sums):
        (scores + head * LANES).write(total.get())


@intrinsic
def score_in_order(
    typing_context: Any, scores: Any, queries: Any, pitch: Any, keys: Any, offsets: Any, size: Any,
    ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    """`score_keys` for j < 16. The keys are transposed into lanes, so that a score adds its terms as prefill does."""
    return types.none(scores, queries, pitch, keys, offsets, size, ahead, ahead_step), lowering(_score_in_order)


def _add_values(
    sums: Place, pitch: Any, weights: Place, values: Place, offsets: Place, size: Any, ahead: Place, ahead_step: Any
) -> None:
    def add(values: Place, i: Any, count: Any) -> None:
        places = [[head + i + half * LANES for half in range(2)] for head in (sums, sums + pitch)]
        carried = [[Carried(place.read()) for place in head] for head in places]
        unrolled = 8 if count is None else 1  # from memory, both 1 and 16 are a sixth slower
        with steps(sums.builder, I64(LANES), unrolled) as first:
            for j in (sums.builder.add(first, I64(offset)) for offset in range(unrolled)):
                _prefetch_step(values, ahead, ahead_step, i, LANES, j)
                row = _read_step(values + i + offsets.element(j), count)
                for head, totals in enumerate(carried):
                    weight = row[0].splat((weights + head * LANES).element(j))
                    for half, total in zip(row, totals, strict=True):
                        total.set(half.call("fmuladd", weight, total.get()))
        for place, total in zip(sum(places, []), sum(carried, []), strict=True):
            place.write(total.get())

    _over_steps(values, size, add)


@intrinsic
def add_values(
    typing_context: Any, sums: Any, pitch: Any, weights: Any, values: Any, offsets: Any, size: Any,
    ahead: Any, ahead_step: Any,
) -> Any:  # fmt: skip
    """The row at sums[h · pitch] gains weights[16h + j] times value j, for h < 2 and j < 16."""
    return types.none(sums, pitch, weights, values, offsets, size, ahead, ahead_step), lowering(_add_values)
