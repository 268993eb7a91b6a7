"""Checks a batch's starts and state seats on the CPU, and finds a sequence's tokens and seat."""

from typing import Any, NamedTuple

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from crossrank.numerics.pointers import int32s
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.vectors import I8


class Batch(NamedTuple):
    """Addresses. Without `starts` each sequence has one token, and without `fresh` none starts from zeros."""

    seats: int
    starts: int
    fresh: int


def check_starts(starts: Tensor, num_tokens: int) -> None:
    def refuse(status: int) -> None:
        start, end = starts[status - 1 : status + 1].tolist()
        raise ValueError(f"starts gives sequence {status - 1} the rows {start} to {end}, but there are {num_tokens}")

    tape.run(_first_bad_start, tape.address(starts), len(starts) - 1, num_tokens, on_status=refuse)


def checked_batch(seats: Tensor, starts: Tensor | None, fresh: Tensor | None, num_seats: int, num_tokens: int) -> Batch:
    def refuse(status: int) -> None:
        raise ValueError(f"slots[{status - 1}] is {int(seats[status - 1])}, but the state has {num_seats} seats")

    if starts is not None:
        check_starts(starts, num_tokens)
    tape.run(_first_bad_seat, tape.address(seats), len(seats), num_seats, on_status=refuse)
    return Batch(tape.address(seats), tape.address(starts), tape.address(fresh))


@jit
def find_sequence(batch: Batch, sequence: int) -> tuple[int, int, int, bool]:
    """Its seat, its first row, the row after its last, and whether it starts from zeros."""
    seats_ptr, starts_ptr, fresh_ptr = batch
    start, end = sequence, sequence + 1
    if starts_ptr:
        start, end = int32s(starts_ptr)[start], int32s(starts_ptr)[end]
    return int32s(seats_ptr)[sequence], start, end, fresh_ptr != 0 and _flag(fresh_ptr + sequence)


@intrinsic
def _flag(typing_context: Any, address: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.icmp_unsigned("!=", builder.load(builder.inttoptr(arguments[0], I8.as_pointer())), I8(0))

    return types.boolean(types.int64), lower


@jit
def _first_bad_start(starts_ptr: int, num_sequences: int, num_tokens: int) -> int:
    starts = int32s(starts_ptr)
    for sequence in range(num_sequences):
        if not 0 <= starts[sequence] <= starts[sequence + 1] <= num_tokens:
            return sequence + 1
    return 0


@jit
def _first_bad_seat(seats_ptr: int, num_sequences: int, num_seats: int) -> int:
    for sequence in range(num_sequences):
        if int32s(seats_ptr)[sequence] >= num_seats:
            return sequence + 1
    return 0
