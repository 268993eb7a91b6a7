"""Private Gloo and NCCL groups, which move the bytes that cross the network.

Their calls block, so `Network` makes them in workers. Nothing here is called before the ranks have agreed on sizes.
"""

import contextlib
import ctypes
import datetime
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from crossrank.runtime import settings
from crossrank.runtime.connect.addresses import Interface
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.toolchain import torch_private

Pieces = list[tuple[int, torch.Tensor]]  # peers and contiguous tensors; those for one peer keep their order

_FOREVER = datetime.timedelta(days=30)  # the caller keeps the time
_NEVER_SENT = 2  # a tag that is no channel's
_open: set["Gloo | Nccl"] = set()


@dataclass
class Transfer:
    sends: Pieces
    receives: Pieces
    channel: int
    stream: torch.cuda.Stream | None = None
    awaited: list[int] = field(default_factory=list)  # the peers to name if it stalls or fails now


class ControlStore(dist.Store):
    """As much of a store as the engines' set-up uses, over the control connections, so that no rank is a server."""

    def __init__(self, control: Control, name: str, members: list[int]) -> None:
        super().__init__()
        self._control, self._channel = control, f"store {name}"
        self._heard = {peer: 0 for peer in members if peer != control.rank}
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else bytes(value)
        for peer in self._heard:
            self._control.send(peer, [key, self._values[key].hex()], channel=self._channel)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._values[key]

    def wait(self, keys: list[str], timeout: datetime.timedelta | None = None) -> None:
        def missing() -> list[int]:
            return [] if self.check(keys) else [p for p, n in self._heard.items() if n == min(self._heard.values())]

        self._control.wait(missing, SET_UP)

    def check(self, keys: list[str]) -> bool:
        for peer in self._heard:
            messages = self._control.inbox(peer, self._channel)
            while messages:
                key, value = messages.popleft()
                self._values[key] = bytes.fromhex(value)
                self._heard[peer] += 1
        return all(key in self._values for key in keys)

    def clone(self) -> "ControlStore":
        return self


class Gloo:
    name = "Gloo"
    takes_cuda = False

    def __init__(self, control: Control, interface: Interface) -> None:
        self._control, self._address = control, interface.address
        self._store = ControlStore(control, "gloo", list(range(control.size)))
        self._group: Any = None
        _open.add(self)

    def connect(self) -> None:
        kind: Any = dist.ProcessGroupGloo
        with _new_threads_never_preempt():
            device = kind.create_device(hostname=self._address, lazy_init=False)
        options = torch_private.gloo_options(device, datetime.timedelta(seconds=max(self._control.timeout, 1)))
        self._group = kind(self._store, self._control.rank, self._control.size, options)

    def move(self, transfer: Transfer) -> None:
        works, group = [], self._group
        try:
            for post, pieces in ((group.recv, transfer.receives), (group.send, transfer.sends)):
                for peer, tensor in pieces:
                    transfer.awaited = [peer]
                    works.append((peer, post([tensor], peer, transfer.channel)))
            for peer, work in works:
                transfer.awaited = [peer]
                work.wait(_FOREVER)
        except RuntimeError:
            self.abort()  # while `works` still holds the buffers that Gloo may be using
            raise

    def abort(self) -> None:
        """End every transfer. Gloo has no call for that, but it fails them all when any wait times out."""
        group, control = self._group, self._control
        for peer in set(range(control.size)) - {control.rank} if group else ():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(datetime.timedelta(milliseconds=1))

    def close(self) -> None:
        self._group = None
        _open.discard(self)


class Nccl:
    """A communicator runs one transfer at a time, so each ordered pair has its own for send and receive."""

    name = "NCCL"
    takes_cuda = True

    def __init__(self, control: Control, device: torch.device, pairs: list[tuple[int, int]]) -> None:
        self._control, self._device = control, device
        self._everyone = tuple(range(control.size))
        self._groups: dict[tuple[int, tuple[int, ...]], Any] = {}
        self._stores: list[ControlStore] = []
        self._connected: list[Any] = []
        self._aborting = threading.Lock()
        # In blocking mode PyTorch starts none of the threads that end the process when a transfer takes too long.
        with settings.environment(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
            for channel, members in [(0, self._everyone), *((1, pair) for pair in pairs)]:
                self._stores.append(store := ControlStore(control, f"nccl {channel} {members}", list(members)))
                options = torch_private.nccl_options(_FOREVER)
                group = dist.ProcessGroupNCCL(store, members.index(control.rank), len(members), options)
                self._groups[channel, members] = group
        _open.add(self)

    def connect(self) -> None:
        self._connect(self._groups[0, self._everyone])

    def move(self, transfer: Transfer) -> None:
        members, rank = self._everyone, self._control.rank
        if transfer.channel:
            members = (rank, transfer.sends[0][0]) if transfer.sends else (transfer.receives[0][0], rank)
        group = self._groups[transfer.channel, members]
        self._connect(group)

        def post_all() -> None:
            for post, pieces in ((group.recv, transfer.receives), (group.send, transfer.sends)):
                for peer, tensor in pieces:
                    post([tensor], members.index(peer), 0)

        with torch.cuda.stream(transfer.stream):
            work = torch_private.coalesced(group, post_all)
            while not work.is_completed():
                time.sleep(0)
            work.wait(_FOREVER)

    def abort(self) -> None:
        """Also the way to leave: unlike an orderly shutdown, it waits for no peer."""
        with self._aborting:
            while self._groups:
                self._groups.popitem()[1].abort()

    def close(self) -> None:
        self.abort()
        self._connected.clear()
        _open.discard(self)

    def _connect(self, group: Any) -> None:
        torch.cuda.set_device(self._device)
        if group not in self._connected:
            group.eager_connect_single_device(self._device)
            self._connected.append(group)


@contextlib.contextmanager
def _new_threads_never_preempt() -> Iterator[None]:
    """Gloo's socket thread spins on a lock, so if it preempts the holder both lose a whole time slice, about 4 ms."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _keep_in_child() -> None:
    """In a forked child an engine's destructor would wait for threads that are gone, and disturb the parent."""
    for engine in _open:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))


os.register_at_fork(after_in_child=_keep_in_child)
