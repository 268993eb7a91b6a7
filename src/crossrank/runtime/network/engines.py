"""Private Gloo and NCCL groups, which move the bytes that cross the network.

Those of their calls that block are made in workers.
"""

import contextlib
import ctypes
import datetime
import functools
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from crossrank.runtime import settings
from crossrank.runtime.connect.addresses import Interface
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.toolchain import torch_private

Pieces = list[tuple[int, torch.Tensor, int]]  # peers, contiguous tensors and tags

_FOREVER = datetime.timedelta(days=30)  # the caller keeps the time
LANE_TAG, _NEVER_SENT, FIRST_FREE_TAG = 1, 2, 3
GATHERED_BYTES = 1 << 20  # the least that a step moves by an all-gather
_UINT8 = 1  # NCCL's number for the type
_open: set["Gloo | Nccl"] = set()


@dataclass
class Transfer:
    sends: Pieces
    receives: Pieces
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
    takes_cuda = is_captured = False

    def __init__(self, control: Control, interface: Interface) -> None:
        self._control, self._address = control, interface.address
        self._store = ControlStore(control, "gloo", list(range(control.size)))
        self._group: Any = None
        _open.add(self)

    def connect(self) -> None:
        kind: Any = dist.ProcessGroupGloo
        with _new_threads_never_preempt():
            device = kind.create_device(hostname=self._address, lazy_init=False)
        # This limits only the set-up, in which Gloo waits five times as long for a connection, and can't be stopped.
        options = torch_private.gloo_options(device, datetime.timedelta(seconds=max(self._control.timeout / 5, 1)))
        self._group = kind(self._store, self._control.rank, self._control.size, options)

    def move(self, transfer: Transfer) -> None:
        self.post(transfer)()

    def post(self, transfer: Transfer) -> Callable[[], None]:
        """Start it. The function returned blocks until it has ended, and raises whatever went wrong."""
        works, group, refusal = [], self._group, None
        try:
            for post, pieces in ((group.recv, transfer.receives), (group.send, transfer.sends)):
                for peer, tensor, tag in pieces:
                    transfer.awaited = [peer]
                    works.append((peer, post([tensor], peer, tag)))
        except RuntimeError as error:
            refusal = error

        def wait() -> None:
            try:
                if refusal:
                    raise refusal
                for peer, work in works:
                    transfer.awaited = [peer]
                    work.wait(_FOREVER)
            except RuntimeError:
                self.abort()  # while `works` still holds the buffers that Gloo may be using
                raise

        return wait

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
        self._remote = sorted({dst for src, dst in pairs if src == control.rank})
        self._aborting, self._launching = threading.Lock(), threading.Lock()
        self._communicator: ctypes.c_void_p | None = None  # of all ranks, until it is aborted
        self.is_captured = False
        # In blocking mode PyTorch starts none of the threads that end the process when a transfer takes too long.
        with settings.environment(TORCH_NCCL_BLOCKING_WAIT="1", TORCH_NCCL_ASYNC_ERROR_HANDLING="0"):
            for channel, members in [(0, self._everyone), *((1, pair) for pair in pairs)]:
                self._stores.append(store := ControlStore(control, f"nccl {channel} {members}", list(members)))
                options = torch_private.nccl_options(_FOREVER)
                group = dist.ProcessGroupNCCL(store, members.index(control.rank), len(members), options)
                self._groups[channel, members] = group
        _open.add(self)

    def connect(self) -> None:
        """A pair's first message blocks the host until both are there, so each pair exchanges one now."""
        self._connect(self._groups[0, self._everyone])
        bytes_ = torch.zeros(2, self._control.size, 1, dtype=torch.uint8, device=self._device)
        sends, receives = ([(peer, side[peer], 0) for peer in self._remote] for side in bytes_)
        self._move(Transfer(sends, receives), 0, self._everyone)
        if self._control.size == 2:
            halves = torch.zeros(2, GATHERED_BYTES, dtype=torch.uint8, device=self._device)
            self._await(self._groups[0, self._everyone].allgather([list(halves)], [halves[0].clone()]))
        self._communicator = ctypes.c_void_p(torch_private.nccl_communicator(self._groups[0, self._everyone]))

    def move(self, transfer: Transfer) -> None:
        """A lane's message."""
        rank = self._control.rank
        self._move(transfer, 1, (rank, transfer.sends[0][0]) if transfer.sends else (transfer.receives[0][0], rank))

    def enqueue(
        self, stream: int, messages: Sequence[tuple[bool, int, int, int, int]], bases: Sequence[int], gathered: int
    ) -> None:
        """Each message is: whether it is sent, which of `bases` it counts from, its offset, its bytes and its peer.

        `gathered` bytes of each rank also go from the first base to the second. This calls NCCL itself: PyTorch would
        take as long again, and go through a stream of its own.
        """
        library, failure = _library(), 0
        with self._launching:
            if (communicator := self._communicator) is None:
                return  # the group has failed, which the kernels around this one see
            library.ncclGroupStart()
            try:
                for sent, base, offset, nbytes, peer in messages:
                    post = library.ncclSend if sent else library.ncclRecv
                    failure = post(bases[base] + offset, nbytes, _UINT8, peer, communicator, stream) or failure
                if gathered:
                    failure = library.ncclAllGather(*bases[:2], gathered, _UINT8, communicator, stream) or failure
            finally:
                failure = library.ncclGroupEnd() or failure
        if failure:
            raise ConnectionError(f"NCCL says: {library.ncclGetErrorString(failure).decode()}")

    def _move(self, transfer: Transfer, channel: int, members: tuple[int, ...]) -> None:
        group = self._groups[channel, members]
        self._connect(group)

        def post_all() -> None:
            for post, pieces in ((group.recv, transfer.receives), (group.send, transfer.sends)):
                for peer, tensor, _ in pieces:
                    post([tensor], members.index(peer), 0)

        with torch.cuda.stream(transfer.stream):
            self._await(torch_private.coalesced(group, post_all))

    @staticmethod
    def _await(work: Any) -> None:
        while not work.is_completed():
            time.sleep(0)
        work.wait(_FOREVER)

    def abort(self) -> None:
        """Also the way to leave: unlike an orderly shutdown, it waits for no peer.

        All communicators go at once, since freeing one waits for the device, where another's kernel may be stuck.
        """
        with self._aborting:
            self._communicator, groups, self._groups = None, self._groups, {}
            if self._launching.acquire(timeout=0.2):  # a launch may be blocked behind the kernel that is to end
                self._launching.release()
            threads = [threading.Thread(target=group.abort, daemon=True) for group in groups.values()]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def close(self) -> None:
        self.abort()
        self._connected.clear()
        _open.discard(self)

    def _connect(self, group: Any) -> None:
        torch.cuda.set_device(self._device)
        if group not in self._connected:
            group.eager_connect_single_device(self._device)
            self._connected.append(group)


@functools.cache
def _library() -> ctypes.CDLL:
    """The NCCL that PyTorch is linked to."""
    library = ctypes.CDLL(torch_private.native_library())
    for post in library.ncclSend, library.ncclRecv:
        post.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p]
    library.ncclAllGather.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_size_t, ctypes.c_int, *[ctypes.c_void_p] * 2]
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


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
