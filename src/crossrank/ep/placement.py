"""Which ranks serve each of a model's experts."""

import hashlib
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

from crossrank.checks import check_count
from crossrank.ep import balancing
from crossrank.ep.runs import Runs
from crossrank.runtime.health.status import MAX_RANKS


class Placement:
    """`table[rank]` lists the experts that a rank holds, in local order. It can't be changed.

    The model's experts are the *logical* ones, and each entry of the table is a *physical* one: a replica of its
    logical expert. Every id from 0 to the largest needs at least one. Ranks may hold different numbers, or none.
    """

    def __init__(self, table: Iterable[Iterable[int]]) -> None:
        self._table = _lists_of_integers("table", table)
        if not 1 <= len(self._table) <= MAX_RANKS:
            raise ValueError(f"table must have a list for each of 1 to {MAX_RANKS} ranks, not {len(self._table)} lists")
        for rank, experts in enumerate(self._table):
            if min(experts, default=0) < 0:
                raise ValueError(f"table[{rank}] holds {min(experts)}, but experts are numbered from 0")
        if not (held := {expert for experts in self._table for expert in experts}):
            raise ValueError("table holds no expert")
        if missing := set(range(len(held))) - held:
            raise ValueError(f"no rank holds expert {min(missing)}, though the table's ids go up to {max(held)}")
        self._num_experts = len(held)

    @staticmethod
    def contiguous(num_experts: int, num_ranks: int, num_redundant: int = 0) -> "Placement":
        """A run of experts on each rank, as without a placement. Redundant experts make the runs overlap."""
        counts, plain = _counts(num_experts, num_ranks, num_redundant), Runs.even(num_experts, num_ranks)
        firsts = [min(plain.experts_of(rank).start, num_experts - count) for rank, count in enumerate(counts)]
        return Placement(range(first, first + count) for first, count in zip(firsts, counts, strict=True))

    @staticmethod
    def balanced(
        load: Iterable[float],
        num_ranks: int,
        num_redundant: int = 0,
        *,
        previous: "Placement | None" = None,
        hosts: Iterable[Iterable[int]] | None = None,
        group_size: int = 1,
    ) -> "Placement":
        """Evens out the ranks' shares of `load` [E], with `num_redundant` further replicas of the busiest experts.

        Each rank gets as many experts as in `previous`, and keeps most of those; without it, as many as in
        `contiguous`. `hosts` lists each host's ranks: each `group_size` successive experts, with all their replicas,
        then lie on one host. The same arguments give the same result in every process.
        """
        loads = _checked_load(load)
        check_count("group_size", group_size, 1)
        if previous is None:
            rows = [[balancing.VACANT] * count for count in _counts(len(loads), num_ranks, num_redundant)]
        else:
            check_placement("previous", previous, len(loads), num_ranks)
            if previous.num_redundant != num_redundant:
                raise ValueError(f"previous has {previous.num_redundant} redundant experts, not {num_redundant}")
            rows = previous.table
        if hosts is None:
            if group_size != 1:
                raise ValueError("group_size goes with hosts=")
            return Placement(balancing.over_ranks(dict(enumerate(loads)), rows))
        ranks_of = [list(ranks) for ranks in _lists_of_integers("hosts", hosts)]
        if sorted(rank for ranks in ranks_of for rank in ranks) != list(range(num_ranks)) or not all(ranks_of):
            raise ValueError(f"hosts must share out the ranks from 0 to {num_ranks - 1}, but is {ranks_of}")
        if len(loads) % group_size:
            raise ValueError(f"group_size must divide the {len(loads)} experts, but is {group_size}")
        return Placement(balancing.over_hosts(loads, rows, ranks_of, group_size))

    @property
    def num_experts(self) -> int:
        return self._num_experts

    @property
    def num_ranks(self) -> int:
        return len(self._table)

    @property
    def num_redundant(self) -> int:
        """How many more physical experts there are than logical ones."""
        return sum(map(len, self._table)) - self._num_experts

    @property
    def table(self) -> list[list[int]]:
        return [list(experts) for experts in self._table]

    def experts(self, rank: int) -> list[int]:
        """A rank's logical experts, in local order. `weight[placement.experts(rank)]` is its part of a stack."""
        if not 0 <= operator.index(rank) < self.num_ranks:
            raise ValueError(f"rank must be from 0 to {self.num_ranks - 1}, not {rank}")
        return list(self._table[rank])

    def imbalance(self, load: Iterable[float]) -> float:
        """The busiest rank's share of `load` [E], over the mean share. 1 is even."""
        if len(loads := _checked_load(load)) != self._num_experts:
            raise ValueError(f"load must have a number for each of the {self._num_experts} experts, not {len(loads)}")
        shares = balancing.rank_loads(dict(enumerate(loads)), self.table)
        return max(shares) * len(shares) / sum(shares) if any(shares) else 1.0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Placement) and self._table == other._table

    def __hash__(self) -> int:
        return hash(self._table)

    def __repr__(self) -> str:
        """Ranks compare this, so it has a digest of the table."""
        digest = hashlib.blake2b(repr(self._table).encode(), digest_size=8).hexdigest()
        return f"Placement({self._num_experts} + {self.num_redundant} experts on {self.num_ranks} ranks, {digest})"


def check_placement(name: str, placement: Placement, num_experts: int, num_ranks: int) -> None:
    if not isinstance(placement, Placement):
        raise TypeError(f"{name} must be a crossrank.ep.Placement, not {type(placement).__name__}")
    if (placement.num_experts, placement.num_ranks) != (num_experts, num_ranks):
        raise ValueError(
            f"{name} must place {num_experts} experts on {num_ranks} ranks, "
            f"not {placement.num_experts} on {placement.num_ranks}"
        )


def most_redundant(num_experts: int, num_ranks: int) -> int:
    """With this many, every rank holds every expert."""
    return num_experts * (num_ranks - 1)


def _counts(num_experts: int, num_ranks: int, num_redundant: int) -> list[int]:
    check_count("num_experts", num_experts, 1)
    check_count("num_ranks", num_ranks, 1)
    check_count("num_redundant", num_redundant, 0)
    if num_ranks > MAX_RANKS:
        raise ValueError(f"num_ranks can be at most {MAX_RANKS}, not {num_ranks}")
    if num_redundant > (most := most_redundant(num_experts, num_ranks)):
        raise ValueError(f"num_redundant is {num_redundant}, but with {most} every rank holds every expert already")
    return Runs.even(num_experts + num_redundant, num_ranks).counts


def _checked_load(load: Any) -> list[int]:
    """As integers in the same proportions, so that no sum depends on its order."""
    values = load.tolist() if hasattr(load, "tolist") else load
    values = list(values) if isinstance(values, Iterable) and not isinstance(values, dict | set) else [None]
    if not all(isinstance(value, numbers.Real) for value in values):
        raise TypeError("load must be a tensor or a sequence with one number for each expert")
    if not values:
        raise ValueError("load is empty, but needs a number for each expert")
    for expert, value in enumerate(values):
        if not 0 <= value < math.inf:
            raise ValueError(f"load[{expert}] is {value}, but a load is finite and not negative")
    largest = float(max(values)) or 1.0
    return [round(float(value) / largest * 2**40) for value in values]


def _lists_of_integers(name: str, lists: Any) -> tuple[tuple[int, ...], ...]:
    try:
        rows = lists.tolist() if hasattr(lists, "tolist") else lists
        return tuple(tuple(map(operator.index, row)) for row in rows)
    except TypeError:
        raise TypeError(f"{name} must be a list of lists of integers") from None
