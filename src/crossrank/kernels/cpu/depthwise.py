"""A block of the product for many tokens, with the depth in the lanes.

Each sum takes the order of `tiles.dots`: a register's lanes run along the depth, and are then folded by halves. So a
token's bits don't depend on how many there are. Tokens are packed as [segment][tile][step][TOKENS][16].
"""

import itertools
from typing import Any

from crossrank.kernels.cpu import mixed
from crossrank.kernels.cpu.tiles import BLOCK, Matrix, multiply_add, rows_up_to
from crossrank.numerics.pointers import Place, load_all, procedure, store_all
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.loops import Carried, steps
from crossrank.toolchain.cpu.simd import HAS_AVX512, HAS_BF16_DOT, LANES, REGISTER_LANES, shuffle
from crossrank.toolchain.cpu.vectors import I64, Vector
from crossrank.toolchain.numba_private import cgutils

_ROWS, TOKENS = 4, 6 if HAS_AVX512 else 3  # the sums and a step's operands then fill the registers
SPARE = _ROWS * REGISTER_LANES  # floats for each token
_SEGMENT = 1024  # words at a time, so that the weight's rows stay in the first cache


def _totals(sums: list[Vector]) -> Vector:
    """One lane for each, added as by `sum_of_lanes`. Two at a time share the register that they fold into."""
    width = REGISTER_LANES
    while width := width // 2:
        lanes = range(sums[0].lanes * min(len(sums), 2))
        low, high = ([lane for lane in lanes if lane // width % 2 == side] for side in (0, 1))
        pairs = zip(sums[::2], sums[1::2] or sums, strict=True)
        sums = [shuffle(a, b, low) + shuffle(a, b, high) for a, b in pairs]
    return sums[0]


def _segment_product(paired: bool) -> Any:
    """`(out, kept, a, a_row, last_row, x, count, size, is_first, is_last, ahead, ahead_step)`

    Adds `size` words of the rows at `a` times `count` packed tokens to the sums that are `kept` between segments. The
    last leaves the totals at out[32t]. Every step also prefetches, from `ahead` on and `ahead_step` elements apart.
    """

    def emit(out: Place, kept: Place, a: Place, a_row: Any, last_row: Any, x: Place, *rest: Any) -> None:
        (count, size, is_first, is_last, ahead, ahead_step), builder = rest, out.builder
        rows, cursor = rows_up_to(a, a_row, last_row, _ROWS), cgutils.alloca_once_value(builder, ahead.start)

        def step(tokens: Place, k: Any, sums: list[list[Carried]]) -> None:
            (line := Place(builder, builder.load(cursor), ahead.kind, ahead.format)).prefetch()
            builder.store((line + ahead_step).start, cursor)
            for piece in range(0, LANES, REGISTER_LANES):
                values = [(tokens + (t * LANES + piece)).read(REGISTER_LANES) for t in range(TOKENS)]
                for r, row in enumerate(rows):
                    weight = (row + k + piece).read(REGISTER_LANES)
                    for value, token_sums in zip(values, sums, strict=True):
                        token_sums[r].set(multiply_add(weight, value, token_sums[r].get(), paired))

        with steps(builder, count, TOKENS) as token:
            places = [kept + builder.mul(token, I64(SPARE)) + i * REGISTER_LANES for i in range(TOKENS * _ROWS)]
            sums = [[Carried(kept.read(REGISTER_LANES).splat(0.0)) for _ in rows] for _ in range(TOKENS)]
            with builder.if_then(builder.not_(is_first)):
                for total, place in zip(itertools.chain(*sums), places, strict=True):
                    total.set(place.read(REGISTER_LANES))
            with steps(builder, size, LANES) as k:
                step(x + builder.mul(token, size) + builder.mul(k, I64(TOKENS)), k, sums)
            with builder.if_else(is_last) as (last, more):
                with last:
                    for t, token_sums in enumerate(sums):
                        totals = _totals([total.get() for total in token_sums])
                        (out + builder.mul(token, I64(BLOCK)) + t * BLOCK).write(totals)
                with more:
                    for total, place in zip(itertools.chain(*sums), places, strict=True):
                        place.write(total.get())

    return procedure(emit)


_add, _add_pairs = _segment_product(paired=False), _segment_product(paired=HAS_BF16_DOT)


@jit
def pack(packed: Any, staged: Any, pitch: int, words: int, token: int, count: int) -> None:
    """`token` of `count`, which fill whole tiles, has just been staged."""
    row = staged + token % LANES * pitch
    for start in range(0, words, _SEGMENT):
        size = min(words - start, _SEGMENT)
        place = packed + start * count + token // TOKENS * TOKENS * size + token % TOKENS * LANES
        for k in range(0, size, LANES):
            store_all(place, k * TOKENS, load_all(row, start + k))


@jit
def block(
    results: Any,
    matrix: Matrix,
    column: int,
    packed: Any,
    words: int,
    count: int,
    widened: Any,
    spare: Any,
    paired: int,
) -> None:
    weight, stride, half, height, depth = matrix
    # The rows that come a block later are prefetched evenly over the steps that these rows take.
    step = (_ROWS * LANES * (1 + paired) * TOKENS + count - 1) // count
    for offset in range(0, BLOCK, _ROWS):
        row = column + offset % LANES + offset // LANES * half
        rows, last = weight + row * stride, min(height - row, _ROWS) - 1
        if last < 0:
            continue
        for start in range(0, max(words, 1), _SEGMENT):
            size, first = min(words - start, _SEGMENT), start * (1 + paired)
            out, x, ahead = results + offset, packed + start * count, rows + LANES * stride + first * _ROWS
            is_first, is_last = start == 0, start + size == words
            if paired:
                _add_pairs(out, spare, rows + first, stride, last, x, count, size, is_first, is_last, ahead, step)
            else:
                for r in range(last + 1):
                    mixed.widen(widened + r * (size + LANES), rows + r * stride + start, min(depth - start, size))
                _add(out, spare, widened, size + LANES, last, x, count, size, is_first, is_last, ahead, step)
