"""Loops for the bodies of Numba intrinsics."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from crossrank.toolchain.cpu.simd import LANES
from crossrank.toolchain.cpu.vectors import I64, Vector
from crossrank.toolchain.numba_private import cgutils


class Carried:
    """A vector that a loop carries in a register."""

    def __init__(self, first: Vector) -> None:
        self._builder, self._slot = first.builder, cgutils.alloca_once_value(first.builder, first.value)

    def get(self) -> Vector:
        return Vector(self._builder, self._builder.load(self._slot))

    def set(self, values: Vector) -> None:
        self._builder.store(values.value, self._slot)


@contextmanager
def steps(builder: Any, end: Any, step: int) -> Iterator[Any]:
    """range(0, end, step), never unrolled: that gains these loops nothing, and makes short ones slow to enter."""
    before, body, after = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.cbranch(builder.icmp_signed(">", end, I64(0)), body, after)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(I64(0), before)
    yield index
    following = builder.add(index, I64(step), flags=["nsw"])
    index.add_incoming(following, builder.block)
    module = builder.module
    hint = module.add_metadata([ir.MetaDataString(module, "llvm.loop.unroll.disable")])
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, hint
    builder.cbranch(builder.icmp_signed("<", following, end), body, after).set_metadata("llvm.loop", loop)
    builder.position_at_end(after)


def over_vectors(builder: Any, size: Any, emit: Callable[[Any, Any], None], lanes: int = LANES) -> None:
    """`emit(i, None)` for each whole vector of a row, then `emit(i, count)` if there is a rest."""
    whole = builder.and_(size, I64(-lanes))
    with steps(builder, whole, lanes) as i:
        emit(i, None)
    with builder.if_then(builder.icmp_signed("<", whole, size), likely=False):
        emit(whole, builder.sub(size, whole))
