"""Calls compiled kernels from compiled code, whatever their number of arguments.

On x86-64 and AArch64, integers and floats take their registers independently and the caller clears the stack. So one
call that passes the most that any kernel takes of each suits them all, and nothing is compiled for each kernel.
A record, which is a NamedTuple of numbers, is passed as its fields.
"""

import array
import functools
import platform
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.vectors import F64, I8, I32, I64
from crossrank.toolchain.numba_private import Dispatcher, address_of, cgutils, return_type
from crossrank.toolchain.records import flatten

_MAX_INTEGERS, _MAX_FLOATS = 40, 8
# A call's description: the function's address, then its integers, then its floats.
_WORDS = 1 + _MAX_INTEGERS + _MAX_FLOATS
_LAYOUT = struct.Struct(f"{1 + _MAX_INTEGERS}q{_MAX_FLOATS}d")
_RETURNED, _RETURNED_NONE = 0, -2  # any other code from a compiled function means that it raised

_addresses: dict[tuple[Any, ...], int] = {}


def can_call(function: object, arguments: Sequence[Any]) -> bool:
    """Whether `function` is compiled for these numbers and records of them, and returns an integer or nothing."""
    if not isinstance(function, Dispatcher) or platform.machine() not in ("x86_64", "aarch64"):
        return False
    numbers = flatten(arguments)
    if not all(type(number) is float or type(number) in (int, bool) and abs(number) < 2**63 for number in numbers):
        return False
    num_floats = sum(type(number) is float for number in numbers)
    if num_floats > _MAX_FLOATS or len(numbers) - num_floats > _MAX_INTEGERS:
        return False
    result = return_type(function, tuple(map(numba.typeof, arguments)))
    return result is not None and types.unliteral(result) in (types.none, types.int64)


def describe(function: Any, arguments: Sequence[Any]) -> "array.array[int]":
    numbers = flatten(arguments)
    if (key := (function, *map(type, arguments), *map(type, numbers))) not in _addresses:
        _addresses[key] = address_of(function, tuple(map(numba.typeof, arguments)))
    integers = [number for number in numbers if type(number) is not float]
    floats = [number for number in numbers if type(number) is float]
    integers += [0] * (_MAX_INTEGERS - len(integers))
    floats += [0.0] * (_MAX_FLOATS - len(floats))
    return array.array("q", _LAYOUT.pack(_addresses[key], *integers, *floats))


def _emit_call(builder: Any, description: Any, result: Any, exception: Any, first: Any = None) -> Any:
    """Numba's convention: the places for the result and for an exception come first, and the call returns a code."""

    def word(index: int, type: Any) -> Any:
        return builder.load(builder.inttoptr(builder.add(description, I64(8 * index)), type.as_pointer()))

    operands = [word(index, I64 if index <= _MAX_INTEGERS else F64) for index in range(1, _WORDS)]
    operands = [result, exception, operands[0] if first is None else first, *operands[1:]]
    signature = ir.FunctionType(I32, [operand.type for operand in operands])
    return builder.call(builder.inttoptr(word(0, I64), signature.as_pointer()), operands)


@intrinsic
def _call(typing_context: Any, description: Any) -> Any:
    """The call's result, with 0 for None. What it raises, the caller raises."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        result = cgutils.alloca_once_value(builder, I64(0))
        code = _emit_call(builder, arguments[0], result, builder.function.args[1])
        raised = builder.and_(*(builder.icmp_signed("!=", code, I32(each)) for each in (_RETURNED, _RETURNED_NONE)))
        with builder.if_then(raised, likely=False):
            builder.ret(code)
        return builder.load(result)

    return types.int64(types.int64), lower


@intrinsic
def _store(typing_context: Any, address: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], I64.as_pointer()))
        return context.get_dummy_value()

    return types.none(types.int64, types.int64), lower


@jit
def _run(description: int) -> None:
    _call(description)


def bound(function: Any, *arguments: Any) -> Callable[[], None]:
    """A call that `can_call` admits, with its arguments unboxed once: each costs 40 ns."""
    description = describe(function, arguments)
    call = functools.partial(_run_entry(), description.buffer_info()[0])
    vars(call)["description"] = description
    return call


@functools.cache
def _run_entry() -> Any:
    return _run.compile("int64,")


@jit
def run_until_status(descriptions: int, start: int, end: int, status_address: int) -> int:
    """Make calls in order. Returns the index of the first with a status other than 0, or `end`."""
    for index in range(start, end):
        status = _call(descriptions + index * _WORDS * 8)
        if status:
            _store(status_address, status)
            return index
    return end


def _define_member(module: Any) -> Any:
    """What each thread of the team runs, given [description, parts claimed]: parts, until none is left."""
    member = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), "team_member")
    member.linkage = "internal"
    entry, claim, work, done = (member.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    description, unused = builder.load(member.args[0]), builder.alloca(I64)
    num_parts = builder.load(builder.inttoptr(builder.add(description, I64(16)), I64.as_pointer()))
    builder.branch(claim)
    with builder.goto_block(claim):
        part = builder.atomic_rmw("add", builder.gep(member.args[0], [I32(1)]), I64(1), "monotonic")
        builder.cbranch(builder.icmp_signed("<", part, num_parts), work, done)
    with builder.goto_block(work):
        _emit_call(builder, description, unused, unused, part)
        builder.branch(claim)
    with builder.goto_block(done):
        builder.ret_void()
    return member


@intrinsic
def _start_team(typing_context: Any, start_team: Any, num_threads: Any, description: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start_team, num_threads, description = arguments
        shared = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [description, I64(0)]))
        pointers = [builder.bitcast(value, I8.as_pointer()) for value in (_define_member(builder.module), shared)]
        type = ir.FunctionType(ir.VoidType(), [I8.as_pointer(), I8.as_pointer(), I32, I32])
        builder.call(
            builder.inttoptr(start_team, type.as_pointer()), [*pointers, builder.trunc(num_threads, I32), I32(0)]
        )
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64), lower


@jit
def run_parts(start_team: int, num_threads: int, description: int) -> None:
    """`start_team` is the address of GOMP_parallel, and the described call starts with `part, num_parts`."""
    _start_team(start_team, num_threads, description)
