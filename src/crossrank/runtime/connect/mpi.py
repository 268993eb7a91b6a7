"""A group of the ranks of an mpi4py communicator."""

import json
import time
from typing import Any

import numpy as np

from crossrank.runtime import devices
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.group import Group, form
from crossrank.runtime.health import failures


def join_communicator(comm: Any, device: devices.DeviceLike, timeout: float = 600.0) -> Group:
    """Collective over `comm`. A CUDA device without an index goes by the rank, in turn."""
    rank, size = comm.Get_rank(), comm.Get_size()

    def wait(request: Any) -> None:
        patience, others = failures.Patience(rank, SET_UP, timeout), [peer for peer in range(size) if peer != rank]
        while not request.Test():
            patience.keep_waiting(others)  # MPI doesn't say which of them is late
            time.sleep(0.0002)

    def rendezvous(value: Any) -> list[Any]:
        # Buffers, because mpi4py's own allgather would unpickle what peers send.
        text, lengths = json.dumps(value).encode(), np.empty(size, np.int64)
        length = np.array([len(text)], np.int64)
        wait(comm.Iallgather(length, lengths))
        padded, texts = text.ljust(lengths.max()), np.empty((size, lengths.max()), np.uint8)
        wait(comm.Iallgather(padded, texts))
        return [json.loads(row.tobytes()) for row in texts]

    return form(rank, size, devices.claim(devices.resolve(device), rank), timeout, rendezvous)
