"""Prepares a product's activations once: as float32, or rounded to bytes with a scale for each chunk of 32.

A rounded chunk is its float32 scale, then an int32, the sum of its numbers times a factor, and then the 32 numbers,
as `dots.operands` has the codes.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from crossrank.kernels.cpu.groups import Groups, group_rows
from crossrank.kernels.cpu.rows import Rows, row_at, share
from crossrank.numerics.pointers import float32s, load, lowering, store_all
from crossrank.numerics.quantized import CHUNK
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES, fold_halves, lanes_type, shuffle
from crossrank.toolchain.cpu.vectors import F32, I8, I16, I32, I64, Vector

SCALE, TERM, NUMBERS = 0, 4, 8  # where they lie in a rounded chunk
_ROUNDER = 1.5 * 2**23  # adding it rounds to an integer, and leaves that in the low bits


class Staged(NamedTuple):
    address: int
    pitch: int  # bytes from row to row
    group_pitch: int


@register_jitable
def chunk_bytes(number_bytes: int) -> int:
    return CHUNK * number_bytes + NUMBERS * (number_bytes < 4)


def stage(x: Rows, groups: Groups, num_experts: int, depth: int, number_bytes: int, factor: int) -> Staged:
    """The rows that are in use. Numbers of 4 bytes aren't rounded."""
    pitch = -(-depth // CHUNK) * chunk_bytes(number_bytes)
    pitch = pitch + -pitch % 64 | 64  # an odd number of lines, so that rows don't share the cache's sets
    num_rows = groups.num_rows * (num_experts if groups.padded else 1)
    staged = Staged(tape.scratch("staged rows", num_rows * pitch), pitch, groups.padded * groups.num_rows * pitch)
    numbers = num_experts, depth, number_bytes, factor
    threads.run(_stage, threads.num_parts(num_rows * depth), x, staged, groups, *numbers)
    return staged


@jit
def _stage(
    part: int, num_parts: int, xs: Rows, staged: Staged, groups: Groups, num_experts: int, depth: int,
    number_bytes: int, factor: int,
) -> None:  # fmt: skip
    position = 0
    for expert in range(num_experts):
        start, end, position = group_rows(groups, expert, position)
        low, high = share(end - start, part, num_parts)
        for row in range(start + low, start + high):
            x, address = row_at(xs, expert, row), staged.address + expert * staged.group_pitch + row * staged.pitch
            for i in range(0, depth, CHUNK):
                first, second = load(x, i, depth), load(x, i + LANES, depth)
                if number_bytes < 4:
                    _put_rounded(address + i // CHUNK * chunk_bytes(number_bytes), first, second, number_bytes, factor)
                else:
                    store_all(float32s(address), i, first)
                    store_all(float32s(address), i + LANES, second)


@intrinsic
def _put_rounded(typing_context: Any, address: Any, first: Any, second: Any, number_bytes: Any, factor: Any) -> Any:
    def emit(address: Any, first: Vector, second: Vector, number_bytes: Any, factor: Any) -> None:
        builder, values = first.builder, shuffle(first, second, list(range(CHUNK)))
        # Compared as integers, a NaN is the largest magnitude, so it reaches the scale.
        magnitudes = (values.bitcast(I32) & 0x7FFFFFFF).call("umax", 1 << 27)
        largest = fold_halves(magnitudes, lambda a, b: a.call("umax", b), 1).bitcast(F32)
        inverse = largest.splat(127.0).binary("fdiv", largest)
        numbers = (values * shuffle(inverse, inverse, [0] * CHUNK) + _ROUNDER).bitcast(I32) - 0x4B400000
        with builder.if_else(builder.icmp_signed("==", number_bytes, I64(1))) as (narrow, wide):
            with narrow:
                numbers.trunc(I8).store(builder.add(address, I64(NUMBERS)))
            with wide:
                order = [quad + i for quad in range(0, CHUNK, 4) for i in (0, 2, 1, 3)]
                shuffle(numbers, numbers, order).trunc(I16).store(builder.add(address, I64(NUMBERS)))
        (largest * (1 / 127)).store(builder.add(address, I64(SCALE)))
        total = fold_halves(numbers, lambda a, b: a + b, 1)
        (total * total.splat(builder.trunc(factor, ir.IntType(32)))).store(builder.add(address, I64(TERM)))

    return types.none(address, lanes_type, lanes_type, number_bytes, factor), lowering(emit)
