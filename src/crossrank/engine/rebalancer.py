"""Moves data mode's experts to where the load is, between steps."""

import torch

from crossrank.collectives import all_gather
from crossrank.ep import Placement, moves
from crossrank.models.layers.decoder import Decoder
from crossrank.runtime.group import Group

_LEAST_GAIN = 1.05  # a layer's experts move only if that relieves its busiest rank by this factor


class Rebalancer:
    """Every rank counts the same steps and sums the same loads, so all decide alike."""

    def __init__(self, group: Group, model: Decoder, period: int) -> None:
        self._group, self._period, self._num_steps = group, period, 0
        self._layers = [(each.directory, each.experts.stacks) for each in model.dispatched_experts if each.directory]
        self._load = torch.zeros((), dtype=torch.int64, device="cpu")  # becomes [layers, E]

    def before_step(self) -> None:
        if self._num_steps == self._period:
            self._num_steps = 0
            self._rebalance()
        self._num_steps += 1

    def _rebalance(self) -> None:
        counted = torch.stack([directory.load for directory, _ in self._layers])
        recent = all_gather(counted[None], self._group).cpu().sum(0)
        self._group.synchronize()
        self._load = self._load // 2 + recent  # so each period counts half as much as the next
        for (directory, stacks), load in zip(self._layers, self._load.tolist(), strict=True):
            directory.load.zero_()
            old = directory.placement
            if (imbalance := old.imbalance(load)) >= _LEAST_GAIN:
                new = Placement.balanced(load, old.num_ranks, old.num_redundant, previous=old)
                if imbalance >= new.imbalance(load) * _LEAST_GAIN:
                    moves.rebalance(self._group, directory, new, stacks)
