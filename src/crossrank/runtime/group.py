"""A set of ranks that make their calls together, as its user sees it."""

import atexit
import contextlib
import math
import operator
import os
import sys
from collections.abc import Sequence
from types import TracebackType
from typing import Any

import torch
import torch.distributed as dist

from crossrank.errors import Error
from crossrank.runtime import devices
from crossrank.runtime.connect import places
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.mesh import Rendezvous
from crossrank.runtime.health import failures
from crossrank.runtime.health.status import MAX_RANKS
from crossrank.runtime.internals import CLOSED_MEANWHILE, Internals
from crossrank.runtime.membership import Membership

LONGEST_TIMEOUT = 1e6

open_groups: dict[int, "Group"] = {}  # by handle
_inherited: list["Group"] = []  # kept, so that a forked child frees nothing of its parent's


class Group:
    """Made by `launch`, `init`, `Group.from_process_group`, `Group.split` or `Group.regroup`.

    Calls from several threads are made one at a time, in the order of their arrival.
    """

    rank: int
    size: int
    device: torch.device
    previous_ranks: list[int] | None  # after `regroup`, each rank's number in the group before
    internals: Internals  # for crossrank's own layers; not public

    def __init__(self) -> None:
        raise TypeError("a Group is made by crossrank.launch, crossrank.init, Group.from_process_group or Group.split")

    @staticmethod
    def from_process_group(
        pg: "dist.ProcessGroup", *, device: devices.DeviceLike = None, timeout: float = 600.0
    ) -> "Group":
        """Collective over a `torch.distributed` group of any backend: a Group of its ranks, numbered alike.

        No call is made on `pg`, and either group may outlive the other. Without `device`, a process that already uses
        CUDA keeps its current GPU, and the others take the GPUs in turn.
        """
        place, chosen = places.in_process_group(pg), devices.resolve(device)
        check_settings(place.size, timeout)
        with places.meet_process_group(pg, place, timeout) as meet:
            chosen = places.claim_device(devices.keep_current(chosen), place, meet)
            return form(place.rank, place.size, chosen, timeout, meet, dist.get_process_group_ranks(pg))

    def transport(self, peer: int) -> str:
        """How this rank reaches `peer`: "P2P", "SHM" or "NET"."""
        return self.internals.topology.transport(self.rank, self.internals.check_rank("peer", peer))

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Collective: a tensor that P2P peers reach without a copy. It stays valid after the group has closed."""
        sizes = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
        dtype = torch.empty(0, dtype=dtype).dtype
        if min(sizes, default=0) < 0:
            raise ValueError(f"a shape can't be negative: {sizes}")
        call, nbytes = f"empty({str(dtype).removeprefix('torch.')}{sizes})", math.prod(sizes) * dtype.itemsize
        internals = self.internals
        if self.device.type == "cuda" and not internals.island.all_direct:
            internals.turn.run(internals.agree, call)
            return torch.empty(sizes, dtype=dtype, device=self.device)
        return internals.turn.run(internals.allocate, nbytes, call).tensor()[:nbytes].view(dtype).view(sizes).detach()

    def split(self, color: int | None, *, key: int | None = None) -> "Group | None":
        """Collective: a new group of the ranks that gave the same color, ordered by key and then rank.

        A rank that gives None joins no group. The new group outlives this one.
        """
        mine = [None if color is None else operator.index(color), 0 if key is None else operator.index(key)]
        return self.internals.turn.run(_split, self, mine)

    def regroup(self, *, timeout: float | None = None) -> "Group":
        """After a `crossrank.Error`, on every rank that can: close this group, and return a group of those left.

        They keep their order. A rank that doesn't come within `timeout`, by default the group's, is left out, and gets
        a `RegroupError`. So do ranks that don't outnumber those that may be running out of their reach.
        """
        internals, control = self.internals, self.internals.control
        check_settings(self.size, patience := control.timeout if timeout is None else timeout)
        if internals.is_in_call or devices.is_capturing(self.device):
            raise ValueError("regroup() can't be called by a signal handler during a call, or in a graph's capture")
        if open_groups.pop(internals.handle, None) is None:
            raise ValueError("the group has been closed or regrouped, or belongs to the parent of this fork")
        internals.health.abort(failures.interrupted(self.rank, "its calls, by regroup()"))

        def close() -> None:
            with contextlib.suppress(Error):
                internals.close()

        def form_next(ranks: list[int], rendezvous: Rendezvous) -> Group:
            job_ranks = [control.job_ranks[rank] for rank in ranks]
            fresh = Control(ranks.index(self.rank), len(ranks), control.timeout, job_ranks)
            return _form(fresh, self.device, rendezvous, internals.membership, ranks)

        group = internals.successor = internals.membership.regroup(internals.health.error(), patience, close, form_next)
        return group

    def check(self) -> None:
        """Raise the group's error, if it has one, without waiting for queued work."""
        self.internals.health.check()

    def synchronize(self) -> None:
        """Wait for this rank's queued calls, then raise the group's error if it has one."""
        self.internals.synchronize()

    def close(self) -> None:
        """Finish queued calls and leave the group, without waiting for peers. Raises an error not yet raised."""
        if self.internals.is_in_call:  # that call still uses the memory, which a later close or the exit frees
            self.internals.health.interrupt(CLOSED_MEANWHILE)
        elif open_groups.pop(self.internals.handle, None) is not None:
            self.internals.close()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.internals.health.interrupt("the program")
        with contextlib.suppress(*[Error] if error else []):
            self.close()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device='{self.device}')"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process, and can't be pickled or copied")


