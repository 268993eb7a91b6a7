"""Ranks and buffers."""

import importlib
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from crossrank import collectives
from crossrank.runtime.connect.mpi import join_communicator
from crossrank.runtime.group import Group

_dropped: list[Group] = []


class Communicator:
    """MSCCL++ has no call that closes one, so a dropped one's group is closed when the next is made, or at exit.

    Not at once: the garbage collector may run in the group's own watchdog thread, or during a graph's capture.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        weakref.finalize(self, _dropped.append, group).atexit = False


class CommGroup:
    """The ranks of an mpi4py communicator, each on its current CUDA device, or without a GPU on the CPU."""

    def __init__(self, mpi_comm: Any) -> None:
        if not hasattr(mpi_comm, "Iallgather"):
            raise TypeError(f"mpi_comm must be an mpi4py communicator, not {type(mpi_comm).__name__}")
        while _dropped:
            _dropped.pop().close()
        group = join_communicator(
            mpi_comm, f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
        )
        self.communicator, self.my_rank, self.nranks = Communicator(group), group.rank, group.size

    def barrier(self) -> None:
        """Wait on the host until every rank has called this."""
        collectives.barrier(self.communicator.group)
        self.communicator.group.synchronize()


def GpuBuffer(shape: int | Sequence[int], dtype: Any = float) -> Any:
    """A CuPy array of zeros on the current device. Any device memory will do for an algorithm."""
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError:
        raise ModuleNotFoundError("GpuBuffer needs CuPy: pip install cupy-cuda13x (or 12x)", name="cupy") from None
    return cupy.zeros(shape, dtype)
