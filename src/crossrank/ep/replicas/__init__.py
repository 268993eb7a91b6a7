"""From the model's ids to physical ones, in front of an exchange that knows nothing of placements."""

import itertools

import torch
from torch import Tensor

from crossrank.ep.placement import Placement
from crossrank.ep.replicas import reference
from crossrank.kernels._dispatch import kernel

_choose_replicas = kernel(reference.choose_replicas, "load", "out")


class Directory:
    """A layer's placement on one rank's device, and the load that the rank has sent to each logical expert.

    Its tensors keep their addresses, so a graph or a tape follows whichever placement is current at its replay.
    """

    def __init__(self, placement: Placement, rank: int, device: torch.device) -> None:
        self.placement, self._rank = placement, rank
        with torch.inference_mode(False):
            self.load = torch.zeros(placement.num_experts, dtype=torch.int64, device=device)
            self._starts, self._replicas = (table.to(device) for table in tables(placement))

    def choose(self, ids: Tensor) -> Tensor:
        """int64 physical ids, shaped like the logical `ids`, which this adds to the load."""
        out = torch.empty(ids.shape, dtype=torch.int64, device=ids.device)
        if ids.numel():
            flat = ids.contiguous().view(-1)
            _choose_replicas(flat, self._starts, self._replicas, self._rank, self.load, out.view(-1))
        return out

    def follow(self, placement: Placement) -> None:
        """One with as many experts on each rank."""
        for table, new in zip((self._starts, self._replicas), tables(placement), strict=True):
            table.copy_(new)
        self.placement = placement


def tables(placement: Placement) -> tuple[Tensor, Tensor]:
    """`starts` and `replicas`, on the CPU."""
    logical = torch.tensor(list(itertools.chain(*placement.table)), device="cpu")
    starts = torch.nn.functional.pad(logical.bincount().cumsum(0), (1, 0))
    return starts.int(), logical.argsort(stable=True).int()
