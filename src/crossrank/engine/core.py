"""The engine of requests: add, cancel and step. Every rank has one, and makes the same calls on it."""

import time
from collections.abc import Callable

import torch

from crossrank.engine import memory
from crossrank.engine.rebalancer import Rebalancer
from crossrank.engine.request import Job, Request, Score, Step, Update
from crossrank.engine.runner import Result, Runner
from crossrank.engine.scheduler import Scheduler
from crossrank.engine.setup import Limits, Setup
from crossrank.engine.stats import Stats, Usage
from crossrank.runtime.group import Group


class Core:
    @torch.no_grad()
    def __init__(
        self, group: Group, setup: Setup, limits: Limits, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        room = memory.find_room(group)
        memory.check_fits("its weights", setup.weight_bytes, room)
        model, self.weight_bytes = setup.load(group, on_bytes)
        room = room._replace(nbytes=room.nbytes - setup.weight_bytes)
        self.capacity = memory.choose_capacity(model, setup.context, limits, room, group.device)
        self.runner = Runner(model, group, self.capacity, setup.lexicon)
        self.scheduler = Scheduler(self.capacity, self.runner.num_servers)
        self.rebalancer = Rebalancer(group, model, setup.rebalance_every) if setup.rebalance_every else None
        # On a GPU a step is queued before the tokens of the one before it are read, so the host's work is hidden.
        self.runs_ahead = group.device.type == "cuda"
        self._requests: dict[int, Request] = {}
        self._queued: tuple[Step, Callable[[], list[list[Result]]]] | None = None
        self._usage, self._clock = Usage(), 0.0

    @property
    def busy(self) -> bool:
        return bool(self._requests or self._queued)

    @property
    def open_ids(self) -> list[int]:
        return list(self._requests)

    def add(self, id: int, job: Job) -> None:
        request = self._requests[id] = Request(id, job)
        self.scheduler.waiting.append(request)

    def cancel(self, id: int) -> None:
        """Free what the request holds. It may have finished meanwhile."""
        if id in self._requests:
            self._finish(self._requests[id], "cancelled")

    @torch.no_grad()
    def step(self) -> list[Update]:
        """Run one step. When running ahead, the updates are those of the step before."""
        if self._queued is None:
            self._clock = time.perf_counter()
        if (step := self.scheduler.plan()) is None:
            return self._collect()
        # A step of prompts alone overlaps none that decodes, which keeps their times apart.
        updates = self._collect() if self._queued and _decodes(self._queued[0]) != _decodes(step) else []
        if self.rebalancer:
            self.rebalancer.before_step()
        forward = self.runner.forward(step)
        updates += self._collect()  # before sampling, since penalties and grammars depend on these tokens
        self._queued = step, self.runner.sample(step, forward)
        return updates if self.runs_ahead else updates + self._collect()

    def stats(self) -> Stats:
        servers = self.scheduler.servers
        return Stats(
            self._usage,
            num_running=sum(len(server.running) for server in servers),
            num_waiting=len(self.scheduler.waiting),
            num_used_pages=sum(server.cache.pages.num_used for server in servers),
            num_pages=self.capacity.num_pages * len(servers),
            num_preemptions=self.scheduler.num_preemptions,
        )

    def _collect(self) -> list[Update]:
        """Wait for the queued step, and give each request its result."""
        if self._queued is None:
            return []
        (step, wait), self._queued = self._queued, None
        updates, num_prefilled, num_decoded = [], 0, 0
        for share, results in zip(step.shares, wait(), strict=True):
            for chunk, (token, score, prompt_scores) in zip(share.chunks, results, strict=True):
                if not (request := chunk.request).finish_reason:
                    num_prefilled += 0 if chunk.decodes else chunk.stop - chunk.start
                    num_decoded += chunk.decodes
                    request.prompt_scores += prompt_scores
                    if token is not None:
                        self._advance(request, token, score)
                        if request.job.live or request.finish_reason or not request.num_reported:
                            updates.append(request.take_update())
        start, self._clock = self._clock, time.perf_counter()
        self._usage = self._usage.after_step(num_prefilled, num_decoded, self._clock - start)
        return updates

    def _advance(self, request: Request, token: int, score: Score | None) -> None:
        if token < 0 or request.job.max_new_tokens == 0:
            return self._finish(request, "error" if token < 0 else "length")
        request.tokens.append(token)
        if score:
            request.scores.append(score)
        if token in request.job.stop_ids:
            self._finish(request, "stop")
        elif len(request.tokens) > request.max_fed:
            self._finish(request, "length")

    def _finish(self, request: Request, reason: str) -> None:
        request.finish_reason = reason
        self.scheduler.remove(request)
        self.runner.sampler.forget(request)
        del self._requests[request.id]


def _decodes(step: Step) -> bool:
    return any(chunk.decodes for share in step.shares for chunk in share.chunks)
