"""Which rank stands for which on each island, and where things lie in the memory that an exchange across them uses.

An island's ranks share out all the group's ranks in contiguous runs, and each is the *relay* of its run there. It lays
their batches end to end, in *sections* of one capacity, and dispatches that as one batch within the island. So rows
arrive in the order of source rank and then token, as they do on one island.
"""

import copy
import itertools
from typing import NamedTuple

from crossrank.ep.runs import Runs
from crossrank.ep.settings import Settings
from crossrank.runtime.connect.topology import Topology

_ALIGNMENT = 256

# The int64 words of a row of `Geography.island_table`. The first four and the next two are addresses.
IDS, WEIGHTS, SCALES, ROWS, TERMS, VALUES, SECTION, IS_WIDE, ISLAND_WORDS = range(9)
# Those of a row of `unit_table`. A unit gives one term of a high-throughput sum: it is an island, or else a rank.
ISLAND, ENDS_HOST, EARLIER, UNIT_WORDS = range(4)


class Tokens(NamedTuple):
    """Offsets of the arrays that a dispatch sends, with a row for each token. Ids count within the island."""

    ids: int
    weights: int
    scales: int
    rows: int


class Results(NamedTuple):
    """Offsets of the arrays that a combine sends back."""

    terms: int
    values: int


class Geography:
    def __init__(self, topology: Topology, settings: Settings, max_tokens: int) -> None:
        self._topology, self._settings, self.islands = topology, settings, topology.islands
        self.own = next(index for index, island in enumerate(self.islands) if settings.rank in island)
        self.remote = [index for index in range(len(self.islands)) if index != self.own]
        members = self.islands[self.own]
        self.relayed = self._run(members, members.index(settings.rank))
        # A low-latency sum goes by slot, and a host's by rank, so neither can start on an island that has only a part.
        self.sums_on_islands = not settings.low_latency and self.islands == topology.hosts
        self.most_relayed = -(-settings.size // len(members)) * max_tokens
        self.nbytes = 0
        self.arriving, self.returning = self._tokens(self.most_relayed), self._results(self.most_relayed, self.own)
        self.leaving = {island: self._tokens(max_tokens) for island in self.remote}
        self.returned = {island: self._results(max_tokens, island) for island in self.remote}

    def relay_of(self, rank: int, island: int) -> tuple[int, int]:
        """The relay's place in its island, and the section that it has for `rank`."""
        runs = (self._run(self.islands[island], place) for place in range(len(self.islands[island])))
        return next((place, rank - run.start) for place, run in enumerate(runs) if rank in run)

    def is_wide(self, island: int) -> bool:
        """Whether its terms are float32. A lone rank's are exact as they are."""
        return self.sums_on_islands and len(self.islands[island]) > 1

    def term_bytes(self, island: int) -> int:
        return self._settings.hidden * (4 if self.is_wide(island) else self._settings.dtype.itemsize)

    def num_terms(self, num_slots: int) -> int:
        """The most that an island returns for a token."""
        return 1 if self.sums_on_islands else num_slots

    def settings_within(self) -> Settings:
        """For the exchange on this rank's island, whose experts lie on its ranks as they would on a whole group's."""
        within, members = copy.copy(self._settings), self.islands[self.own]
        within.rank, within.size = members.index(self._settings.rank), len(members)
        within.num_experts = len(self._experts_of(self.own))
        within.runs = Runs([self._settings.runs.counts[rank] for rank in members])
        within.term_for_each_slot = not self.sums_on_islands
        return within

    def expert_table(self) -> list[int]:
        """For each expert: its number on its island · 4096 + its unit · 64 + its island."""
        table, units = [0] * self._settings.num_experts, self._units()
        for island in range(len(self.islands)):
            for number, (rank, expert) in enumerate(self._experts_of(island)):
                table[expert] = number << 12 | next(u for u, ranks in enumerate(units) if rank in ranks) << 6 | island
        return table

    def unit_table(self) -> list[list[int]]:
        """In the order of summation. EARLIER is the set of the island's units before this one."""
        units, ends = self._units(), {host[-1] for host in self._topology.hosts}
        islands = [next(i for i, island in enumerate(self.islands) if ranks[0] in island) for ranks in units]
        return [
            [island, units[unit][-1] in ends, sum(1 << u for u in range(unit) if islands[u] == island)]
            for unit, island in enumerate(islands)
        ]

    def island_table(self, base: int, stride: int) -> list[list[int]]:
        """Where this rank puts its tokens for each island, and finds their terms. `base` is the first member's."""
        rank, rows = self._settings.rank, []
        for island in range(len(self.islands)):
            if island == self.own:
                place, section = self.relay_of(rank, island)
                offsets = *self.arriving, *self.returning
            else:
                place, section = self.islands[self.own].index(rank), 0
                offsets = *self.leaving[island], *self.returned[island]
            rows.append([*(base + place * stride + offset for offset in offsets), section, self.is_wide(island)])
        return rows

    def _run(self, island: list[int], place: int) -> range:
        return range(place * self._settings.size // len(island), (place + 1) * self._settings.size // len(island))

    def _units(self) -> list[list[int]]:
        return self.islands if self.sums_on_islands else [[r] for r in itertools.chain(*self._topology.hosts)]

    def _experts_of(self, island: int) -> list[tuple[int, int]]:
        runs = self._settings.runs
        return [(rank, expert) for rank in self.islands[island] for expert in runs.experts_of(rank)]

    def _tokens(self, count: int) -> Tokens:
        settings = self._settings
        widths = (
            4 * settings.top_k,
            4 * settings.top_k,
            4 * settings.num_scales,
            settings.hidden * settings.dtype.itemsize,
        )
        return Tokens(*(self._take(count * width) for width in widths))

    def _results(self, count: int, island: int) -> Results:
        top_k = self._settings.top_k
        terms = self._take(count * self.num_terms(top_k) * self.term_bytes(island))
        return Results(terms, self._take(count * 4 * top_k))

    def _take(self, nbytes: int) -> int:
        offset, self.nbytes = self.nbytes, self.nbytes + nbytes + -nbytes % _ALIGNMENT
        return offset
