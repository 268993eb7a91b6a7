"""Typed pointers for Numba kernels that take raw addresses: `p + n`, `p[i]`, `p[i] = x` and `if p`, all unchecked.

A `floats` pointer learns at run time whether it points at float32, bfloat16 or float16, and always gives float32. So
one compiled kernel serves every dtype, for the price of a well-predicted branch an access.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from crossrank.numerics import codecs
from crossrank.numerics.formats import BFLOAT16, E4M3FN, FLOAT16, FLOAT32, INT32, INT64, Format
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.loops import over_vectors
from crossrank.toolchain.cpu.simd import HAS_AVX512, LANES, as_vector, lanes_type
from crossrank.toolchain.cpu.vectors import I8, I32, I64, Vector
from crossrank.toolchain.numba_private import cgutils

_KINDS = (FLOAT32, BFLOAT16, FLOAT16)
_KIND_OF = {format.dtype: kind for kind, format in enumerate(_KINDS)}


def tagged(tensor: torch.Tensor | None) -> int:
    """What `floats` takes: a tensor's address and dtype in one number, or 0 for None. A tape keeps the tensor alive."""
    return 0 if tensor is None else tape.address(tensor) << 2 | _KIND_OF[tensor.dtype]


def tag(address: int, dtype: torch.dtype) -> int:
    return address << 2 | _KIND_OF[dtype]


def is_float32(tagged: int) -> bool:
    return _KINDS[tagged & 3] is FLOAT32


class _Pointer(types.Type):
    def __init__(self, format: Format | None) -> None:
        super().__init__(f"pointer({format or 'floats'})")
        self.format = format
        self.element = types.float32 if format is None or format.is_float else types.int64


@register_model(_Pointer)
class _PointerModel(models.StructModel):
    def __init__(self, manager: Any, type: Any) -> None:
        super().__init__(manager, type, [("start", types.voidptr), ("kind", types.int64)])


