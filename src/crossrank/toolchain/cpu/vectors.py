"""LLVM vector values with Python operators, for writing the bodies of Numba intrinsics.

The IR names no instruction set: LLVM splits a vector into whatever registers the processor has. No fast-math flag is
ever set, so every operation rounds as written.
"""

from dataclasses import dataclass
from typing import Any

from llvmlite import ir

from crossrank.toolchain.numba_private import cgutils

I8, I16, I32, I64 = (ir.IntType(width) for width in (8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
_FLOAT_NAMES = {F16: "f16", F32: "f32", F64: "f64"}


@dataclass(frozen=True, eq=False)
class Vector:
    """Operands may be Python numbers. Integers count as signed, except by `>>` and `zext`."""

    builder: Any
    value: Any

    @staticmethod
    def load(builder: Any, address: Any, element: Any, lanes: int) -> "Vector":
        """From an int64 address of any alignment."""
        type = ir.VectorType(element, lanes)
        return Vector(builder, builder.load(builder.inttoptr(address, type.as_pointer()), typ=type, align=1))

    def store(self, address: Any) -> None:
        self.builder.store(self.value, self.builder.inttoptr(address, self.value.type.as_pointer()), align=1)

    @property
    def element(self) -> Any:
        return self.value.type.element

    @property
    def lanes(self) -> int:
        return self.value.type.count

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_NAMES

    def splat(self, scalar: Any) -> "Vector":
        """A vector of this type with a number, or an IR scalar, in every lane."""
        type = self.value.type
        first = self.builder.insert_element(
            type(ir.Undefined), scalar if isinstance(scalar, ir.Value) else self.element(scalar), I32(0)
        )
        return self._new(self.builder.shuffle_vector(first, type(ir.Undefined), ir.VectorType(I32, self.lanes)(None)))

    def bitcast(self, element: Any) -> "Vector":
        return self.cast("bitcast", element)

    def zext(self, element: Any) -> "Vector":
        return self.cast("zext", element)

    def sext(self, element: Any) -> "Vector":
        return self.cast("sext", element)

    def trunc(self, element: Any) -> "Vector":
        return self.cast("fptrunc" if self.is_float else "trunc", element)

    def fpext(self, element: Any) -> "Vector":
        return self.cast("fpext", element)

    def __add__(self, other: Any) -> "Vector":
        return self.binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Any) -> "Vector":
        return self.binary("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self.binary("fmul" if self.is_float else "mul", other)

    def __and__(self, other: Any) -> "Vector":
        return self.binary("and_", other)

    def __or__(self, other: Any) -> "Vector":
        return self.binary("or_", other)

    def __lshift__(self, other: Any) -> "Vector":
        return self.binary("shl", other)

    def __rshift__(self, other: Any) -> "Vector":
        return self.binary("lshr", other)

    def binary(self, instruction: str, other: Any) -> "Vector":
        """Any two-operand method of llvmlite's IRBuilder, by name."""
        return self._new(getattr(self.builder, instruction)(self.value, self._operand(other)))

    def compare(self, relation: str, other: Any) -> "Vector":
        """A mask, false wherever a NaN takes part."""
        compare = self.builder.fcmp_ordered if self.is_float else self.builder.icmp_signed
        return self._new(compare(relation, self.value, self._operand(other)))

    def is_nan(self) -> "Vector":
        return self._new(self.builder.fcmp_unordered("uno", self.value, self.value))

    def unless(self, mask: "Vector", other: Any) -> "Vector":
        """This vector, with `other` in the lanes where the mask is set."""
        return self._new(self.builder.select(mask.value, self._operand(other), self.value))

    def call(self, intrinsic: str, *others: Any) -> "Vector":
        """An element-wise LLVM intrinsic, such as `umin` or `fabs`."""
        operands, type = [self.value, *map(self._operand, others)], self.value.type
        name = f"llvm.{intrinsic}.v{self.lanes}{_FLOAT_NAMES.get(self.element, self.element)}"
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(type, [type] * len(operands)), name
        )
        return self._new(self.builder.call(function, operands))

    def cast(self, instruction: str, element: Any) -> "Vector":
        return self._new(getattr(self.builder, instruction)(self.value, ir.VectorType(element, self.lanes)))

    def _operand(self, other: Any) -> Any:
        return (other if isinstance(other, Vector) else self.splat(other)).value

    def _new(self, value: Any) -> "Vector":
        return Vector(self.builder, value)
