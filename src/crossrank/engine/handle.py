"""The caller's side of one request."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Protocol

from crossrank.engine.outputs import Logprob, Output, Piece
from crossrank.engine.request import Job, Update
from crossrank.engine.text import Codec
from crossrank.engine.transcript import Transcript
from crossrank.engine.wakers import waker

_NO_TOKEN = "the model's logits aren't finite: its weights are damaged, or they overflow this dtype"


class Source(Protocol):
    """Where a handle's updates come from."""

    def cancel(self, id: int) -> None: ...

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool: ...

    async def wait_async(self, event: asyncio.Event) -> None: ...


class Handle:
    """A running request, from `LLM.submit`. Any thread may use it.

    Iterating over it, with `for` or `async for`, gives its text from the start, in `Piece`s. A reader that falls behind
    gets longer pieces, and holds up nothing. Leaving the loop doesn't cancel the request. `await handle` is the result.
    """

    def __init__(self, id: int, job: Job, codec: Codec, source: Source, owner: object) -> None:
        self._owner = owner  # the LLM, whose ranks end once nothing refers to it
        self._id, self._job, self._codec, self._source = id, job, codec, source
        self._tokens: list[int] = []
        self._logprobs: list[Logprob] = []
        self._prompt_logprobs: list[Logprob | None] = [None]
        self._num_cached = 0
        self._stop_finder = Transcript(codec, job.params) if job.params.stop else None
        self._outcome: str | BaseException | None = None  # a finish reason or an error
        self._output: Output | None = None
        self._done, self._lock = threading.Event(), threading.RLock()
        self._watchers: list[Callable[[], object]] = []

    def done(self) -> bool:
        return self._outcome is not None

    def result(self, timeout: float | None = None) -> Output:
        """Wait for the end, and raise the request's error if it has one. After a TimeoutError it goes on running."""
        if not self.done() and not self._source.wait(self._done, timeout):
            raise TimeoutError(f"the request hasn't finished after {timeout:g} s")
        if not isinstance(self._outcome, str):
            assert self._outcome is not None
            raise self._outcome
        self._output = self._output or self._make_output(self._outcome)
        return self._output

    def cancel(self) -> bool:
        """End the request with the tokens that it has, and free its pages. False if it had already ended."""
        if ended := self._end("cancelled"):
            self._source.cancel(self._id)
        return ended

    def __iter__(self) -> Iterator[Piece]:
        reader, changed = Reader(self), threading.Event()
        with watching(self, changed.set):
            while not reader.finished:
                changed.clear()
                if (piece := reader.read()) is not None:
                    yield piece
                elif not reader.finished:
                    self._source.wait(changed)

    async def __aiter__(self) -> AsyncIterator[Piece]:
        reader, changed = Reader(self), asyncio.Event()
        with watching(self, waker(changed)):
            while not reader.finished:
                changed.clear()
                if (piece := reader.read()) is not None:
                    yield piece
                elif not reader.finished:
                    await self._source.wait_async(changed)

    def __await__(self) -> Iterator[object]:
        return self._result_async().__await__()

    async def _result_async(self) -> Output:
        wake = waker(ended := asyncio.Event())
        with watching(self, lambda: self.done() and wake()):
            if not self.done():
                await self._source.wait_async(ended)
        return self.result()

    def _take(self, update: Update) -> None:
        with self._lock:
            if self.done():
                return
            self._num_cached = self._num_cached if self._tokens else update.num_cached
            self._prompt_logprobs += [Logprob(*score) for score in update.prompt_scores]
            self._logprobs += [Logprob(*score) for score in update.scores]
            self._tokens += update.tokens
            if self._stop_finder and update.finish_reason != "stop":
                self._stop_finder.add(update.tokens)
                if self._stop_finder.stopped:
                    self._source.cancel(self._id)
                    self._end("stop")
            if update.finish_reason == "error":
                too_hard = "; or else the schema has grown too complex to follow" if self._job.grammar else ""
                self._end(ValueError(_NO_TOKEN + too_hard))
            elif update.finish_reason:
                self._end(update.finish_reason)
            else:
                self._notify()

    def _end(self, outcome: str | BaseException) -> bool:
        with self._lock:
            if self.done():
                return False
            self._outcome = outcome
            self._done.set()
            self._notify()
            return True

    def _notify(self) -> None:
        for watcher in list(self._watchers):
            watcher()

    def _make_output(self, reason: str) -> Output:
        job, params = self._job, self._job.params
        if self._stop_finder and self._stop_finder.stopped:
            text = self._stop_finder.text
        else:
            text = self._codec.decode(self._tokens[:-1] if reason == "stop" else self._tokens, params)
        return Output(
            text,
            self._tokens,
            reason,
            len(job.prompt),
            logprobs=None if params.logprobs is None else self._logprobs,
            prompt_logprobs=None if params.prompt_logprobs is None else self._prompt_logprobs,
            num_cached_tokens=self._num_cached,
        )


class Reader:
    """One reader's place in a handle's output. The text is decoded in that reader's thread."""

    def __init__(self, handle: Handle) -> None:
        self.finished = False
        self._handle, self._transcript = handle, Transcript(handle._codec, handle._job.params)
        self._num_tokens = self._num_characters = 0

    def read(self) -> Piece | None:
        """What is new, without waiting."""
        handle = self._handle
        with handle._lock:
            self.finished = handle.done()
            tokens, logprobs = handle._tokens[self._num_tokens :], handle._logprobs[self._num_tokens :]
        if self.finished:
            text = handle.result().text[self._num_characters :]
        else:
            text = self._transcript.add(tokens)
        self._num_tokens += len(tokens)
        self._num_characters += len(text)
        if not tokens and not text:
            return None
        piece = Piece(text)
        piece.token_ids, piece.logprobs = tokens, None if handle._job.params.logprobs is None else logprobs
        return piece


@contextlib.contextmanager
def watching(handle: Handle, watcher: Callable[[], object]) -> Iterator[None]:
    """`watcher` is called after each change, in whichever thread made it, and must not block."""
    handle._watchers.append(watcher)
    try:
        yield
    finally:
        handle._watchers.remove(watcher)


def prompt_logprobs_so_far(handle: Handle) -> list[Logprob | None]:
    """They are all there before the first piece."""
    return handle._prompt_logprobs


def unfinished_job(handle: Handle) -> Job:
    """The job that goes on where the handle's tokens end."""
    return handle._job._replace(delivered=tuple(handle._tokens))


def deliver(handle: Handle, news: Update | BaseException) -> None:
    if isinstance(news, BaseException):
        handle._end(news)
    else:
        handle._take(news)
