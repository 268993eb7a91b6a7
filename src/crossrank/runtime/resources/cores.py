"""Divides a host's CPUs among its ranks, and works out how many threads each of them can keep running."""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from crossrank.runtime import logs
from crossrank.runtime.resources import limits, numa


class Allowance(Protocol):
    """What a rank may run on."""

    @property
    def cores(self) -> Collection[int]: ...
    @property
    def quotas(self) -> Mapping[str, float]: ...


class Crowding(NamedTuple):
    cores: bool = False  # ranks outnumber their CPUs
    quota: bool = False  # ranks outnumber the CPUs' worth of time that a cgroup gives them


# By process id, since a fork starts afresh. A subgroup still shares the host with the rest of the job.
_crowding: dict[int, Crowding] = {}


def divide(size: int) -> list[list[int]]:
    """This process's CPUs in even shares, of whole cores within one NUMA node where possible.

    Ranks that outnumber the CPUs all get all of them.
    """
    cpus = os.sched_getaffinity(0)
    if size > len(cpus):
        return [sorted(cpus)] * size
    nodes = [_physical_cores(node) for node in numa.by_node(cpus).values()]
    if size > sum(map(len, nodes)):
        nodes = [[[cpu] for core in node for cpu in core] for node in nodes]
    if size < len(nodes):  # one node each would leave the others idle
        nodes = [[core for node in nodes for core in node]]
    counts = [0] * len(nodes)
    for _ in range(size):
        counts[max(range(len(nodes)), key=lambda n: len(nodes[n]) / (counts[n] + 1))] += 1
    each = min(len(node) // count for node, count in zip(nodes, counts, strict=True) if count)
    shares = [node[i * each :][:each] for node, count in zip(nodes, counts, strict=True) for i in range(count)]
    return [sorted(cpu for core in share for cpu in core) for share in shares]


def threads_each(size: int) -> int:
    """For `size` ranks that this process starts."""
    return max(1, min(limits.usable_cores() // size, *map(len, divide(size))))


def usable_together(ranks: Sequence[Allowance]) -> int:
    """`limits.usable_cores` for ranks of one host, which may be pinned apart."""
    cpus = {cpu for rank in ranks for cpu in rank.cores}
    return max(1, int(min(len(cpus), sum(_share(rank, ranks) for rank in ranks) + 1e-9)))


def settle(mine: Allowance, ranks: Sequence[Allowance]) -> Crowding:
    """Fit this process to its share of a host that it shares with `ranks`, which include it."""
    if os.getpid() not in _crowding:
        limits.bound_malloc_arenas()
        _fit_threads(max(1, int(_share(mine, ranks))))
    confined = sum(set(rank.cores) <= set(mine.cores) for rank in ranks)  # ranks that have no other CPUs
    few_cores = confined > len(mine.cores) or len({cpu for rank in ranks for cpu in rank.cores}) < len(ranks)
    # A quota that the ranks' CPUs can't use up never stops them.
    little_time = _quota_share(mine, ranks) < min(1, _core_share(mine, ranks))
    before = _crowding.get(os.getpid(), Crowding())
    _crowding[os.getpid()] = Crowding(before.cores or few_cores, before.quota or little_time)
    return _crowding[os.getpid()]


def _fit_threads(most: int) -> None:
    """PyTorch starts with a thread for each physical core, whatever the quota and however many ranks there are."""
    chosen = any(os.environ.get(name) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"))
    current = torch.get_num_threads()
    # Fewer than that can only be the program's own choice.
    if not chosen and current > most and current >= len(_physical_cores(os.sched_getaffinity(0))):
        logs.info("INIT", "lowering PyTorch's threads from %d to %d, this rank's share of the CPUs", current, most)
        torch.set_num_threads(most)


def _share(mine: Allowance, ranks: Sequence[Allowance]) -> float:
    """In CPUs."""
    return min(_core_share(mine, ranks), _quota_share(mine, ranks))


def _core_share(mine: Allowance, ranks: Sequence[Allowance]) -> float:
    return len(mine.cores) / sum(not set(mine.cores).isdisjoint(rank.cores) for rank in ranks)


def _quota_share(mine: Allowance, ranks: Sequence[Allowance]) -> float:
    shares = (quota / sum(key in rank.quotas for rank in ranks) for key, quota in mine.quotas.items())
    return min(shares, default=float("inf"))


def _physical_cores(cpus: Collection[int]) -> list[list[int]]:
    """These CPUs, with the hyperthreads of a core together."""
    cores: dict[str, list[int]] = {}
    for cpu in sorted(cpus):
        siblings = limits.read(limits.ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings or str(cpu), []).append(cpu)
    return list(cores.values())
