"""The caller's side of the engine: it makes jobs, sends them to the ranks, and hands each handle its updates."""

import asyncio
import itertools
import os
import secrets
import threading
from collections.abc import Iterable, Sequence

from crossrank.engine.grammar import for_schema
from crossrank.engine.handle import Handle, deliver, unfinished_job
from crossrank.engine.params import SamplingParams
from crossrank.engine.rank_loop import Add, Cancel, Loaded, Report, Resume
from crossrank.engine.ranks import GroupRanks, OnBytes, OwnRanks
from crossrank.engine.request import Grammar, Job
from crossrank.engine.setup import Limits, Setup
from crossrank.engine.stats import Stats
from crossrank.runtime.memory.heap import NoRoomError


class Client:
    def __init__(self, ranks: OwnRanks | GroupRanks, setup: Setup, limits: Limits, on_bytes: OnBytes) -> None:
        self.ranks, self.codec, self.lexicon, self.eos_ids = ranks, setup.codec, setup.lexicon, setup.eos_ids
        self.failure: BaseException | None = None  # why no request can run any more
        self.num_ranks = setup.num_ranks
        self._stats_before: Stats | None = None  # when a rank was last lost
        self._handles: dict[int, Handle] = {}
        self._ids, self._lock, self._pid = itertools.count(), threading.RLock(), os.getpid()
        self.codec.context, self.max_running, self.stats = ranks.start(setup, limits, on_bytes, self)

    @property
    def num_open(self) -> int:
        return len(self._handles)

    def make_job(
        self, prompt: list[int], params: SamplingParams, sample: int = 0, grammar: Grammar | None = None
    ) -> Job:
        """Check the settings against the model. Jobs that share a seed differ if their numbers `sample` do."""
        self.codec.check_settings(params)
        if params.json_schema is not None:
            grammar = for_schema(params.json_schema, self.lexicon)
        seed = params.seed
        if seed is None:
            self.check_open()
            seed = self.ranks.agree_on(secrets.randbits(62)) if params.temperature else 0
        stop_ids = frozenset(sorted({*params.stop_token_ids, *(() if params.ignore_eos else self.eos_ids)}))
        max_new_tokens = min(params.max_new_tokens, self.codec.context + 1 - len(prompt))
        return Job(prompt, params, max_new_tokens, stop_ids, (seed, sample), grammar, live=bool(params.stop))

    def submit(self, jobs: Sequence[Job], *, live: bool, owner: object = None) -> list[Handle]:
        """The jobs join in one step. Unless they are `live`, their tokens may come several at a time."""
        self._check_process()
        with self._lock:
            self.check_open()
            live = live or self.ranks.survives  # a token that has come needn't be decoded again
            adds = [Add(next(self._ids), job._replace(live=live or job.live)) for job in jobs]
            handles = {id: Handle(id, job, self.codec, self, owner) for id, job in adds}
            self._handles.update(handles)
            self._send(adds)
        return list(handles.values())

    def cancel(self, id: int) -> None:
        with self._lock:
            if self._handles.pop(id, None):
                self.ranks.send([Cancel(id)])

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool:
        self._check_process()
        return self.ranks.wait(event, timeout)

    async def wait_async(self, event: asyncio.Event) -> None:
        self._check_process()
        await self.ranks.wait_async(event)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.on_failure(closed := ValueError("this LLM has been closed"))
            self.failure = closed
            self.ranks.close()

    def on_report(self, report: Report) -> None:
        self.stats = report.stats.following(self._stats_before) if self._stats_before else report.stats
        for update in report.updates:
            if handle := self._handles.pop(update.id, None) if update.finish_reason else self._handles.get(update.id):
                deliver(handle, update)

    def on_reload(self, resume: Resume, num_ranks: int, loaded: Loaded) -> None:
        """The ranks that are left have a new core, which knows of no request."""
        with self._lock:
            self.codec.context, self.max_running, self.num_ranks = loaded.context, loaded.max_running, num_ranks
            self._stats_before, self.stats = self.stats, loaded.stats.following(self.stats)
            self._send([Add(id, unfinished_job(handle)) for id, handle in list(self._handles.items())], resume)

    def on_refusal(self, ids: Iterable[int], error: BaseException) -> None:
        for id in ids:
            if handle := self._handles.pop(id, None):
                deliver(handle, error)

    def on_failure(self, error: BaseException) -> None:
        with self._lock:
            self.failure = self.failure or error
        self.on_refusal(list(self._handles), self.failure)

    def check_open(self) -> None:
        self._check_process()
        if isinstance(self.failure, Exception):
            raise self.failure.with_traceback(None)
        if self.failure:
            raise ValueError(f"this LLM was ended by a {type(self.failure).__name__} in the middle of a step")

    def _send(self, adds: list[Add], *before: Resume) -> None:
        """The caches may have shrunk since a job was made, and it then gets the context that is left."""
        context, fitting = self.codec.context, []
        for id, job in adds:
            if len(job.prompt) + len(job.delivered) > context:
                problem = f"a rank was lost, and the others have room for sequences of only {context:,} tokens"
                self.on_refusal([id], NoRoomError(problem))
            else:
                fitting.append(
                    Add(id, job._replace(max_new_tokens=min(job.max_new_tokens, context + 1 - len(job.prompt))))
                )
        self.ranks.send([*before, *fitting])

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise ValueError("an LLM belongs to the process that made it, and can't be used in a fork")