class Place:
    """For intrinsics: a pointer's IR values."""

    def __init__(self, builder: Any, start: Any, kind: Any, format: Format | None) -> None:
        self.builder, self.start, self.kind, self.format = builder, start, kind, format

    @staticmethod
    def of(builder: Any, value: Any, type: Any) -> "Place":
        return Place(builder, builder.extract_value(value, 0), builder.extract_value(value, 1), type.format)

    @property
    def value(self) -> Any:
        return cgutils.make_anonymous_struct(self.builder, [self.start, self.kind])

    @property
    def itemsize(self) -> Any:
        if self.format is not None:
            return I64(self.format.itemsize)
        return self.builder.select(self.builder.icmp_signed("==", self.kind, I64(0)), I64(4), I64(2))

    @property
    def known(self) -> Format:
        assert self.format is not None
        return self.format

    def words(self) -> "Place":
        """The same memory as 32-bit words, which are read as float32."""
        return Place(self.builder, self.start, I64(0), FLOAT32)

    def __add__(self, count: Any) -> "Place":
        num_bytes = self.builder.mul(I64(count) if isinstance(count, int) else count, self.itemsize)
        return Place(self.builder, self.builder.gep(self.start, [num_bytes]), self.kind, self.format)

    def resolved(self, emit: Callable[["Place"], Vector | None]) -> Any:
        """Emit code once for each format that this may point at, and join the results."""
        if self.format is not None:
            return emit(self)
        builder, ends = self.builder, []
        *cases, joined = (builder.append_basic_block() for _ in range(len(_KINDS) + 1))
        switch = builder.switch(self.kind, cases[0])
        for kind, (format, case) in enumerate(zip(_KINDS, cases, strict=True)):
            switch.add_case(I64(kind), case)
            builder.position_at_end(case)
            ends.append((emit(Place(builder, self.start, self.kind, format)), builder.block))
            builder.branch(joined)
        builder.position_at_end(joined)
        return _join(builder, ends)

    def read(self, lanes: int = LANES, count: Any = None) -> Vector:
        """Decoded elements. Those from `count` on aren't touched, and are 0."""
        return self.resolved(lambda place: place._read(lanes, count))

    def write(self, values: Vector, count: Any = None) -> None:
        self.resolved(lambda place: place._write(values, count))

    def element(self, i: Any) -> Any:
        element = self.builder.extract_element((self + i).read(1).value, I32(0))
        return self.builder.sext(element, I64) if element.type == I32 else element

    def prefetch(self, *, read_once: bool = False) -> None:
        """A line that is `read_once` leaves the outer caches as they were."""
        signature = ir.FunctionType(ir.VoidType(), [self.start.type, I32, I32, I32])
        function = cgutils.get_or_insert_function(self.builder.module, signature, "llvm.prefetch.p0")
        self.builder.call(function, [self.start, I32(0), I32(0 if read_once else 3), I32(1)])

    def _read(self, lanes: int, count: Any) -> Vector:
        builder, type = self.builder, ir.VectorType(ir.IntType(8 * self.known.itemsize), lanes)
        source = builder.bitcast(self.start, type.as_pointer())
        if count is not None and HAS_AVX512:
            bits = self._masked("load", type, type, source, I32(1), self._mask(count), type(None))
            return codecs.decode(Vector(builder, bits), self.known)
        if count is not None:
            is_short, buffer = builder.icmp_signed("<", count, I64(lanes)), cgutils.alloca_once(builder, type)
            with builder.if_then(is_short, likely=False):
                builder.store(type(None), buffer)
                self._copy(buffer, source, count)
            source = builder.select(is_short, buffer, source)
        return codecs.decode(Vector(builder, builder.load(source, align=1)), self.known)

    def _write(self, values: Vector, count: Any) -> None:
        builder, bits = self.builder, codecs.encode(values, self.known).value
        target = builder.bitcast(self.start, bits.type.as_pointer())
        if count is None:
            builder.store(bits, target, align=1)
        elif HAS_AVX512:
            self._masked("store", bits.type, ir.VoidType(), bits, target, I32(1), self._mask(count))
        else:
            is_short, buffer = builder.icmp_signed("<", count, I64(LANES)), cgutils.alloca_once(builder, bits.type)
            builder.store(bits, builder.select(is_short, buffer, target), align=1)
            with builder.if_then(is_short, likely=False):
                self._copy(target, buffer, count)

    def _mask(self, count: Any) -> Any:
        builder = self.builder
        count = builder.select(builder.icmp_signed("<", count, I64(LANES)), self._at_least_zero(count), I64(LANES))
        bits = builder.trunc(builder.sub(builder.shl(I64(1), count), I64(1)), ir.IntType(LANES))
        return builder.bitcast(bits, ir.VectorType(ir.IntType(1), LANES))

    def _masked(self, access: str, type: Any, result: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(result, [operand.type for operand in operands])
        name = f"llvm.masked.{access}.v{LANES}{type.element}.p0"
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), operands)

    def _copy(self, target: Any, source: Any, count: Any) -> None:
        target, source = (self.builder.bitcast(pointer, I8.as_pointer()) for pointer in (target, source))
        cgutils.raw_memcpy(self.builder, target, source, self._at_least_zero(count), self.known.itemsize)

    def _at_least_zero(self, count: Any) -> Any:
        return self.builder.select(self.builder.icmp_signed("<", count, I64(0)), I64(0), count)


def _join(builder: Any, ends: list[tuple[Any, Any]]) -> Vector | None:
    if ends[0][0] is None:
        return None
    phi = builder.phi(ends[0][0].value.type)
    for result, block in ends:
        phi.add_incoming(result.value, block)
    return Vector(builder, phi)


def lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic's code generator, from a function of Places, Vectors and IR scalars. Integers arrive as int64."""

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def operand(value: Any, type: Any) -> Any:
            if isinstance(type, _Pointer):
                return Place.of(builder, value, type)
            if isinstance(type, types.Integer):
                return context.cast(builder, value, type, types.int64)
            return value if isinstance(type, types.Boolean) else as_vector(context, builder, value, type)

        result = emit(*map(operand, arguments, signature.args))
        if result is None:
            return context.get_dummy_value()
        return result.value if isinstance(result, Place | Vector) else result

    return lower


