"""What lies between islands: an engine, the steps of the group's calls over it, and the lanes for send and receive."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from crossrank.errors import Error
from crossrank.runtime import devices, logs, settings
from crossrank.runtime.connect import addresses
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.connect.topology import Topology
from crossrank.runtime.health import failures
from crossrank.runtime.island import Island
from crossrank.runtime.network import engines, steps
from crossrank.runtime.network.courier import Courier
from crossrank.runtime.network.gloo_steps import GlooCarrier
from crossrank.runtime.network.lanes import Lane
from crossrank.runtime.network.steps import Carrier, Mark, Span, Step
from crossrank.runtime.network.watch import Watch
from crossrank.runtime.network.workers import Workers

_CLOSE_SECONDS = 5.0


class Network:
    """One thread may make collective calls, and beside it one for each peer and direction may send or receive."""

    def __init__(self, control: Control, topology: Topology, island: Island) -> None:
        self._control, self._topology, self._island, self._health = control, topology, island, island.health
        self._partners = steps.partners(control.rank, topology.islands)
        self._reported: set[tuple[int, int, int]] = set()
        self._workers = Workers()
        self.signature = 0  # of the call that was last marked
        remote = [peer for peer in range(control.size) if peer not in island.members]
        pairs = [pair for peer in remote for pair in ((control.rank, peer), (peer, control.rank))]
        engine: engines.Gloo | engines.Nccl
        if topology.has_distinct_gpus() and dist.is_nccl_available():
            engine = engines.Nccl(control, island.device, pairs)
        else:
            engine = engines.Gloo(control, control.interface)
        self._engine, self.name = engine, engine.name
        courier = Courier(engine, self._workers, control, island.health, island.device, self._report)
        self.lanes = {pair: Lane(courier, control, island.health, *pair) for pair in pairs}  # by sender and receiver
        self._watch = Watch(control, island, lambda: self._workers.start(engine.abort))
        try:
            with self._health.guard(SET_UP), settings.environment(**self._interface_for_nccl()):
                others = [peer for peer in range(control.size) if peer != control.rank]
                courier.run(engine.connect, SET_UP, lambda: others, lambda: others)
                self._carrier = self._make_carrier()
                self.no_pieces = self.prepare([], [])
        except BaseException:
            self.close()
            raise
        self.capturable = self._carrier.capturable
        self._health.follow(self._watch, POLL_SECONDS)

    def prepare(
        self, sends: Sequence[Span], receives: Sequence[Span], *, spoiled: bool = False, gathers: bool = False
    ) -> Step:
        """A step, which any call may take. A `spoiled` one is for a call that this rank already knows to be wrong.

        With `gathers` the group's two ranks swap one piece each, and may overwrite both halves of their destinations.
        """
        sends, receives = ([span for span in spans if span.nbytes] for spans in (sends, receives))
        self._report({span.peer for span in sends}, {span.peer for span in receives}, 0)
        pairs = steps.pairs_of(self._control.rank, self._partners, sends, receives, spoiled)
        return self._carrier.prepare(pairs, sends, gathers)

    def mark(self, mark: Mark, subject: Tensor | None = None, *, at_once: bool = False) -> None:
        """Begin a call. The island must agree on it before its first step, and `fail` must follow any exception."""
        self.signature = mark.signature
        self._carrier.mark(mark, subject, at_once or self._island.size > 1)

    def agree(self, call: str) -> None:
        """A whole call without data."""
        signature = self._island.sign(call)
        try:
            self.mark(Mark(signature))
            self._island.link.barrier(signature)
            self.no_pieces.start(0, 0)()
        except BaseException as error:
            self.fail(error, call)

    def fail(self, error: BaseException, call: str) -> NoReturn:
        """Close the group, since peers wait for the rest of the call. They learn why before the engine is ended."""
        if self._health.closed:
            raise error
        self._health.abort(error if isinstance(error, Error) else failures.interrupted(self._control.rank, call))
        self._carrier.abandon()
        with self._health.guard(call):
            raise error

    def check_capture(self, call: str, *, waits_for_host: bool = False) -> None:
        """The first step of every call: it raises the group's error too."""
        self._health.check()
        if (waits_for_host or not self.capturable) and devices.is_capturing(self._island.device):
            reason = "" if self.capturable else ", as ranks that share a GPU use Gloo"
            raise ValueError(
                f"{call} crosses the network and waits for the host{reason}, so it can't be captured in a CUDA graph"
            )

    def flush(self) -> None:
        """Before closing: wait until what was sent has been received."""
        for lane in self.lanes.values():
            lane.refuse_more()
        for lane in self.lanes.values():
            lane.finish(flush=True)
        self._watch.take_leave(until_received=self._engine.takes_cuda)

    def close(self) -> None:
        self._health.follow(None)
        # NCCL frees a communicator only once the graphs that use it have gone.
        self._workers.start(self._engine.close).wait(POLL_SECONDS if self._engine.is_captured else _CLOSE_SECONDS)
        self._workers.close()
        self.lanes.clear()

    def _make_carrier(self) -> Carrier:
        if isinstance(self._engine, engines.Gloo):
            return GlooCarrier(self._engine, self._workers, self._control, self._island, self._watch)
        from crossrank.runtime.network.cuda import NcclCarrier

        link: Any = self._island.link
        return NcclCarrier(self._engine, link, self._control.size, self._watch)

    def _report(self, targets: Iterable[int], sources: Iterable[int], channel: int) -> None:
        rank, label = self._control.rank, self._topology.label
        for src, dst in [*((rank, peer) for peer in targets), *((peer, rank) for peer in sources)]:
            if (src, dst, channel) not in self._reported:
                self._reported.add((src, dst, channel))
                logs.connection(
                    channel, label(src), label(dst), f"NET/{self.name}", "send" if src == rank else "receive"
                )

    def _interface_for_nccl(self) -> dict[str, str]:
        """NCCL chooses for itself, unless the job is on one machine or our own setting names an interface."""
        variable, value = settings.lookup("SOCKET_IFNAME")
        chosen = self._control.interface == addresses.LOOPBACK or (value and variable.startswith("CROSSRANK_"))
        return {"NCCL_SOCKET_IFNAME": f"={self._control.interface.name}"} if chosen and self._engine.takes_cuda else {}
