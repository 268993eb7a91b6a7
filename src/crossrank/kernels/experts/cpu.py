"""The expert layer on the CPU.

The first product reads each token where it is, so rows are never expanded. Counting a few slots takes well under a
microsecond and lets tokens that chose the same expert share its read, so one path serves every number of tokens.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.kernels.cpu.groups import Groups
from crossrank.kernels.cpu.products import multiply
from crossrank.kernels.cpu.rows import Rows, round_up
from crossrank.kernels.permute.cpu import combine, gather, sort_slots
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import tag
from crossrank.toolchain.cpu import tape

_MAX_UNROUNDED_ELEMENTS = 1 << 17  # the slots' rows stay in float32 while they fit in the cache


def routed_experts(
    x: Tensor, w13: Tensor | Storage, w2: Tensor | Storage, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    (num_tokens, top_k), (num_experts, hidden, width) = ids.shape, w2.shape
    num_slots = num_tokens * top_k
    slot_to_row = tape.scratch("expert index", 4 * (2 * num_slots + num_experts))
    row_to_slot, sizes = slot_to_row + 4 * num_slots, slot_to_row + 8 * num_slots
    tape.run(
        sort_slots, tape.address(ids), ids.stride(0), num_tokens, top_k, first_expert, num_experts,
        slot_to_row, row_to_slot, sizes,
    )  # fmt: skip

    groups = Groups(num_slots, sizes)
    activations = _scratch_rows("expert activations", num_slots, width, x.dtype)
    multiply(
        Rows.of(x),
        w13,
        activations,
        groups,
        bias=b13,
        gating=gating,
        invariant=invariant,
        row_to_slot=row_to_slot,
        top_k=top_k,
    )
    dtype = torch.float32 if num_slots * hidden <= _MAX_UNROUNDED_ELEMENTS and not invariant else x.dtype
    rows = _scratch_rows("expert rows", num_slots, hidden, dtype)
    multiply(activations, w2, rows, groups, bias=b2, invariant=invariant)
    combine(rows, num_slots, slot_to_row, top_k, weights, out)


def _scratch_rows(name: str, num_rows: int, width: int, dtype: torch.dtype) -> Rows:
    """Products write down a column, so the stride is an odd number of cache lines: the rows then use all its sets."""
    stride = round_up(width * dtype.itemsize, 64) | 64
    return Rows(tag(tape.scratch(name, num_rows * stride), dtype), stride // dtype.itemsize)


def gather_weights(weight: Tensor, ids: Tensor, out: Tensor) -> None:
    gather(weight, ids, 1, out)
