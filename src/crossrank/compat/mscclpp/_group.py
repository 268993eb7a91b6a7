"""Ranks."""

import datetime
import socket
import weakref
from typing import Any

import torch.distributed as dist

from crossrank import collectives
from crossrank.runtime.connect import rendezvous
from crossrank.runtime.connect.mpi import join_communicator
from crossrank.runtime.group import Group, check_settings, form
from crossrank.runtime.memory.bare import current_device

_TIMEOUT = 600.0
_dropped: list[Group] = []


class Communicator:
    """MSCCL++ has no call that closes one, so a dropped one's group is closed when the next is made, or at exit.

    Not at once: the garbage collector may run in the group's own watchdog thread, or during a graph's capture.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        weakref.finalize(self, _dropped.append, group).atexit = False


class CommGroup:
    """Each rank is on its current CUDA device, or without a GPU on the CPU.

    The ranks are those of an mpi4py communicator or of a torch.distributed group, or `size` processes that meet at
    `interfaceIpPortTrio`: "interface:address:port" or "address:port", where rank 0 listens.
    """

    def __init__(
        self,
        mpi_comm: Any = None,
        torch_group: "dist.ProcessGroup | None" = None,
        interfaceIpPortTrio: str = "",
        rank: int | None = None,
        size: int | None = None,
    ) -> None:
        if mpi_comm is not None and not hasattr(mpi_comm, "Iallgather"):
            raise TypeError(f"mpi_comm must be an mpi4py communicator, not {type(mpi_comm).__name__}")
        while _dropped:
            _dropped.pop().close()
        if mpi_comm is not None:
            group = join_communicator(mpi_comm, current_device())
        elif torch_group is not None:
            group = Group.from_process_group(torch_group, device=current_device())
        elif interfaceIpPortTrio and rank is not None and size is not None:
            group = _join_at(interfaceIpPortTrio, rank, size)
        else:
            raise TypeError(
                "a CommGroup needs an mpi4py communicator, torch_group, or interfaceIpPortTrio with rank and size"
            )
        self.communicator, self.my_rank, self.nranks = Communicator(group), group.rank, group.size
        self.nranks_per_node = sum(peer == group.rank or group.transport(peer) != "NET" for peer in range(group.size))

    def barrier(self) -> None:
        """Wait on the host until every rank has called this."""
        collectives.barrier(self.communicator.group)
        self.communicator.group.synchronize()


def _join_at(trio: str, rank: int, size: int) -> Group:
    check_settings(size, _TIMEOUT)
    *_, host, port = "", *trio.split(":")
    if not (host and port.isdecimal() and 0 <= rank < size):
        raise ValueError(f"expected '[interface:]address:port' and a rank below {size}, not {trio!r} and {rank}")
    store: dist.Store
    if rank == 0:
        store = rendezvous.serve_store_on(socket.create_server((host, int(port))), _TIMEOUT)
    else:
        store = dist.TCPStore(host, int(port), timeout=datetime.timedelta(seconds=_TIMEOUT))
    with rendezvous.through_store(store, rank, size, _TIMEOUT) as meet:
        return form(rank, size, current_device(), _TIMEOUT, meet)
