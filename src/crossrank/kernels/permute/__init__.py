"""From token order to expert order and back. Slot t · k + j is token t's j-th choice."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check, check_apart, check_count, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.permute import reference

_expert_index = kernel(reference.expert_index, "slot_to_row", "row_to_slot", "sizes")
_expand_rows = kernel(reference.expand_rows, "out")
unchecked_combine_rows = kernel(reference.combine_rows, "out")


def expert_index(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sort the slots by expert, stably. Returns int32 slot_to_row (shaped like ids), row_to_slot and sizes [E].

    A slot whose id is -1, or any other that is no expert's, gets row -1; row_to_slot ends with a -1 for each of them.
    """
    shape = check("ids", ids, None, INTEGERS)
    check_count("num_experts", num_experts, 1)
    slot_to_row, row_to_slot, sizes = (
        output(None, ids, (size,), torch.int32) for size in (ids.numel(), ids.numel(), num_experts)
    )
    if ids.numel():
        _expert_index(as_int32(ids).reshape(-1), slot_to_row, row_to_slot, sizes)
    else:
        sizes.zero_()
    return slot_to_row.view(shape), row_to_slot, sizes


def expand_rows(x: Tensor, row_to_slot: Tensor, top_k: int, *, out: Tensor | None = None) -> Tensor:
    """Row r of the result is token row_to_slot[r] // top_k of x [T, H], or zeros where the slot is -1."""
    hidden = check("x", x, (None, None))[1]
    num_rows = check("row_to_slot", row_to_slot, (None,), INTEGERS)[0]
    check_count("top_k", top_k, 1)
    check_apart(out, "x", x)
    out = output(out, x, (num_rows, hidden), x.dtype)
    if out.numel():
        _expand_rows(x, as_int32(row_to_slot), top_k, out)
    return out


def combine_rows(rows: Tensor, slot_to_row: Tensor | None, weights: Tensor, *, out: Tensor | None = None) -> Tensor:
    """For each token, the sum of weight · row over its slots: in slot order, in float32, rounded once.

    slot_to_row and the float32 weights are [T, k]; a row of -1 is skipped. None means that rows are in slot order.
    """
    slots = check("weights", weights, (None, None), (torch.float32,))
    hidden = check("rows", rows, (weights.numel() if slot_to_row is None else None, None))[1]
    if slot_to_row is not None:
        check("slot_to_row", slot_to_row, slots, INTEGERS)
        slot_to_row = as_int32(slot_to_row)
    check_apart(out, "rows", rows)
    out = output(out, rows, (slots[0], hidden), rows.dtype)
    if out.numel():
        unchecked_combine_rows(rows, slot_to_row, weights, out)
    return out
