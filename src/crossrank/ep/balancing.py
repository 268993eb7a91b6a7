"""The search behind `Placement.balanced`: give the busiest experts replicas, then swap until the ranks are even.

Loads are integers and ties go to the first candidate, so every process finds the same answer. A *row* is a rank's list
of experts. It keeps its length, and an expert that stays keeps its place, since each change is a weight to move.
"""

import collections
import heapq
from collections.abc import Mapping

import numpy as np

VACANT = -1
_EVEN_ENOUGH = 1.005  # times the mean

Rows = list[list[int]]


def rank_loads(loads: Mapping[int, int], rows: Rows) -> list[int]:
    replicas = collections.Counter(expert for row in rows for expert in row)
    return [sum(loads[expert] // replicas[expert] for expert in row) for row in rows]


def over_ranks(loads: Mapping[int, int], rows: Rows) -> Rows:
    """Rows that hold just the experts of `loads`."""
    replicas = _count_replicas(loads, sum(map(len, rows)), len(rows))
    shares = {expert: load // replicas[expert] for expert, load in loads.items()}
    return _even_out(_fill(rows, replicas, shares), shares, [1] * len(rows))


def over_hosts(loads: list[int], rows: Rows, hosts: list[list[int]], group_size: int) -> Rows:
    """First the groups of experts over the hosts, and then each host's experts over its ranks."""
    shares = {first: sum(loads[first : first + group_size]) for first in range(0, len(loads), group_size)}
    rooms = [sum(len(rows[rank]) for rank in ranks) for ranks in hosts]
    groups = []  # each is known by its first expert
    for ranks, count in zip(hosts, _count_groups(rooms, len(shares), group_size), strict=True):
        held = collections.Counter(e - e % group_size for rank in ranks for e in rows[rank] if e != VACANT)
        groups.append(([first for first, _ in held.most_common()] + [VACANT] * count)[:count])
    groups = _even_out(_fill(groups, dict.fromkeys(shares, 1), shares), shares, [len(ranks) for ranks in hosts])
    placed: dict[int, list[int]] = {}
    for ranks, firsts in zip(hosts, groups, strict=True):
        own = {expert: loads[expert] for first in sorted(firsts) for expert in range(first, first + group_size)}
        placed.update(zip(ranks, over_ranks(own, [rows[rank] for rank in ranks]), strict=True))
    return [placed[rank] for rank in range(len(rows))]


def _count_groups(rooms: list[int], num_groups: int, group_size: int) -> list[int]:
    """For each host, in proportion to its room for experts."""
    counts = [0] * len(rooms)
    for _ in range(num_groups):
        if fitting := [host for host, room in enumerate(rooms) if (counts[host] + 1) * group_size <= room]:
            counts[min(fitting, key=lambda host: counts[host] / rooms[host])] += 1
    if sum(counts) < num_groups or any(room and not count for room, count in zip(rooms, counts, strict=True)):
        raise ValueError(
            f"{num_groups} groups of {group_size} experts can't be shared out whole among hosts that hold {rooms}"
        )
    return counts


def _count_replicas(loads: Mapping[int, int], total: int, num_ranks: int) -> dict[int, int]:
    """Each further one goes to the expert whose replicas are busiest, unless it has one for every rank."""
    replicas = dict.fromkeys(loads, 1)
    queue = sorted((1 // num_ranks, -load, 1, expert) for expert, load in loads.items())
    for _ in range(total - len(loads)):
        expert = queue[0][-1]
        count = replicas[expert] = replicas[expert] + 1
        heapq.heapreplace(queue, (count // num_ranks, -(loads[expert] // count), count, expert))
    return replicas


def _fill(rows: Rows, replicas: Mapping[int, int], shares: Mapping[int, int]) -> Rows:
    """Keeps the replicas that are still wanted, and puts the missing ones into the other places, largest first."""
    missing, rows = collections.Counter(replicas), [list(row) for row in rows]
    for row in rows:
        for place, expert in enumerate(row):
            if missing[expert] and expert not in row[:place]:
                missing[expert] -= 1
            else:
                row[place] = VACANT
    totals = [sum(shares.get(expert, 0) for expert in row) for row in rows]
    for expert in sorted(missing.elements(), key=lambda expert: (-shares[expert], expert)):
        *_, index = min((expert in row, totals[index], index) for index, row in enumerate(rows) if VACANT in row)
        rows[index][rows[index].index(VACANT)] = expert
        totals[index] += shares[expert]
    return rows


def _even_out(rows: Rows, shares: Mapping[int, int], sizes: list[int]) -> Rows:
    """Makes the swap that relieves the busiest row most, until none does. A row's load counts over its size."""
    items = np.array([item for row in rows for item in row], np.int64)
    weights = np.array([shares[item] for item in items.tolist()], np.int64)
    owners, size_of = np.repeat(np.arange(len(rows)), [len(row) for row in rows]), np.array(sizes)
    totals = np.array([sum(shares[item] for item in row) for row in rows], np.int64)
    enough = int(totals.sum()) / sum(sizes) * _EVEN_ENOUGH
    while (levels := totals / size_of).max() > enough:
        own = np.flatnonzero(owners == (busiest := levels.argmax()))
        relief = weights[own, None] - weights
        peaks = np.maximum((totals[busiest] - relief) / size_of[busiest], (totals[owners] + relief) / size_of[owners])
        # Two replicas on one rank would only have their weights read twice.
        for index, item in enumerate(items[own]):
            peaks[index, np.isin(owners, owners[items == item])] = np.inf
        peaks[:, np.isin(items, items[own])] = np.inf
        mine, theirs = np.unravel_index(peaks.argmin(), peaks.shape)
        if peaks[mine, theirs] >= levels[busiest]:
            break
        totals[busiest] -= relief[mine, theirs]
        totals[owners[theirs]] += relief[mine, theirs]
        for values in items, weights:
            values[[own[mine], theirs]] = values[[theirs, own[mine]]]
    return [items[owners == index].tolist() for index in range(len(rows))]
