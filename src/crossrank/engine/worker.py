"""The generation loop, which every rank runs in step with the others."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch

from crossrank.engine import memory
from crossrank.engine.runner import Runner
from crossrank.engine.sampling import Sampling
from crossrank.engine.scheduler import Request, Scheduler, Step
from crossrank.engine.setup import Limits, Setup
from crossrank.runtime.group import Group

OnTokens = Callable[[list[tuple[int, int]]], None]  # the requests' indices, each with its new token


@dataclass
class Usage:
    """A sequence's first new token comes from its prefill, so decode counts the others."""

    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0


class Worker:
    @torch.no_grad()
    def __init__(
        self, group: Group, setup: Setup, limits: Limits, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        room = memory.find_room(group)
        memory.check_fits("its weights", setup.weight_bytes, room)
        model, self.weight_bytes = setup.load(group, on_bytes)
        room = room._replace(nbytes=room.nbytes - setup.weight_bytes)
        self.capacity = memory.choose_capacity(model, setup.context, limits, room, group.device)
        self.runner = Runner(model, group, self.capacity)
        self._runs_ahead = group.device.type == "cuda"
        self.begin(Sampling(), ())

    def begin(self, sampling: Sampling, stop_ids: Collection[int]) -> None:
        """Start afresh, dropping whatever hasn't finished."""
        self.scheduler = Scheduler(self.capacity, self.runner.num_servers, stop_ids)
        self.usage = Usage()
        self._sampling = sampling
        self._queued: tuple[Step, Callable[[], list[list[int]]]] | None = None

    @torch.no_grad()
    def advance(self, requests: Sequence[Request], on_tokens: OnTokens | None = None) -> list[Request]:
        """Add these requests, run until any have finished, and return those."""
        self.scheduler.waiting.extend(requests)
        self._clock = time.perf_counter()
        finished: list[Request] = []
        while not finished and ((step := self.scheduler.plan()) or self._queued):
            # On a GPU a step is queued before the tokens of the one before it are read, so the host's work is hidden.
            # Prefill and decode don't overlap, which keeps their times apart.
            if not (step and self._queued and step.prefill == self._queued[0].prefill):
                finished += self._collect(on_tokens)
            if step:
                wait = self.runner.launch(step, self._sampling)
                finished += self._collect(on_tokens)
                self._queued = step, wait
            if not self._runs_ahead:
                finished += self._collect(on_tokens)
        return finished

    def _collect(self, on_tokens: OnTokens | None) -> list[Request]:
        if self._queued is None:
            return []
        (step, wait), self._queued = self._queued, None
        advanced = self.scheduler.record(step, wait())
        if any(request.tokens[-1] < 0 for request in advanced):
            raise ValueError("the model's logits aren't finite: its weights are damaged, or they overflow this dtype")
        start, self._clock = self._clock, time.perf_counter()
        if step.prefill:
            self.usage.prefill_tokens += sum(stop - start for chunks in step.chunks for _, start, stop in chunks)
            self.usage.prefill_seconds += self._clock - start
        else:
            self.usage.decode_tokens += len(advanced)
            self.usage.decode_seconds += self._clock - start
        if on_tokens and advanced:
            on_tokens([(request.index, request.tokens[-1]) for request in advanced])
        return [request for request in advanced if request.finish_reason]
