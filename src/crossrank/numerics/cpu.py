"""The reduction rule on the CPU: one small vectorised function for each rule, called through its address."""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from crossrank.numerics import codecs
from crossrank.numerics.formats import FLOAT16, MAX_SOURCES, Rule
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.vectors import F32, F64, I8, I64, Vector
from crossrank.toolchain.numba_private import C_CALLABLE, address_of, cgutils

_SHORT_LANES = 16
_SIGNATURE = types.void(*[types.int64] * 5)


@functools.cache
def fold_address(rule: Rule) -> int:
    """The address of `void fold(int64 dst, int64 srcs, int64 num_srcs, int64 count, int64 divisor)`.

    `srcs` points at 1 to 64 int64 addresses, each of `count` elements at any alignment. `dst` may equal any of them
    when the two formats have one size. Only `avg` reads `divisor`.
    """
    return address_of(_define(rule), _SIGNATURE.args, as_c_function=True)


@functools.cache
def _define(rule: Rule) -> Any:
    @intrinsic
    def emit(typing_context: Any, dst: Any, srcs: Any, num_srcs: Any, count: Any, divisor: Any) -> Any:
        return _SIGNATURE, lambda context, builder, signature, arguments: _emit_fold(builder, rule, *arguments)

    @jit(variant=rule.code, **C_CALLABLE)
    def fold(dst: int, srcs: int, num_srcs: int, count: int, divisor: int) -> None:
        emit(dst, srcs, num_srcs, count, divisor)

    return fold


def _emit_fold(builder: Any, rule: Rule, dst: Any, srcs: Any, num_srcs: Any, count: Any, divisor: Any) -> None:
    """Long blocks and then short ones in place, and the rest through copies on the stack, as one more short block."""
    whole, lanes = I64(0), _SHORT_LANES
    for length in sorted({_lanes(rule), lanes}, reverse=True):
        fold_blocks = _define_fold_blocks(builder.module, rule, length)
        rest = builder.urem(count, I64(length))
        first, whole = whole, builder.sub(count, rest)
        builder.call(fold_blocks, [dst, srcs, num_srcs, first, whole, divisor])
    with builder.if_then(builder.icmp_signed("!=", rest, I64(0))):
        block_bytes = lanes * max(rule.src.itemsize, rule.dst.itemsize)
        blocks = _stack(builder, MAX_SOURCES * block_bytes)
        table = _stack(builder, MAX_SOURCES * 8)
        with cgutils.for_range(builder, num_srcs) as source:
            block = _advance(builder, blocks, source.index, block_bytes)
            src = _advance(builder, builder.load(_entry(builder, srcs, source.index)), whole, rule.src.itemsize)
            _copy(builder, block, src, rest, rule.src.itemsize)
            builder.store(block, _entry(builder, table, source.index))
        builder.call(fold_blocks, [blocks, table, num_srcs, I64(0), I64(lanes), divisor])
        _copy(builder, _advance(builder, dst, whole, rule.dst.itemsize), blocks, rest, rule.dst.itemsize)


def _define_fold_blocks(module: Any, rule: Rule, lanes: int) -> Any:
    """The fold of the elements from `first` to `end`, which are whole blocks of `lanes`."""
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 6), f"fold_blocks_of_{lanes}")
    function.linkage = "internal"
    # Unrolling these wide loops gains no speed and takes several times as long to compile.
    function.attributes.add("noinline")
    function.attributes.add("optsize")
    dst, srcs, num_srcs, first, end, divisor = function.args
    builder = ir.IRBuilder(function.append_basic_block())
    # A power of two commutes with every step but a product, a change of format and float16's narrow range.
    scaled = rule.op == "prod" or rule.accum is FLOAT16 or rule.src is not rule.dst

    def rounded(values: Vector) -> Vector:
        return codecs.round_to(values, rule.accum, scaled=scaled)

    def read(source: Any, start: Any) -> Vector:
        address = _advance(builder, builder.load(_entry(builder, srcs, source)), start, rule.src.itemsize)
        values = codecs.load(builder, address, rule.src, lanes, scaled=scaled)
        is_exact = rule.accum is rule.src or rule.src.is_fp8 and rule.accum is FLOAT16
        return values if is_exact else rounded(values)

    with cgutils.for_range_slice(builder, first, end, I64(lanes)) as (start, _):
        variable = cgutils.alloca_once_value(builder, read(I64(0), start).value)
        with cgutils.for_range(builder, num_srcs, start=I64(1)) as source:
            acc = _combine(Vector(builder, builder.load(variable)), read(source.index, start), rule)
            builder.store(rounded(acc).value, variable)
        acc = Vector(builder, builder.load(variable))
        if rule.op == "avg":
            acc = rounded(_divide(acc, divisor, rule))
        codecs.encode(acc, rule.dst, scaled=scaled).store(_advance(builder, dst, start, rule.dst.itemsize))
    builder.ret_void()
    return function


def _combine(acc: Vector, values: Vector, rule: Rule) -> Vector:
    if rule.step == "sum":
        return acc + values
    if rule.step == "prod":
        return acc * values
    if bitwise := {"band": "and_", "bor": "or_", "bxor": "xor"}.get(rule.step):
        return acc.binary(bitwise, values)
    if acc.is_float:
        # These propagate NaN, and order -0 before +0.
        return acc.call("minimum" if rule.step == "min" else "maximum", values)
    return acc.call(("s" if rule.accum.dtype.is_signed else "u") + rule.step, values)


def _divide(acc: Vector, divisor: Any, rule: Rule) -> Vector:
    builder = acc.builder
    if acc.is_float:
        return acc.binary("fdiv", builder.sitofp(divisor, acc.element))
    if acc.element == I64:
        return acc.binary("sdiv", divisor)
    # Processors have no vector integer division, and a float with this much to spare truncates to the same quotient.
    wide = acc.cast("sitofp" if rule.accum.dtype.is_signed else "uitofp", F32 if acc.element == I8 else F64)
    quotient = wide.binary("fdiv", builder.sitofp(divisor, wide.element))
    return quotient.cast("fptosi" if rule.accum.dtype.is_signed else "fptoui", acc.element)


def _lanes(rule: Rule) -> int:
    """Elements in a block: enough to hide the loop over sources, few enough to stay in registers."""
    return 16 if rule.accum.itemsize == 8 else 64


def _stack(builder: Any, num_bytes: int) -> Any:
    """Uninitialised. `cgutils.alloca_once` would clear it, with a store that takes LLVM seconds to compile."""
    with builder.goto_entry_block():
        memory = builder.alloca(ir.ArrayType(I8, num_bytes))
    memory.align = 64
    return builder.ptrtoint(memory, I64)


def _advance(builder: Any, address: Any, count: Any, itemsize: int) -> Any:
    return builder.add(address, builder.mul(count, I64(itemsize)))


def _entry(builder: Any, table: Any, index: Any) -> Any:
    return builder.inttoptr(_advance(builder, table, index, 8), I64.as_pointer())


def _copy(builder: Any, dst: Any, src: Any, count: Any, itemsize: int) -> None:
    pointer = I8.as_pointer()
    cgutils.raw_memcpy(builder, builder.inttoptr(dst, pointer), builder.inttoptr(src, pointer), count, itemsize)
