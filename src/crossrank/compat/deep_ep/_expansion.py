"""From a row for each token and rank to a row for each token and slot, in expert order, and back."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossrank import kernels


class Expansion:
    def __init__(self, ids: Tensor, starts: Tensor, num_rows: int) -> None:
        """ids [tokens, k] are local, or -1. Each expert's rows begin at its entry of `starts`."""
        dense_rows, _, sizes = kernels.expert_index(ids, len(starts))
        gaps = F.pad(starts - sizes.cumsum(0, dtype=torch.int32) + sizes, (0, 1))  # none for an id of -1
        self._slot_to_row = dense_rows + gaps[ids]
        slots = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
        places = self._slot_to_row.flatten().long()
        self._row_to_slot = slots.new_full((num_rows + 1,), -1).index_put_((places,), slots)[:-1]

    def rows(self, rows: Tensor) -> Tensor:
        """Of any dtype. The kernel only copies, so it is given their bytes as floats."""
        top_k, width = self._slot_to_row.shape[1], rows.shape[1]
        if not len(rows):
            return rows.new_zeros(len(self._row_to_slot), width)
        if width * rows.itemsize % 2:
            return self.rows(F.pad(rows.view(torch.uint8), (0, 1)))[:, :width].contiguous().view(rows.dtype)
        return kernels.expand_rows(rows.view(torch.bfloat16), self._row_to_slot, top_k).view(rows.dtype)

    def values(self, by_slot: Tensor) -> Tensor:
        return F.pad(by_slot.flatten(), (0, 1))[self._row_to_slot]

    def by_slot(self, values: Tensor) -> Tensor:
        return F.pad(values, (0, 1))[self._slot_to_row]

    def summed(self, rows: Tensor) -> Tensor:
        return kernels.combine_rows(rows, self._slot_to_row, torch.ones_like(self._slot_to_row, dtype=torch.float32))
