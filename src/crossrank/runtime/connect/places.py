"""A process's place in a `torch.distributed` group, and the GPU that goes with a place."""

import contextlib

import torch
import torch.distributed as dist

from crossrank.runtime import devices
from crossrank.runtime.connect import launchers, rendezvous
from crossrank.runtime.connect.launchers import Place
from crossrank.runtime.connect.mesh import Rendezvous
from crossrank.runtime.connect.topology import host_identity
from crossrank.runtime.health import lifeline
from crossrank.toolchain import torch_private


def in_process_group(pg: "dist.ProcessGroup") -> Place:
    if isinstance(pg, int) and pg == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this process isn't a member of that torch.distributed group")
    if not isinstance(pg, dist.ProcessGroup):
        raise TypeError(f"pg must be a torch.distributed group, such as dist.group.WORLD, not {type(pg).__name__}")
    launched = None
    with contextlib.suppress(ValueError):  # only the local rank is wanted, which the ranks can count themselves
        launched = launchers.find()
    return Place("torch.distributed", pg.rank(), pg.size(), launched and launched.local_rank)


def meet_process_group(
    pg: "dist.ProcessGroup", place: Place, timeout: float
) -> contextlib.AbstractContextManager[Rendezvous]:
    """Through the group's store, which every backend has, and whose waits can be bounded."""
    lifeline.inherit()
    return rendezvous.through_store(torch_private.store_of(pg), place.rank, place.size, timeout)


def claim_device(device: torch.device, place: Place, meet: Rendezvous) -> torch.device:
    """Collective. Where no launcher numbers a host's ranks, they count themselves."""
    hosts = meet(host_identity())
    local_rank = hosts[: place.rank].count(hosts[place.rank]) if place.local_rank is None else place.local_rank
    return devices.claim(device, local_rank)
