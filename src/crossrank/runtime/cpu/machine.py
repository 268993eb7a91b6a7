"""Ordered memory access, libc and calls into Python, for Numba. Addresses and words are int64."""

import platform
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crossrank.toolchain.numba_private import cgutils

_I64, _I32, _I8 = ir.IntType(64), ir.IntType(32), ir.IntType(8)
_X86 = platform.machine() == "x86_64"

SYS_FUTEX, SYS_SCHED_YIELD, SYS_PPOLL = (202, 24, 271) if _X86 else (98, 124, 73)


def _operation(num_arguments: int, returns: bool = False) -> Any:
    """Makes an intrinsic on int64 values from a function that takes an IR builder and those values."""

    def define(build: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            result = build(builder, *arguments)
            return result if returns else context.get_dummy_value()

        typed = (types.int64 if returns else types.void)(*[types.int64] * num_arguments), generate
        typers = (
            lambda _: typed,
            lambda _, a: typed,
            lambda _, a, b: typed,
            lambda _, a, b, c: typed,
            lambda _, a, b, c, d: typed,
        )
        return intrinsic(typers[num_arguments])

    return define


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


@_operation(1, returns=True)
def load(builder: Any, address: Any) -> Any:
    return builder.load(_word(builder, address), align=1)


@_operation(2)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, _word(builder, address), align=1)


@_operation(1, returns=True)
def load_acquire(builder: Any, address: Any) -> Any:
    return builder.load_atomic(_word(builder, address), "acquire", 8)


@_operation(2)
def store_release(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _word(builder, address), "release", 8)


@_operation(2)
def store_relaxed(builder: Any, address: Any, value: Any) -> None:
    builder.store_atomic(value, _word(builder, address), "monotonic", 8)


@_operation(2)
def add_local(builder: Any, address: Any, value: Any) -> None:
    """For a word that several threads of one rank write. It is also a full fence."""
    builder.atomic_rmw("add", _word(builder, address), value, "seq_cst")
    if not _X86:
        builder.fence("seq_cst")


@_operation(0)
def fence(builder: Any) -> None:
    builder.fence("seq_cst")


@_operation(0)
def pause(builder: Any) -> None:
    if _X86:
        _call(builder, "llvm.x86.sse2.pause", ir.VoidType())
    else:
        _call(builder, "llvm.aarch64.hint", ir.VoidType(), _I32(1))  # yield


@_operation(3)
def copy(builder: Any, dst: Any, src: Any, nbytes: Any) -> None:
    pointers = (builder.inttoptr(address, _I8.as_pointer()) for address in (dst, src))
    cgutils.raw_memmove(builder, *pointers, nbytes, 1)


@_operation(2)
def clear(builder: Any, dst: Any, nbytes: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(dst, _I8.as_pointer()), nbytes, 0)


@_operation(0, returns=True)
def stack_words(builder: Any) -> Any:
    """The address of 64 words that last as long as the calling function."""
    return builder.ptrtoint(cgutils.alloca_once(builder, _I64, size=64), _I64)


@_operation(0, returns=True)
def clock_ns(builder: Any) -> Any:
    time = cgutils.alloca_once(builder, _I64, size=2)
    _call(builder, "clock_gettime", _I32, _I32(1), time)  # CLOCK_MONOTONIC
    seconds, nanoseconds = (builder.load(builder.gep(time, [_I32(field)])) for field in (0, 1))
    return builder.add(builder.mul(seconds, _I64(10**9)), nanoseconds)


def _words_of(context: Any, builder: Any, values: Any, tuple_type: Any) -> list[Any]:
    pairs = zip(cgutils.unpack_tuple(builder, values), tuple_type, strict=True)
    return [context.cast(builder, value, kind, types.int64) for value, kind in pairs]


@intrinsic
def syscall(typing: Any, arguments: Any) -> Any:
    """`syscall((number, ...))`. Declaring libc's symbol in LLVM, unlike ctypes, leaves a function cacheable."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function_type = ir.FunctionType(_I64, [_I64], var_arg=True)
        function = cgutils.get_or_insert_function(builder.module, function_type, "syscall")
        return builder.call(function, _words_of(context, builder, values[0], arguments))

    return types.int64(arguments), generate


@intrinsic
def call_address(typing: Any, address: Any, arguments: Any) -> Any:
    """Call a C function that takes a tuple's integers and returns nothing."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = _words_of(context, builder, values[1], arguments)
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [_I64] * len(words)).as_pointer()), words
        )
        return context.get_dummy_value()

    return types.void(types.int64, arguments), generate


@intrinsic
def call_python(typing: Any, function_id: Any, arguments: Any) -> Any:
    """Call a Python object, given by its `id`, with a tuple's integers. On False, `propagate()` must follow."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        python = context.get_python_api(builder)
        state = python.gil_ensure()
        numbers = [python.long_from_longlong(word) for word in _words_of(context, builder, values[1], arguments)]
        result = python.call_function_objargs(builder.inttoptr(values[0], python.pyobj), numbers)
        for reference in (*numbers, result):
            python.decref(reference)
        python.gil_release(state)
        return cgutils.is_not_null(builder, result)

    return types.boolean(types.int64, arguments), generate


@intrinsic
def propagate(typing: Any) -> Any:
    """Leave every compiled caller with the Python exception that is set."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        context.call_conv.return_exc(builder)
        builder.position_at_end(builder.append_basic_block("unreachable"))
        return context.get_dummy_value()

    return types.void(), generate
