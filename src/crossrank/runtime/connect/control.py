"""Small JSON messages and file descriptors between a group's ranks, over one socket for each pair."""

import array
import collections
import contextlib
import copy
import json
import os
import select
import socket
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from crossrank.errors import Error
from crossrank.runtime.connect import addresses
from crossrank.runtime.health import failures

POLL_SECONDS = 0.02
_SPIN_SECONDS = 3e-4  # about what it costs to sleep and be woken on a virtual machine
_STRAGGLER_SECONDS = 0.5  # a lost rank is still named within a second
_open: "weakref.WeakSet[Control]" = weakref.WeakSet()


class Control:
    """Messages to a peer keep their order within a channel. Every wait is bounded and ends with a named error."""

    def __init__(self, rank: int, size: int, timeout: float, job_ranks: list[int] | None = None) -> None:
        self.rank, self.size, self._timeout = rank, size, timeout
        self.job_ranks = job_ranks or list(range(size))
        self._thread = threading.local()
        self.sockets: dict[int, socket.socket] = {}
        self.interface = addresses.LOOPBACK  # where peers on other hosts reach this rank
        self.error: Error | None = None  # the first that a peer announced
        self.check: Callable[[], None] = lambda: None
        self._messages: dict[tuple[int, str], collections.deque[Any]] = {}
        self._descriptors: dict[int, collections.deque[int]] = collections.defaultdict(collections.deque)
        self._unread: dict[int, bytes] = collections.defaultdict(bytes)
        self._ended: set[int] = set()
        self._faults: dict[int, str] = {}  # why a connection broke, if not because its peer left
        self._reset: set[int] = set()  # over TCP, where it may mean that the peer has only forgotten the connection
        self._announced = False
        self._num_reads, self._turn = 0, threading.Condition()
        self._reading, self._writing = threading.Lock(), threading.RLock()  # a signal handler may close the group
        self._bell: int | None = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        _open.add(self)

    @property
    def timeout(self) -> float:
        return float(getattr(self._thread, "timeout", self._timeout))

    @contextlib.contextmanager
    def other_timeout(self, seconds: float) -> Iterator[None]:
        """For this thread's waits on the host."""
        before, self._thread.timeout = self.timeout, seconds
        try:
            yield
        finally:
            self._thread.timeout = before

    def has_left(self, peer: int) -> bool:
        """As far as has been read."""
        return peer in self._ended

    def can_reach(self, peer: int) -> bool:
        return peer not in self._ended and peer not in self._faults

    def is_clogged(self, peer: int) -> bool:
        """Whether a message couldn't be sent over a connection that still stands."""
        if peer not in self._faults or peer not in self.sockets:
            return False
        (poll := select.poll()).register(self.sockets[peer], select.POLLRDHUP)
        return not poll.poll(0)

    def has_hung_up(self, peer: int) -> bool:
        """Whether it has left, and all that it ever sent has been read."""
        return peer in self._ended and peer not in self._faults and peer not in self._reset

    def send(self, peer: int, value: Any, *, channel: str = "", descriptor: int | None = None) -> None:
        """A peer that has left is noticed by the next `receive`."""
        line = json.dumps([channel, value]).encode() + b"\n"
        if (connection := self.sockets.get(peer)) is None or peer in self._faults:  # which may have cut a line short
            return
        try:
            with self._writing:
                flags = socket.MSG_NOSIGNAL
                sent = 0 if descriptor is None else socket.send_fds(connection, [line], [descriptor], flags)
                if sent < len(line):
                    connection.sendall(line[sent:], flags)
        except OSError as error:
            self._note(peer, connection, error)

    def receive(self, peers: Iterable[int], call: str, *, channel: str = "", spins: bool = False) -> dict[int, Any]:
        """The next message from each of `peers`. A caller that has a core to itself and is in a hurry `spins` first."""
        queues, until = {peer: self.inbox(peer, channel) for peer in peers}, time.monotonic() + _SPIN_SECONDS
        while spins and not all(queues.values()) and time.monotonic() < until:
            self.read(0)
        self.wait(lambda: [peer for peer, queue in queues.items() if not queue], call)
        return {peer: queue.popleft() for peer, queue in queues.items()}

    def gather(
        self, value: Any, call: str, peers: Iterable[int] | None = None, *, channel: str = "", spins: bool = False
    ) -> list[Any]:
        """Every rank's value, or those of `peers`, which include this rank, in rank order."""
        ranks = sorted(range(self.size) if peers is None else peers)
        others = [peer for peer in ranks if peer != self.rank]
        for peer in others:
            self.send(peer, value, channel=channel)
        values = {self.rank: value, **self.receive(others, call, channel=channel, spins=spins)}
        return [values[peer] for peer in ranks]

    def finish_forming(self, call: str) -> None:
        """Wait for all, twice. A quick rank's first call may fail before a slow one has left the second wait.

        That error is for the slow rank's first call to raise, since only a rank that has its group can regroup.
        """
        self.gather(None, call)
        try:
            self.gather(None, call, channel="formed")
        except Error:
            queues = [self.inbox(peer, "formed") for peer in range(self.size) if peer != self.rank]
            until = time.monotonic() + _STRAGGLER_SECONDS
            while not all(queues) and time.monotonic() < until:
                self.read(POLL_SECONDS)
            if not all(queues):
                raise

    def inbox(self, peer: int, channel: str) -> "collections.deque[Any]":
        """The messages that have been read and not yet taken."""
        return self._messages.setdefault((peer, channel), collections.deque())

    def wait(self, missing: Callable[[], list[int]], call: str, *, timed: bool = True) -> None:
        """Read messages until `missing` names no more peers."""
        patience = failures.Patience(self.rank, call, self.timeout)
        while True:
            reads = self._num_reads
            if not (peers := missing()):
                return
            self.require(missing, call)
            if timed:
                patience.keep_waiting(peers)
            self.read(POLL_SECONDS, reads)

    def require(self, needed: Callable[[], list[int]], call: str) -> None:
        """Raise if the group has failed or a peer that is still needed has left."""
        ended = set(self._ended)  # first, because a peer may leave right after its last message
        self.check()
        if self.error and needed():
            raise copy.copy(self.error)
        if ended and (gone := ended.intersection(needed())):
            raise self.loss_of(min(gone), call)

    def loss_of(self, peer: int, call: str) -> Error:
        if peer in self._faults:
            return failures.cut_off(peer, self.rank, call, self._faults[peer])
        return failures.lost(peer, self.rank, call)

    def take_descriptor(self, peer: int) -> int:
        """The descriptor that came with a message already received. The caller closes it."""
        return self._descriptors[peer].popleft()

    def announce(self, error: Error) -> None:
        if not self._announced:
            self._announced = True
            for peer in list(self.sockets):
                self.send(peer, failures.encode(error).decode(), channel="error")

    def read(self, seconds: float, reads: int | None = None) -> None:
        """Queue what has arrived, waiting at most `seconds` for it, unless there has been a read since `reads`.

        One thread reads for all, and the others wait for it.
        """
        with self._turn:
            if reads not in (None, self._num_reads):
                return
            if not self._reading.acquire(blocking=False):
                self._turn.wait(seconds)
                return
        try:
            peers = {link.fileno(): peer for peer, link in self.sockets.items() if peer not in self._ended}
            poll = select.poll()
            for descriptor in peers if self._bell is None else (*peers, self._bell):
                poll.register(descriptor, select.POLLIN)
            for descriptor, _ in poll.poll(seconds * 1000):
                self._read_from(peers[descriptor]) if descriptor in peers else os.eventfd_read(descriptor)
        finally:
            with self._turn:
                self._num_reads += 1
                self._reading.release()
                self._turn.notify_all()

    def wake(self) -> None:
        """Make a thread in `wait` ask again which peers are missing."""
        if self._bell is not None:
            os.eventfd_write(self._bell, 1)

    def narrow(self, peers: Collection[int], channel: str) -> None:
        """Hang up on all but `peers`, and forget all but one channel. No other thread may be reading."""
        for peer in self.sockets.keys() - peers:
            self.sockets.pop(peer).close()
        self._messages = {key: queue for key, queue in self._messages.items() if key[0] in peers and key[1] == channel}
        self._close_descriptors()

    def close(self) -> None:
        for connection in self.sockets.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        locked = self._reading.acquire(timeout=1)  # a Ctrl-C may have left it held
        self._forget()
        if locked:
            self._reading.release()

    def _note(self, peer: int, connection: socket.socket, error: OSError) -> None:
        if not isinstance(error, ConnectionError):  # which is how a process's end may show
            self._faults[peer] = error.strerror or str(error)
        elif not isinstance(error, BrokenPipeError) and connection.family != socket.AF_UNIX:
            self._reset.add(peer)

    def _read_from(self, peer: int) -> None:
        try:
            data, extras, _, _ = self.sockets[peer].recvmsg(1 << 16, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC)
        except OSError as error:
            data, extras = b"", []
            self._note(peer, self.sockets[peer], error)
        for _, _, packed in extras:
            self._descriptors[peer].extend(array.array("i", packed))
        *lines, self._unread[peer] = (self._unread[peer] + data).split(b"\n")
        for channel, value in map(json.loads, lines):
            if channel == "error":
                self.error = self.error or failures.decode(value)
            else:
                self.inbox(peer, channel).append(value)
        if not data:
            self._ended.add(peer)

    def _forget(self) -> None:
        bell, self._bell = self._bell, None
        if bell is not None:
            os.close(bell)
        while self.sockets:
            self.sockets.popitem()[1].close()
        self._close_descriptors()

    def _close_descriptors(self) -> None:
        for descriptors in self._descriptors.values():
            while descriptors:
                os.close(descriptors.pop())


def _forget_in_child() -> None:
    """A forked child that kept the sockets open would hide its parent's death."""
    for control in _open:
        control._forget()


os.register_at_fork(after_in_child=_forget_in_child)
