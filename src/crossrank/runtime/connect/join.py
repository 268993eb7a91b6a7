"""Joining a job whose processes something else has started."""

import contextlib
import os

import torch
import torch.distributed as dist

from crossrank.runtime import devices
from crossrank.runtime.connect import launchers, rendezvous
from crossrank.runtime.connect.topology import host_identity
from crossrank.runtime.group import Group, check_settings
from crossrank.runtime.health import lifeline


def under_launcher() -> bool:
    """Whether this process is one rank of several already. If not, a command starts its own."""
    return dist.get_world_size() > 1 if dist.is_initialized() else launchers.find_several() is not None


def init(device: devices.DeviceLike = None, timeout: float = 600.0) -> Group:
    """Join the job's other processes: those of torchrun, mpirun, srun or `crossrank run`, or of `torch.distributed`.

    Local ranks take the GPUs in turn, unless `device` has an index. `timeout` bounds each wait for a peer, in seconds.
    """
    place, chosen = _find_place(), devices.resolve(device)
    check_settings(place.size, timeout)
    lifeline.inherit()
    if dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        meeting = rendezvous.through_store(store, place.rank, place.size, timeout)
        if chosen == torch.device("cuda") and torch.cuda.is_initialized():  # the program has chosen its GPU
            chosen = torch.device("cuda", torch.cuda.current_device())
    elif place.local_job or place.size == 1:
        meeting = rendezvous.on_this_host(place.local_job or str(os.getpid()), place.rank, place.size, timeout)
    else:
        store = rendezvous.find_store(*launchers.master_of(place), place.rank, timeout)
        meeting = rendezvous.through_store(store, place.rank, place.size, timeout)
    with meeting as meet:
        hosts = meet(host_identity())
        local_rank = hosts[: place.rank].count(hosts[place.rank]) if place.local_rank is None else place.local_rank
        return Group._join(place.rank, place.size, devices.claim(chosen, local_rank), timeout, meet)


def _find_place() -> launchers.Place:
    if dist.is_initialized():
        place = None
        with contextlib.suppress(ValueError):  # only the local rank is wanted, which the ranks can count themselves
            place = launchers.find()
        return launchers.Place("torch.distributed", dist.get_rank(), dist.get_world_size(), place and place.local_rank)
    if (place := launchers.find()) is None:
        raise ValueError(
            "crossrank.init found no launcher. Start the program with `crossrank run -n 2 PROGRAM`, torchrun, mpirun "
            "or srun, initialise torch.distributed first, or let crossrank.launch start the ranks"
        )
    return place
