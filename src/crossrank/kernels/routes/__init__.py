"""A batch's routing, counted, and keyed so that a dispatch keeps the order of a token's slots. These aren't public.

A slot's *key* is its expert · k + its place among the token's k slots.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, check
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.routes import reference

_count_routes = kernel(reference.count_routes, "keys", "in_rank", "counts")
_restore_slots = kernel(reference.restore_slots, "ids", "slot_weights")


class Routes(NamedTuple):
    keys: Tensor  # int32 [T, k]; -1 for a negative id, and E · k for one that is too large
    in_rank: Tensor  # bool [T, R]
    counts: Tensor  # int32 [R + E + 2]: each rank's tokens, each expert's slots, the ids that are too large, and T


def count_routes(ids: Tensor, num_experts: int, num_ranks: int) -> Routes:
    """For ids [T, k], of experts that lie on the ranks in equal runs."""
    shape = check("topk_idx", ids, (None, None), INTEGERS)
    keys, in_rank = ids.new_empty(shape, dtype=torch.int32), ids.new_empty(shape[0], num_ranks, dtype=torch.bool)
    counts = keys.new_zeros(num_ranks + num_experts + 2)
    if not shape[1]:
        raise ValueError("topk_idx must have at least one slot a token")
    if shape[0]:
        _count_routes(ids, num_experts, keys, in_rank, counts)
    return Routes(keys, in_rank, counts)


def restore_slots(keys: Tensor, weights: Tensor | None, num_rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """int64 ids and their weights, each in the place that its key names; -1 and 0 elsewhere, and from `num_rows` on."""
    shape = check("keys", keys, (None, None), (torch.int32,))
    check("num_rows", num_rows, (), (torch.int32,))
    if weights is not None:
        check("weights", weights, shape, (torch.float32,))
    ids = keys.new_empty(shape, dtype=torch.int64)
    slot_weights = None if weights is None else weights.new_empty(shape)
    if ids.numel():
        _restore_slots(keys, weights, num_rows, ids, slot_weights)
    return ids, slot_weights
