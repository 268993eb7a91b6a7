"""Moves data mode's experts to where the load is, between steps."""

import torch

from crossrank.collectives import all_gather
from crossrank.ep import Placement, moves
from crossrank.models.layers.decoder import Decoder
from crossrank.runtime import logs
from crossrank.runtime.group import Group

_LEAST_GAIN = 1.05  # a layer's experts move only if that relieves its busiest rank by this factor


class Rebalancer:
    """Every rank counts the same steps and sums the same loads, so all decide alike."""

    def __init__(self, group: Group, model: Decoder, period: int) -> None:
        self._group, self._period, self._num_steps = group, period, 0
        self._layers = [(layer, layer.directory) for layer in model.dispatched_experts if layer.directory]
        self._load = torch.zeros((), dtype=torch.int64, device="cpu")  # becomes [layers, E]

    def before_step(self) -> None:
        if self._num_steps == self._period:
            self._num_steps = 0
            self._rebalance()
        self._num_steps += 1

    def _rebalance(self) -> None:
        counted = torch.stack([directory.load for _, directory in self._layers])
        recent = all_gather(counted[None], self._group).cpu().sum(0)
        self._group.synchronize()
        self._load = self._load // 2 + recent  # so each period counts half as much as the next
        for index, ((layer, directory), load) in enumerate(zip(self._layers, self._load.tolist(), strict=True)):
            directory.load.zero_()
            if (before := directory.placement.imbalance(load)) < _LEAST_GAIN:
                continue
            placement = self._balanced(load, directory.placement, layer.router.num_groups)
            if before >= (after := placement.imbalance(load)) * _LEAST_GAIN:
                moves.rebalance(self._group, directory, placement, layer.experts.stacks)
                logs.info("COLL", "rebalanced expert layer %d: imbalance %.2f -> %.2f", index, before, after)

    def _balanced(self, load: list[int], old: Placement, num_groups: int) -> Placement:
        """A token that chooses within a few groups of experts reaches few hosts, as long as each group lies on one."""
        hosts = self._group.internals.topology.hosts
        keeps_groups = len(hosts) > 1 and num_groups % len(hosts) == 0
        for ranks in hosts:  # a host needs room for its share, and a second rank for a replica to be of any use
            room = sum(len(old.experts(rank)) for rank in ranks)
            keeps_groups &= len(ranks) > 1 and room * len(hosts) >= old.num_experts
        return Placement.balanced(
            load, old.num_ranks, old.num_redundant, previous=old,
            hosts=hosts if keeps_groups else None, group_size=old.num_experts // num_groups if keeps_groups else 1,
        )  # fmt: skip
