"""Checks a batch's starts and state slots on the CPU, and finds a sequence's tokens and slot."""

from typing import Any

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from crossrank.numerics.pointers import int32s
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.vectors import I8

Batch = tuple[int, int, int]


def check_starts(starts: Tensor, num_tokens: int) -> None:
    def refuse(status: int) -> None:
        start, end = starts[status - 1 : status + 1].tolist()
        raise ValueError(f"starts gives sequence {status - 1} the rows {start} to {end}, but there are {num_tokens}")

    tape.run(_first_bad_start, tape.address(starts), len(starts) - 1, num_tokens, on_status=refuse)


def checked_batch(slots: Tensor, starts: Tensor | None, fresh: Tensor | None, num_slots: int, num_tokens: int) -> Batch:
    """What `find_sequence` takes. Without `starts`, each sequence has one token."""

    def refuse(status: int) -> None:
        raise ValueError(f"slots[{status - 1}] is {int(slots[status - 1])}, but the state has {num_slots} slots")

    if starts is not None:
        check_starts(starts, num_tokens)
    tape.run(_first_bad_slot, tape.address(slots), len(slots), num_slots, on_status=refuse)
    return tape.address(slots), tape.address(starts), tape.address(fresh)


@jit
def find_sequence(batch: Batch, sequence: int) -> tuple[int, int, int, bool]:
    """Its slot, its first row, the row after its last, and whether it starts from zeros."""
    slots_ptr, starts_ptr, fresh_ptr = batch
    start, end = sequence, sequence + 1
    if starts_ptr:
        start, end = int32s(starts_ptr)[start], int32s(starts_ptr)[end]
    return int32s(slots_ptr)[sequence], start, end, fresh_ptr != 0 and _flag(fresh_ptr + sequence)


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
def _first_bad_slot(slots_ptr: int, num_sequences: int, num_slots: int) -> int:
    for sequence in range(num_sequences):
        if int32s(slots_ptr)[sequence] >= num_slots:
            return sequence + 1
    return 0
