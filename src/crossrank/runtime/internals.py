"""What a group is made of. This is all that the layers above may use of it, as `group.internals`. It isn't public."""

import contextlib
import itertools
import operator
import threading
import time
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from crossrank.errors import Error
from crossrank.runtime import devices, logs
from crossrank.runtime.connect import mesh
from crossrank.runtime.connect.control import Control
from crossrank.runtime.connect.topology import Card, Topology, host_identity
from crossrank.runtime.health import status
from crossrank.runtime.island import Island
from crossrank.runtime.membership import Membership
from crossrank.runtime.memory.heap import NoRoomError, Region
from crossrank.runtime.network.link import Network
from crossrank.runtime.turns import Turn

# A plan's descriptions must still be in the status block when an error wants them, and it signs up to two.
_MOST_PLANS = status.NUM_ENTRIES // 4
CLOSED_MEANWHILE = "a call, by close()"
_handles = itertools.count()


class Internals:
    """Whatever makes a call of the group's runs in its `turn`. The methods here leave that to their callers."""

    def __init__(
        self, control: Control, device: torch.device, rendezvous: mesh.Rendezvous, membership: Membership
    ) -> None:
        """Collective."""
        rank, size = control.rank, control.size
        self.rank, self.size, self.device, self.control = rank, size, device, control
        self.membership = membership
        self.successor: Any = None  # the Group that `regroup` has made of this one
        self.network: Network | None = None  # None where all ranks are on one island
        with contextlib.ExitStack() as undo:
            undo.callback(membership.release, control)
            logs.configure(rank)
            card = Card.of_this_process(device)
            try:
                mesh.connect(self.control, rendezvous, host_identity())
                self.topology = Topology(self.control, card)
                self.island = Island(self.control, self.topology, device, undo)
                if self.island.size < size:
                    self.network = Network(self.control, self.topology, self.island)
                    undo.callback(self.network.close)
                with self.island.health.guard(mesh.SET_UP):
                    self.control.finish_forming(mesh.SET_UP)
            except Error as error:
                self.control.announce(error)
                raise
            self._undo = undo.pop_all()
        self.health = self.island.health
        self.turn = Turn(self.health.check)
        self.send_turns, self.receive_turns = ([Turn(self.health.check) for _ in range(size)] for _ in range(2))
        self._synchronizing: list[None] = []  # one for each thread
        self.capturable = self.network is None or self.network.capturable
        self.plans: dict[Any, Any] = {}  # prepared calls, by their arguments
        self.state: dict[Any, Any] = {}  # whatever upper layers keep for as long as the group lives
        self.order = torch.zeros(1, device=device)  # compiled calls claim to write this, which keeps them in order
        self.nothing = torch.empty(0, dtype=torch.uint8, device=device)  # for a call that has no input or no output
        self.handle = next(_handles)  # by which a compiled call names the group
        self._reported: set[tuple[int, int]] = set()
        hosts, islands = len(self.topology.hosts), len(self.topology.islands)
        logs.info(
            "INIT", "rank %d of %d on %s: %d hosts, %d islands - Init COMPLETE", rank, size, device, hosts, islands
        )

    def check_rank(self, name: str, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.size:
            raise ValueError(f"{name} must be a rank from 0 to {self.size - 1}, not {rank}")
        return operator.index(rank)

    def keep_plan(self, key: Hashable, plan: object) -> None:
        if len(self.plans) >= _MOST_PLANS:
            self.plans.clear()
            self.turn.shortcut = None
        self.plans[key] = plan

    def log_use(self, peers: Iterable[int], channel: int) -> None:
        """Report the first use of the island's connections to these ranks. The network reports its own."""
        for peer in peers:
            if peer != self.rank and peer in self.island.members and (peer, channel) not in self._reported:
                self._reported.add((peer, channel))
                memory = "CUMEM" if self.device.type == "cuda" else "MEMFD"
                route = f"P2P/{memory}" if self.topology.transport(self.rank, peer) == "P2P" else "SHM/direct"
                logs.connection(channel, self.topology.label(self.rank), self.topology.label(peer), route)

    def on_stream(self, handle: int) -> contextlib.AbstractContextManager[None]:
        """Makes a raw CUDA stream current, for other libraries' interfaces."""
        link: Any = self.island.link
        return link.on_stream(handle) if self.device.type == "cuda" else contextlib.nullcontext()

    def agree(self, call: str) -> None:
        """Take a place in the sequence of calls, and wait on the host until every rank has made the same call."""
        self.health.check()
        if devices.is_capturing(self.device):
            raise ValueError(f"{call} waits for the host, so it can't be captured in a CUDA graph")
        if self.network:
            self.network.agree(call)
        else:
            self.island.link.barrier(self.island.sign(call))
        self.synchronize()

    def gather(self, value: Any, call: str) -> list[Any]:
        """`agree`, and then every rank's value, which JSON must be able to hold."""
        self.agree(call)
        with self.health.guard(call):
            return self.control.gather(value, call)

    def allocate(self, nbytes: int, call: str) -> Region:
        """Collective: memory in the island's heap. `call` is compared between ranks, and must decide `nbytes`."""
        self.agree(call)
        region, problem = None, None
        with self.health.guard(call):
            try:
                region = self.island.heap.allocate(nbytes, call)
            except NoRoomError as error:
                problem = str(error)
            if self.network:
                problem = next(filter(None, self.control.gather(problem, call)), None)
        if problem or region is None:
            raise NoRoomError(problem)
        return region

    def synchronize(self) -> None:
        if not self.health.closed:
            try:
                self._synchronizing.append(None)
                self.island.link.synchronize()
            finally:
                self._synchronizing.pop()
        self.health.check()

    @property
    def is_in_call(self) -> bool:
        """Whether this thread is, and so the caller is a signal handler."""
        return any(turn.is_held_here() for turn in self._turns)

    def close(self) -> None:
        """Another thread's call is ended with an error first, since it works in the memory that is about to go."""
        me, taken = threading.get_ident(), []
        try:
            if self._synchronizing:
                self.health.interrupt(CLOSED_MEANWHILE)
            for turn in self._turns:
                while not turn.try_to_take(me):
                    self.health.interrupt(CLOSED_MEANWHILE)
                    time.sleep(0.001)
                taken.append(turn)
            self._finish_and_free()
        finally:
            for turn in taken:
                turn.give_back()

    def disown(self) -> None:
        """In a forked child, which shares the parent's memory and counters: every later call is refused."""
        self.health.closed = True
        self.health.release()
        self.island.link.disown()
        for turn in self._turns:
            turn.queue.clear()
            turn.give_back()

    @property
    def _turns(self) -> list[Turn]:
        return [self.turn, *self.send_turns, *self.receive_turns]

    def _finish_and_free(self) -> None:
        health = self.health
        try:
            self.island.link.synchronize()
            if self.network and not health.raised:
                self.network.flush()
            if not health.raised:
                health.check()
        finally:
            health.closed = True
            self.plans.clear()
            self.turn.shortcut = None
            self.state.clear()
            self._undo.close()
            health.release()