def procedure(emit: Callable[..., None]) -> Any:
    """An intrinsic that returns nothing, for an `emit` as `lowering` takes it, with any number of arguments."""

    def typer(typing_context: Any, *arguments: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return lowering(emit)(context, builder, types.none(*arguments), cgutils.unpack_tuple(builder, values[0]))

        return types.none(types.StarArgTuple(arguments)), lower

    return intrinsic(typer)


def _constructor(format: Format | None) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, kind = arguments[0], I64(_KINDS.index(format) if format in _KINDS else 0)
        if format is None:
            address, kind = builder.lshr(address, I64(2)), builder.and_(address, I64(3))
        return Place(builder, builder.inttoptr(address, I8.as_pointer()), kind, format).value

    return intrinsic(lambda typing_context, address: (_Pointer(format)(types.int64), lower))


floats = _constructor(None)  # from `tagged`; the others take a plain address
float32s, e4m3s = _constructor(FLOAT32), _constructor(E4M3FN)
int32s, int64s = _constructor(INT32), _constructor(INT64)


@type_callable(operator.add)
@type_callable(operator.iadd)
def _type_add(context: Any) -> Any:
    return lambda p, count: p if isinstance(p, _Pointer) and isinstance(count, types.Integer) else None


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda p, i: p.element if isinstance(p, _Pointer) and isinstance(i, types.Integer) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda p, i, x: types.none(p, types.int64, p.element) if isinstance(p, _Pointer) else None


@type_callable(bool)
def _type_bool(context: Any) -> Any:
    return lambda p: types.boolean if isinstance(p, _Pointer) else None


@lower_builtin(operator.setitem, _Pointer, types.Integer, types.Number)
def _set(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    p, (i, x) = Place.of(builder, arguments[0], signature.args[0]), arguments[1:]
    x = builder.trunc(x, I32) if p.format is INT32 else x
    (p + i).write(Vector(builder, ir.VectorType(x.type, 1)(None)).splat(x))
    return context.get_dummy_value()


lower_builtin(operator.add, _Pointer, types.Integer)(lowering(operator.add))
lower_builtin(operator.iadd, _Pointer, types.Integer)(lowering(operator.add))
lower_builtin(operator.getitem, _Pointer, types.Integer)(lowering(Place.element))
lower_builtin(bool, _Pointer)(lowering(lambda p: cgutils.is_not_null(p.builder, p.start)))


def _up_to(builder: Any, i: Any, end: Any, emit: Callable[[Any], Vector | None]) -> Vector | None:
    """A branch around whole vectors costs less than their masks."""
    count = builder.sub(end, i)
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, short):
        with whole:
            ends = [(emit(None), builder.block)]
        with short:
            ends.append((emit(count), builder.block))
    return _join(builder, ends)


@intrinsic
def load(typing_context: Any, p: Any, i: Any, end: Any) -> Any:
    """p[i : i + 16]. Elements from p[end] on aren't read, and their lanes are 0."""

    def emit(p: Place, i: Any, end: Any) -> Vector | None:
        return _up_to(p.builder, i, end, lambda count: (p + i).read(count=count))

    return lanes_type(p, i, end), lowering(emit)


@intrinsic
def store(typing_context: Any, p: Any, i: Any, end: Any, values: Any) -> Any:
    """Round to p[i : i + 16], leaving the elements from p[end] on alone."""

    def emit(p: Place, i: Any, end: Any, values: Vector) -> None:
        _up_to(p.builder, i, end, lambda count: (p + i).write(values, count))

    return types.none(p, i, end, lanes_type), lowering(emit)


@intrinsic
def load_all(typing_context: Any, p: Any, i: Any) -> Any:
    return lanes_type(p, i), lowering(lambda p, i: (p + i).read())


@intrinsic
def store_all(typing_context: Any, p: Any, i: Any, values: Any) -> Any:
    return types.none(p, i, lanes_type), lowering(lambda p, i, values: (p + i).write(values))


def widening(read: Callable[[Place, Any], Vector]) -> Any:
    """The intrinsic `widen`, for a `read(place, count)` of one vector."""

    def emit(dst: Place, src: Place, count: Any) -> None:
        src.resolved(lambda row: over_vectors(row.builder, count, lambda i, rest: (dst + i).write(read(row + i, rest))))

    @intrinsic
    def widen(typing_context: Any, dst: Any, src: Any, count: Any) -> Any:
        """Copy a row to float32, and fill its last vector with zeros."""
        return types.none(dst, src, count), lowering(emit)

    return widen


widen = widening(lambda place, count: place.read(count=count))


@intrinsic
def prefetch(typing_context: Any, p: Any, i: Any) -> Any:
    """Start loading the cache line of p[i], which needn't exist."""
    return types.none(p, i), lowering(lambda p, i: (p + i).prefetch())


@intrinsic
def copy(typing_context: Any, dst: Any, src: Any, count: Any) -> Any:
    """Copy `count` of src's elements bit for bit. The two may overlap."""

    def emit(dst: Place, src: Place, count: Any) -> None:
        cgutils.raw_memmove(dst.builder, dst.start, src.start, dst.builder.mul(count, src.itemsize), 1)

    return types.none(dst, src, count), lowering(emit)


@intrinsic
def clear(typing_context: Any, p: Any, count: Any) -> Any:
    return types.none(p, count), lowering(
        lambda p, count: cgutils.memset(p.builder, p.start, p.builder.mul(count, p.itemsize), 0)
    )
