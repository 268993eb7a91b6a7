"""One token's two expert products, read from the chosen weights where they lie."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["w13", "w2_reduce"]


@checking_memory
def w13(x: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """x [1, H] times each chosen expert of weight [E, 2I, H]: [k, 2I]."""
    rows, slot_to_row = _products(x.expand(ids.numel(), -1), weight, ids)
    return kernels.expand_rows(rows, slot_to_row, 1)


@checking_memory
def w2_reduce(activated: Tensor, weight: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The weighted sum [1, H] of each row of activated [k, I] times its expert of weight [E, H, I]."""
    rows, slot_to_row = _products(activated, weight, ids)
    return kernels.combine_rows(rows, slot_to_row[None], weights.float().reshape(1, -1))


def _products(x: Tensor, weight: Tensor, ids: Tensor) -> tuple[Tensor, Tensor]:
    if len(x) != ids.numel():
        raise ValueError(f"there are {len(x)} rows for {ids.numel()} experts")
    slot_to_row, row_to_slot, sizes = kernels.expert_index(ids.flatten(), len(weight))
    return kernels.grouped_matmul(kernels.expand_rows(x, row_to_slot, 1), weight, sizes), slot_to_row
