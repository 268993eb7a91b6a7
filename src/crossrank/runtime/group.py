"""A set of ranks that make their calls together."""

import atexit
import contextlib
import itertools
import math
import operator
import os
import sys
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any

import torch

from crossrank.errors import Error
from crossrank.runtime import devices, logs
from crossrank.runtime.connect import mesh
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.topology import Card, Topology, host_identity
from crossrank.runtime.health.status import MAX_RANKS
from crossrank.runtime.island import Island
from crossrank.runtime.memory.heap import NoRoomError, Region
from crossrank.runtime.network.link import Network

LONGEST_TIMEOUT = 1e6

open_groups: dict[int, "Group"] = {}  # by handle
_handles = itertools.count()


class Group:
    """Made by `launch`, `init` or `Group.split`. Make a group's calls from one thread at a time."""

    rank: int
    size: int
    device: torch.device

    def __init__(self) -> None:
        raise TypeError("a Group is made by crossrank.launch, crossrank.init or Group.split")

    @classmethod
    def _join(cls, rank: int, size: int, device: torch.device, timeout: float, rendezvous: mesh.Rendezvous) -> "Group":
        group = cls.__new__(cls)
        group._set_up(rank, size, device, timeout, rendezvous)
        return group

    def _set_up(self, rank: int, size: int, device: torch.device, timeout: float, rendezvous: mesh.Rendezvous) -> None:
        check_settings(size, timeout)
        self.rank, self.size, self.device = rank, size, device
        logs.configure(rank)
        card = Card.of_this_process(device)
        self._control = Control(rank, size, timeout)
        self._network: Network | None = None
        with contextlib.ExitStack() as undo:
            undo.callback(self._control.close)
            try:
                mesh.connect(self._control, rendezvous, host_identity())
                self._topology = Topology(self._control, card)
                self._island = Island(self._control, self._topology, device, undo)
                if self._island.size < size:
                    self._network = Network(self._control, self._topology, self._island)
                    undo.callback(self._network.close)
            except Error as error:
                self._control.announce(error)
                raise
            self._undo = undo.pop_all()
        self._health = self._island.health
        self._capturable = self._network is None
        self._plans: dict[Any, Any] = {}  # prepared calls, by their arguments
        self._state: dict[Any, Any] = {}  # whatever upper layers keep for as long as the group lives
        self._order = torch.zeros(1, device=device)  # compiled calls claim to write this, which keeps them in order
        self._nothing = torch.empty(0, dtype=torch.uint8, device=device)  # for a call that has no input or no output
        self._handle = next(_handles)
        self._reported: set[tuple[int, int]] = set()
        open_groups[self._handle] = self
        hosts, islands = len(self._topology.hosts), len(self._topology.islands)
        logs.info(
            "INIT", "rank %d of %d on %s: %d hosts, %d islands - Init COMPLETE", rank, size, device, hosts, islands
        )

    def transport(self, peer: int) -> str:
        """How this rank reaches `peer`: "P2P", "SHM" or "NET"."""
        return self._topology.transport(self.rank, self._check_rank("peer", peer))

    def empty(self, shape: int | Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        """Collective: a tensor that P2P peers reach without a copy. It stays valid after the group has closed."""
        sizes = [operator.index(n) for n in (shape if isinstance(shape, Sequence) else [shape])]
        dtype = torch.empty(0, dtype=dtype).dtype
        if min(sizes, default=0) < 0:
            raise ValueError(f"a shape can't be negative: {sizes}")
        call, nbytes = f"empty({str(dtype).removeprefix('torch.')}{sizes})", math.prod(sizes) * dtype.itemsize
        if self.device.type == "cuda" and not self._island.all_direct:
            self._agree(call)
            return torch.empty(sizes, dtype=dtype, device=self.device)
        return self._allocate(nbytes, call).tensor()[:nbytes].view(dtype).view(sizes).detach()

    def split(self, color: int | None, *, key: int | None = None) -> "Group | None":
        """Collective: a new group of the ranks that gave the same color, ordered by key and then rank.

        A rank that gives None joins no group. The new group outlives this one.
        """
        mine = [None if color is None else operator.index(color), 0 if key is None else operator.index(key)]
        self._agree("split()")
        with self._health.guard("split()"):
            choices = self._control.gather(mine, "split()")
        if color is None:
            return None
        ranks = sorted((r for r in range(self.size) if choices[r][0] == mine[0]), key=lambda r: choices[r][1])

        def rendezvous(value: Any) -> list[Any]:
            values = dict(zip(sorted(ranks), self._control.gather(value, "split()", ranks), strict=True))
            return [values[rank] for rank in ranks]

        with self._health.guard("split()"):
            return Group._join(ranks.index(self.rank), len(ranks), self.device, self._control.timeout, rendezvous)

    def check(self) -> None:
        """Raise the group's error, if it has one, without waiting for queued work."""
        self._health.check()

    def synchronize(self) -> None:
        """Wait for this rank's queued calls, then raise the group's error if it has one."""
        if not self._health.closed:
            self._island.link.synchronize()
        self.check()

    def close(self) -> None:
        """Finish queued calls and leave the group, without waiting for peers. Raises an error not yet raised."""
        if open_groups.pop(self._handle, None) is None:
            return
        health = self._health
        try:
            self._island.link.synchronize()
            if self._network and not health.raised:
                self._network.flush()
            if not health.raised:
                health.check()
        finally:
            health.closed = True
            self._plans.clear()
            self._state.clear()
            self._undo.close()
            health.release()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._health.interrupt("the program")
        with contextlib.suppress(*[Error] if error else []):
            self.close()

    def __repr__(self) -> str:
        return f"Group(rank={self.rank}, size={self.size}, device='{self.device}')"

    def __reduce__(self) -> Any:
        raise TypeError("a Group belongs to its process, and can't be pickled or copied")

    def _check_rank(self, name: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{name} must be a rank from 0 to {self.size - 1}, not {rank}")
        return operator.index(rank)

    def _log_use(self, peers: Iterable[int], channel: int) -> None:
        """Report the first use of the island's connections to these ranks. The network reports its own."""
        for peer in peers:
            if peer != self.rank and peer in self._island.members and (peer, channel) not in self._reported:
                self._reported.add((peer, channel))
                memory = "CUMEM" if self.device.type == "cuda" else "MEMFD"
                route = f"P2P/{memory}" if self.transport(peer) == "P2P" else "SHM/direct"
                logs.connection(channel, self._topology.label(self.rank), self._topology.label(peer), route)

    def _on_stream(self, handle: int) -> contextlib.AbstractContextManager[None]:
        """Makes a raw CUDA stream current, for other libraries' interfaces."""
        link: Any = self._island.link
        return link.on_stream(handle) if self.device.type == "cuda" else contextlib.nullcontext()

    def _agree(self, call: str) -> None:
        """Take a place in the sequence of calls, and wait on the host until every rank has made the same call."""
        self.check()
        if devices.is_capturing(self.device):
            raise ValueError(f"{call} waits for the host, so it can't be captured in a CUDA graph")
        if self._network:
            self._network.agree(call)
        self._island.link.barrier(self._island.sign(call))
        self.synchronize()

    def _allocate(self, nbytes: int, call: str) -> Region:
        """Collective: memory in the island's heap. `call` is compared between ranks, and must decide `nbytes`."""
        self._agree(call)
        region, problem = None, None
        with self._health.guard(call):
            try:
                region = self._island.heap.allocate(nbytes, call)
            except NoRoomError as error:
                problem = str(error)
            if self._network:
                problem = next(filter(None, self._control.gather(problem, call)), None)
        if problem or region is None:
            raise NoRoomError(problem)
        return region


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
                group._health.interrupt("the program")
            stack.callback(group.close)


os.register_at_fork(after_in_child=open_groups.clear)