def form(
    rank: int,
    size: int,
    device: torch.device,
    timeout: float,
    rendezvous: Rendezvous,
    job_ranks: list[int] | None = None,
) -> Group:
    """Collective: the group of the ranks that `rendezvous` gathers from. A subgroup's errors show its `job_ranks`."""
    check_settings(size, timeout)
    control = Control(rank, size, timeout, job_ranks)
    return _form(control, device, rendezvous, Membership(control), None)


def latest(group: Group) -> Group:
    """What has become of a group that may have regrouped."""
    while group.internals.successor:
        group = group.internals.successor
    return group


def _form(
    control: Control, device: torch.device, rendezvous: Rendezvous, membership: Membership, previous: list[int] | None
) -> Group:
    group = Group.__new__(Group)
    group.rank, group.size, group.device, group.previous_ranks = control.rank, control.size, device, previous
    group.internals = Internals(control, device, rendezvous, membership)
    open_groups[group.internals.handle] = group
    return group


def _split(parent: Group, mine: list[int | None]) -> Group | None:
    choices, control = parent.internals.gather(mine, "split()"), parent.internals.control
    if mine[0] is None:
        return None
    ranks = sorted((r for r in range(parent.size) if choices[r][0] == mine[0]), key=lambda r: choices[r][1])

    def rendezvous(value: Any) -> list[Any]:
        values = dict(zip(sorted(ranks), control.gather(value, "split()", ranks), strict=True))
        return [values[rank] for rank in ranks]

    with parent.internals.health.guard("split()"):
        job_ranks = [control.job_ranks[rank] for rank in ranks]
        return form(ranks.index(parent.rank), len(ranks), parent.device, control.timeout, rendezvous, job_ranks)


def check_settings(size: int, timeout: float) -> None:
    if not 1 <= operator.index(size) <= MAX_RANKS:
        raise ValueError(f"a group has from 1 to {MAX_RANKS} ranks, not {size}")
    if not 0 < timeout <= LONGEST_TIMEOUT:
        raise ValueError(f"the timeout must be more than 0 and at most a million seconds, not {timeout}")


@atexit.register
def close_all() -> None:
    with contextlib.ExitStack() as stack:
        for group in list(open_groups.values()):
            if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):  # it is what ends the program
                group.internals.health.interrupt("the program")
            stack.callback(group.close)


def _disown_all() -> None:
    while open_groups:
        _inherited.append(group := open_groups.popitem()[1])
        group.internals.disown()


os.register_at_fork(after_in_child=_disown_all)
