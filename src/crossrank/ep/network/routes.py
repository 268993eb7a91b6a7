"""Where a batch's tokens go, worked out on the host from every rank's ids.

Tokens are numbered through the group, by source rank and then by their number there. On each other host one rank, the
source's *relay*, takes a token from the network and passes it on, and later adds up that host's terms for it.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from crossrank.collectives import all_to_all
from crossrank.ep.settings import Settings
from crossrank.runtime.group import Group
from crossrank.runtime.health.status import MAX_RANKS

Numbers = NDArray[np.int64]


class Hop:
    """Item i is a row that goes from rank `src[i]` to rank `dst[i]`. A rank lists its items in the order of i."""

    def __init__(self, group: Group, src: Numbers, dst: Numbers, stays: bool = False) -> None:
        """With `stays`, every item is known to be at its destination."""
        self._group, self._src, self._dst, self._stays = group, src, dst, stays
        self.sent, self.received = np.flatnonzero(src == group.rank), np.flatnonzero(dst == group.rank)

    def backwards(self) -> "Hop":
        return Hop(self._group, self._dst, self._src, self._stays)

    def carry(self, rows: Tensor, places: Numbers) -> tuple[Tensor, Numbers]:
        """Collective. Takes and returns rows, with the place among them of each item that is sent or received."""
        if self._stays:
            return rows, places
        dst, src = self._dst[self.sent], self._src[self.received]
        counts = (np.bincount(ranks, minlength=self._group.size).tolist() for ranks in (dst, src))
        arrived = all_to_all(pick(rows, places[dst.argsort(kind="stable")]), self._group, *counts)
        return arrived, src.argsort(kind="stable").argsort()


class Routes:
    def __init__(self, group: Group, settings: Settings, ids: Numbers, num_sent: list[int], limit: int) -> None:
        """`ids` is [tokens, K]. `limit` is an expert's capacity, if the layout is padded."""
        rank, hosts = group.rank, group.internals.topology.hosts
        table = np.array([*settings.placement.table(), -1])
        self.first = sum(num_sent[:rank])  # this rank's first token
        source, homes = np.repeat(np.arange(group.size), num_sent), table[ids]
        holder = np.where(homes < 0, -1, homes % MAX_RANKS)

        # A slot's row, in low-latency mode, and its value go straight back to the source.
        self.slot_tokens, self.slots = np.nonzero(holder >= 0)
        self.slots_back = Hop(group, holder[self.slot_tokens, self.slots], source[self.slot_tokens])

        host_of = np.array([next(h for h, host in enumerate(hosts) if peer in host) for peer in range(group.size)])
        relays = np.array([[s if s in host else host[s % len(host)] for host in hosts] for s in range(group.size)])
        self.rank_tokens, self.ranks = _pairs(self.slot_tokens, holder[self.slot_tokens, self.slots])
        self.host_tokens, self.hosts = _pairs(self.rank_tokens, host_of[self.ranks])
        sources = source[self.host_tokens]
        self.to_relays = Hop(group, sources, relays[sources, self.hosts], stays=len(hosts) == 1)
        self.to_holders = Hop(group, relays[source[self.rank_tokens], host_of[self.ranks]], self.ranks)
        # For each item that this rank passes on, which of those that it took.
        taken = self.host_tokens[self.to_relays.received]
        self.relayed = taken.searchsorted(self.rank_tokens[self.to_holders.sent])

        # The tokens that reach this rank, and their slots that have an expert here.
        self.entries = self.rank_tokens[self.to_holders.received]
        mine = self.slots_back.sent
        self.own_entries, self.own_slots = self.entries.searchsorted(self.slot_tokens[mine]), self.slots[mine]
        self.experts = homes[self.slot_tokens[mine], self.own_slots] // MAX_RANKS
        self._number_rows(settings, ids.shape[1], limit)

    def _number_rows(self, settings: Settings, num_slots: int, limit: int) -> None:
        """A slot's *spot* is its row or, with a row for each token and rank, its index in `topk_ids`."""
        self.counts = np.bincount(self.experts, minlength=settings.num_local)
        aligned = -(-self.counts // settings.alignment) * settings.alignment
        self.offsets = np.append(0, np.full_like(aligned, limit) if settings.layout == "padded" else aligned).cumsum()
        if settings.by_expert:
            self.spots = self.offsets[self.experts] + _places_in_runs(self.experts, self.experts)
            self.num_rows = len(self.experts)
            self.extent = int(self.counts.max(initial=0) if settings.layout == "padded" else self.offsets[-1])
        else:
            keys = self.own_entries * settings.num_local + self.experts
            self.spots = self.own_entries * num_slots + _places_in_runs(self.own_entries, keys)
            self.num_rows = self.extent = len(self.entries)


def index(numbers: Numbers, like: Tensor) -> Tensor:
    return torch.from_numpy(numbers).to(like.device)


def pick(rows: Tensor, places: Numbers) -> Tensor:
    return rows.index_select(0, index(places, rows))


def _pairs(tokens: Numbers, others: Numbers) -> tuple[Numbers, Numbers]:
    """The distinct pairs, sorted."""
    return np.divmod(np.unique(tokens * MAX_RANKS + others), MAX_RANKS)


def _places_in_runs(runs: Numbers, keys: Numbers) -> Numbers:
    """Each item's place within its run, after a stable sort by `keys`, which keep the runs in order."""
    return keys.argsort(kind="stable").argsort() - np.sort(runs).searchsorted(runs)
