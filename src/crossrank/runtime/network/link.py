"""What lies between islands: agreement over the control connections, and then bytes over Gloo or NCCL."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from crossrank.errors import Error, MismatchError
from crossrank.runtime import devices, logs, settings
from crossrank.runtime.connect import addresses
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.connect.topology import Topology
from crossrank.runtime.health import failures
from crossrank.runtime.island import Island
from crossrank.runtime.network import engines
from crossrank.runtime.network.engines import Pieces, Transfer
from crossrank.runtime.network.lanes import Lane
from crossrank.runtime.network.workers import Job, Workers

_EXPLAIN_POLLS = 25
_ABORT_SECONDS, _CLOSE_SECONDS = 0.5, 5.0


class Network:
    """One thread may make collective calls, and beside it one for each peer and direction may send or receive."""

    def __init__(self, control: Control, topology: Topology, island: Island) -> None:
        self._control, self._topology, self._health, self._device = control, topology, island.health, island.device
        self._others = [peer for peer in range(control.size) if peer != control.rank]
        self._reported: set[tuple[int, int, int]] = set()
        self.workers = Workers()
        remote = [peer for peer in self._others if peer not in island.members]
        pairs = [pair for peer in remote for pair in ((control.rank, peer), (peer, control.rank))]
        self.lanes = {pair: Lane(self, control, island.health, *pair) for pair in pairs}  # by sender and receiver
        self._engine: engines.Gloo | engines.Nccl
        if topology.has_distinct_gpus() and dist.is_nccl_available():
            self._engine = engines.Nccl(control, island.device, list(self.lanes))
        else:
            self._engine = engines.Gloo(control, control.interface)
        self.name = self._engine.name
        try:
            with self._health.guard(SET_UP), settings.environment(**self._interface_for_nccl()):
                self._run(self._engine.connect, SET_UP, lambda: self._others, lambda: self._others)
                control.gather(None, SET_UP)
        except BaseException:
            self.close()
            raise

    def agree(self, call: str, value: Any = None) -> list[Any]:
        """Wait until every rank has made the same call. Returns each rank's `value`, for what may differ."""
        self.refuse_capture(call)
        logs.trace("COLL", "rank %d calls %s", self._control.rank, call)
        with self._health.guard(call):
            calls, values = zip(*self._control.gather([call, value], call, channel="calls"), strict=True)
            if len(set(calls)) > 1:
                raise MismatchError(dict(enumerate(calls)))
        return list(values)

    def exchange(self, sends: Pieces, receives: Pieces, call: str, channel: int = 0) -> None:
        """Move contiguous tensors to and from other islands, once the ranks have agreed on their sizes.

        On CUDA this follows the current stream's work. It returns when the peers have confirmed what they were sent,
        so a rank may leave right afterwards, and one that leaves while its data is awaited is truly lost.
        """
        sends, receives = ([(p, as_bytes(t)) for p, t in pieces if t.numel()] for pieces in (sends, receives))
        if not (sends or receives):
            return
        control, receipts = self._control, f"receipts {channel}"
        targets, sources = {peer for peer, _ in sends}, {peer for peer, _ in receives}
        self._report(targets, sources, channel)
        transfer = Transfer(sends, receives, channel, awaited=sorted(sources | targets))

        def needed() -> list[int]:
            return [*sources, *(peer for peer in targets if not control.inbox(peer, receipts))]

        with self._health.guard(call):
            ready = self._prepare_cuda(transfer) if self._device.type == "cuda" else None
            self._run(functools.partial(self._move, transfer, ready), call, needed, lambda: transfer.awaited)
            for peer in sources:
                control.send(peer, None, channel=receipts)
            if transfer.receives is not receives:
                with torch.inference_mode():
                    for (_, tensor), (_, staged) in zip(receives, transfer.receives, strict=True):
                        tensor.copy_(staged, non_blocking=True)
            control.receive(targets, call, channel=receipts)

    def flush(self) -> None:
        """Before closing: wait until the small messages that were sent have been received."""
        for lane in self.lanes.values():
            lane.refuse_more()
        for lane in self.lanes.values():
            lane.finish(flush=True)

    def refuse_capture(self, call: str) -> None:
        """The first step of every call: it raises the group's error too."""
        self._health.check()
        if devices.is_capturing(self._device):
            raise ValueError(
                f"{call} crosses the network and waits for the host, so it can't be captured in a CUDA graph"
            )

    def close(self) -> None:
        self.workers.start(self._engine.close).wait(_CLOSE_SECONDS)
        self.workers.close()
        self.lanes.clear()

    def _prepare_cuda(self, transfer: Transfer) -> torch.cuda.Event:
        """Queue the copies that an engine for host memory needs. The event follows whatever makes the tensors."""
        transfer.stream = torch.cuda.current_stream(self._device)
        if not self._engine.takes_cuda:
            unique = {(tensor.data_ptr(), len(tensor)): tensor for _, tensor in transfer.sends}
            staged = {key: _pinned(tensor).copy_(tensor, non_blocking=True) for key, tensor in unique.items()}
            transfer.sends = [(peer, staged[tensor.data_ptr(), len(tensor)]) for peer, tensor in transfer.sends]
            transfer.receives = [(peer, _pinned(tensor)) for peer, tensor in transfer.receives]
        ready: torch.cuda.Event = transfer.stream.record_event()
        return ready

    def _move(self, transfer: Transfer, ready: torch.cuda.Event | None) -> None:
        if ready is not None:
            torch.cuda.set_device(self._device)
            ready.synchronize()
        if self._health.error() is None:  # what a failed kernel wrote stays on this host
            self._engine.move(transfer)

    def _run(
        self, function: Callable[[], None], call: str, needed: Callable[[], list[int]], awaited: Callable[[], list[int]]
    ) -> None:
        """Make an engine's call in a worker. It fails if a rank in `needed` leaves, and a stall names `awaited`."""
        control, job = self._control, self.workers.start(function)
        patience = failures.Patience(control.rank, call, control.timeout)
        try:
            while not job.wait(POLL_SECONDS):
                control.read(0)
                control.require(needed, call)
                patience.keep_waiting(awaited())
            if job.error:
                self._explain(job.error, call, needed, awaited())
            self._health.check()
        except BaseException as error:
            # Peers learn the cause before they see the engine's connections close.
            self._health.abort(error if isinstance(error, Error) else failures.interrupted(control.rank, call))
            self._abort(job)
            raise

    def _explain(self, error: BaseException, call: str, needed: Callable[[], list[int]], peers: list[int]) -> None:
        """An engine names ports, and often a consequence. The control connections usually bring the cause."""
        control = self._control
        for _ in range(_EXPLAIN_POLLS):
            control.require(needed, call)
            control.read(POLL_SECONDS)
        if isinstance(error, Error):
            raise error
        raise failures.cut_off(peers[0], control.rank, call, f"{self.name} says: {error}")

    def _abort(self, job: Job) -> None:
        """Make the engine let go of the caller's tensors."""
        for _ in range(round(_ABORT_SECONDS / 0.1)):
            self.workers.start(self._engine.abort)
            if job.wait(0.1):
                return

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


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    assert tensor.is_contiguous()
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _pinned(like: torch.Tensor) -> torch.Tensor:
    return torch.empty(len(like), dtype=torch.uint8, device="cpu", pin_memory=True)
