"""Joining a job whose processes something else has started."""

import os

import torch.distributed as dist

from crossrank.runtime import devices
from crossrank.runtime.connect import launchers, places, rendezvous
from crossrank.runtime.group import Group, check_settings, form
from crossrank.runtime.health import lifeline


def under_launcher() -> bool:
    """Whether this process is one rank of several already. If not, a command starts its own."""
    return dist.get_world_size() > 1 if dist.is_initialized() else launchers.find_several() is not None


def init(device: devices.DeviceLike = None, timeout: float = 600.0) -> Group:
    """Join the job's other processes: those of torchrun, mpirun, srun or `crossrank run`, or of `torch.distributed`.

    Local ranks take the GPUs in turn, unless `device` has an index. `timeout` bounds each wait for a peer, in seconds.
    """
    if dist.is_initialized():
        assert dist.group.WORLD is not None
        return Group.from_process_group(dist.group.WORLD, device=device, timeout=timeout)
    if (place := launchers.find()) is None:
        raise ValueError(
            "crossrank.init found no launcher. Start the program with `crossrank run -n 2 PROGRAM`, torchrun, mpirun "
            "or srun, initialise torch.distributed first, or let crossrank.launch start the ranks"
        )
    chosen = devices.resolve(device)
    check_settings(place.size, timeout)
    lifeline.inherit()
    if place.local_job or place.size == 1:
        meeting = rendezvous.on_this_host(place.local_job or str(os.getpid()), place.rank, place.size, timeout)
    else:
        store = rendezvous.find_store(*launchers.master_of(place), place.rank, timeout)
        meeting = rendezvous.through_store(store, place.rank, place.size, timeout)
    with meeting as meet:
        return form(place.rank, place.size, places.claim_device(chosen, place, meet), timeout, meet)
