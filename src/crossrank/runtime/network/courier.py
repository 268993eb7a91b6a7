"""Moves one message of a lane, and makes an engine's other blocking calls, while the caller watches the group."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from crossrank.errors import Error
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.health import failures
from crossrank.runtime.health.monitor import Health
from crossrank.runtime.network.engines import LANE_TAG, Gloo, Nccl, Transfer
from crossrank.runtime.network.workers import Workers

Peers = Callable[[], list[int]]

_EXPLAIN_POLLS = 25
_RECEIPTS = "receipts"


class Courier:
    def __init__(
        self,
        engine: Gloo | Nccl,
        workers: Workers,
        control: Control,
        health: Health,
        device: torch.device,
        report: Callable[[Iterable[int], Iterable[int], int], None],
    ) -> None:
        self._engine, self.workers, self._control, self._health = engine, workers, control, health
        self._device, self._report = device, report

    def carry(self, tensor: Tensor, peer: int, sending: bool, call: str) -> None:
        """Once both ends have agreed on the contiguous tensor's size. On CUDA this follows the current stream's work.

        It returns when the peer has confirmed what it was sent, so a rank may leave right afterwards, and one that
        leaves while its data is awaited is truly lost.
        """
        if not tensor.numel():
            return
        control, staged = (
            self._control,
            (tensor := tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)),
        )
        self._report([peer] * sending, [peer] * (not sending), 1)

        def needed() -> list[int]:
            return [] if sending and control.inbox(peer, _RECEIPTS) else [peer]

        with self._health.guard(call), torch.inference_mode():
            stream = torch.cuda.current_stream(self._device) if tensor.is_cuda else None
            if stream and not self._engine.takes_cuda:
                staged = torch.empty(len(tensor), dtype=torch.uint8, device="cpu", pin_memory=True)
                if sending:
                    staged.copy_(tensor, non_blocking=True)
            pieces = [(peer, staged, LANE_TAG)]
            transfer = Transfer(pieces, [], stream) if sending else Transfer([], pieces, stream)
            self.run(
                functools.partial(self._move, transfer, stream and stream.record_event()), call, needed, lambda: [peer]
            )
            if sending:
                control.receive([peer], call, channel=_RECEIPTS)
                return
            control.send(peer, None, channel=_RECEIPTS)
            if staged is not tensor:
                tensor.copy_(staged, non_blocking=True)

    def run(self, function: Callable[[], None], call: str, needed: Peers, awaited: Peers) -> None:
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
            self.workers.end(job, self._engine.abort)
            raise

    def _move(self, transfer: Transfer, ready: torch.cuda.Event | None) -> None:
        if ready is not None:
            torch.cuda.set_device(self._device)
            ready.synchronize()
        if self._health.error() is None:  # what a failed kernel wrote stays on this host
            self._engine.move(transfer)

    def _explain(self, error: BaseException, call: str, needed: Peers, peers: list[int]) -> None:
        """An engine names ports, and often a consequence. The control connections usually bring the cause."""
        control = self._control
        for _ in range(_EXPLAIN_POLLS):
            control.require(needed, call)
            control.read(POLL_SECONDS)
        if isinstance(error, Error):
            raise error
        raise failures.cut_off(peers[0], control.rank, call, f"{self._engine.name} says: {error}")
