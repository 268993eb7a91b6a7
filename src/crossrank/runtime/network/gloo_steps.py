"""Steps over Gloo. A piece's tag is made from the call's signature and the lengths, so that it matches no other's.

That keeps Gloo from ever seeing a message longer than its receive, on which it aborts the process.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.health import status
from crossrank.runtime.island import Island
from crossrank.runtime.memory.bare import bytes_at
from crossrank.runtime.network.engines import FIRST_FREE_TAG, Gloo, Transfer
from crossrank.runtime.network.steps import Carrier, Finish, Mark, Pair, Span, Step
from crossrank.runtime.network.watch import Watch
from crossrank.runtime.network.workers import Job, Workers

_NUM_TAGS = 2**31 - 19  # a prime
_CPU = torch.device("cpu")
_host_bytes = functools.lru_cache(maxsize=4096)(functools.partial(bytes_at, device=_CPU))


class GlooCarrier(Carrier):
    def __init__(self, engine: Gloo, workers: Workers, control: Control, island: Island, watch: Watch) -> None:
        self._engine, self._workers, self._control, self._island, self._watch = engine, workers, control, island, watch
        self._health, self._record = island.health, island.health.block.record(island.rank)
        self._num_calls = self._num_posted = self._tag = 0
        self._jobs: list[Job] = []
        self._token = torch.zeros(1, dtype=torch.uint8, device=_CPU)
        self.capturable = island.device.type == "cpu"  # on a tape

    def mark(self, mark: Mark, subject: Tensor | None, at_once: bool) -> None:
        self._health.check()
        self._island.link.catch_up()
        number = 0 if subject is None else int(subject[0]) & 0xFFFFFFFF
        self._num_calls += 1
        self._tag = mark.signature + 0x9E3779B1 * number
        self._watch.timeout = self._control.timeout
        record, call = self._record, (self._num_calls & status.CALL_TAGS) << status.SIGNATURE_BITS
        for word, value in enumerate((*mark, number), status.MARK):
            record[word] = call | value
        self._num_posted += 1
        record[status.POSTED] = self._num_posted

    def prepare(self, pairs: list[Pair], sends: Sequence[Span]) -> Step:
        return _Step(self, pairs, sends)

    def abandon(self) -> None:
        while self._jobs:
            self._workers.end(self._jobs.pop(), self._engine.abort)

    def start(self, step: "_Step", src: int, dst: int, lengths: Sequence[int] | None) -> Finish:
        device, token, tag = self._island.device, self._token, self._tag
        sizes = lengths or step.lengths
        if device.type == "cpu":
            sends = [_host_bytes(src + span.offset, max(n, 1)) for span, n in zip(step.sends, sizes, strict=True)]
            receives = [_host_bytes(dst + span.offset, span.nbytes) for span in step.receives]
        else:
            staged = {
                place: _pinned(place[1]).copy_(bytes_at(src + place[0], place[1], device), non_blocking=True)
                for place in {span[1:] for span in step.sends}
            }
            sends, receives = (
                [staged[span[1:]] for span in step.sends],
                [_pinned(span.nbytes) for span in step.receives],
            )
            self._island.link.synchronize()
        self._health.check()  # what a failed kernel wrote stays on this host
        self._num_posted += 1
        number = self._record[status.POSTED] = self._num_posted
        transfer = Transfer(
            *(
                [(peer, tensors[index], FIRST_FREE_TAG + (tag + salt) % _NUM_TAGS) for peer, index, salt in messages]
                for messages, tensors in ((step.outgoing, [*sends, token]), (step.incoming, [*receives, token]))
            )
        )
        self._jobs.append(job := self._workers.start(self._engine.post(transfer)))

        def finish() -> None:
            self._watch.transfer = transfer
            while not job.wait(POLL_SECONDS):
                self._health.check()
            self._jobs.remove(job)
            if job.error:
                self._watch.explain(f"Gloo says: {job.error}", transfer.awaited[0])
            self._watch.transfer, self._record[status.FINISHED] = None, number
            for span, arrived in zip(step.receives if device.type == "cuda" else (), receives, strict=False):
                bytes_at(dst + span.offset, span.nbytes, device).copy_(arrived, non_blocking=True)

        return finish


class _Step(Step):
    def __init__(self, carrier: GlooCarrier, pairs: list[Pair], sends: Sequence[Span]) -> None:
        self._carrier = carrier
        self.sends, self.receives = list(sends), [span for pair in pairs for span in pair.receives]
        self.lengths = [span.nbytes for span in sends]
        self.outgoing = _messages(pairs, self.sends)
        self.incoming = _messages(pairs, self.receives)

    def start(self, src: int, dst: int, *, beside: bool = False, lengths: Sequence[int] | None = None) -> Finish:
        return self._carrier.start(self, src, dst, lengths)


def _messages(pairs: list[Pair], spans: list[Span]) -> list[tuple[int, int, int]]:
    """Each one's peer, its index among the spans, and its salt. A peer with no piece gets one byte, at index -1."""
    return [
        (pair.peer, index, pair.salt + place)
        for pair in pairs
        for place, index in enumerate([i for i, span in enumerate(spans) if span.peer == pair.peer] or [-1])
    ]


def _pinned(nbytes: int) -> Any:
    return torch.empty(nbytes, dtype=torch.uint8, device=_CPU, pin_memory=True)
