"""The records by which a kernel takes strided rows and scratch, and the check of the indices that pick rows."""

from typing import Any, NamedTuple

from torch import Tensor

from crossrank.numerics.pointers import floats, int64s, tagged
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit


class Rows(NamedTuple):
    """[rows, width], or [groups, rows, width], where a group is an expert's rows or a token's heads."""

    tagged: int
    stride: int
    group_stride: int = 0

    @staticmethod
    def of(tensor: Tensor | None) -> "Rows":
        if tensor is None:
            return _NO_ROWS
        strides = tensor.stride()
        return Rows(tagged(tensor), strides[-2], strides[0] if len(strides) == 3 else 0)


_NO_ROWS = Rows(0, 0)


@jit(forceinline=True)
def row_at(rows: Rows, group: int, row: int) -> Any:
    return floats(rows.tagged) + (group * rows.group_stride + row * rows.stride)


class Scratch(NamedTuple):
    """Equal shares of memory for a kernel's parts."""

    address: int
    part_bytes: int

    @staticmethod
    def of(name: str, num_parts: int, part_bytes: int) -> "Scratch":
        return Scratch(tape.scratch(name, num_parts * part_bytes), part_bytes)


@jit(forceinline=True)
def scratch_of(scratch: Scratch, part: int) -> int:
    return scratch.address + part * scratch.part_bytes


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


@jit
def share(count: int, part: int, num_parts: int) -> tuple[int, int]:
    return count * part // num_parts, count * (part + 1) // num_parts


def check_indices(name: str, indices: Tensor, limit: int, skip_negative: Tensor | None = None) -> None:
    """Refuse an int64 index outside 0 to limit - 1, except at the places where `skip_negative` is negative."""

    def refuse(status: int) -> None:
        raise ValueError(f"{name}[{status - 1}] is {int(indices[status - 1])}, outside the range 0 to {limit - 1}")

    numbers = tape.address(indices), indices.shape[0], limit, tape.address(skip_negative)
    tape.run(_first_outside, *numbers, on_status=refuse)


@jit
def _first_outside(indices_ptr: int, count: int, limit: int, skip_ptr: int) -> int:
    indices, skip = int64s(indices_ptr), int64s(skip_ptr)
    for i in range(count):
        if not (0 <= indices[i] < limit or skip_ptr and skip[i] < 0):
            return i + 1
    return 0
