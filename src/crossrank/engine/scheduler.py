"""Decides which tokens each step computes. Sequences join the batch when there is room, and leave as they finish.

Every rank runs the same scheduler on the same requests and tokens, so ranks agree on each step without a message.
A server is one cache and the ranks behind it: all of them in tensor mode, each one alone in data mode.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from crossrank.models.batch import Capacity


@dataclass(eq=False)
class Request:
    index: int
    prompt: Sequence[int]
    max_new_tokens: int
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    num_fed: int = 0  # tokens in the cache once every planned step has run
    seat: int = -1  # its row of the server's recurrent states and last tokens, while it runs
    pages: list[int] = field(default_factory=list)

    @property
    def max_fed(self) -> int:
        """The last new token is never fed back."""
        return len(self.prompt) + self.max_new_tokens - 1


class Chunk(NamedTuple):
    """Positions `start` to `stop` of one request."""

    request: Request
    start: int
    stop: int

    @property
    def samples(self) -> bool:
        return self.stop >= len(self.request.prompt)


class Step(NamedTuple):
    prefill: bool
    chunks: list[list[Chunk]]  # for each server


class _Server:
    """A request takes all the pages it may need when it joins, so a running one never waits for memory."""

    def __init__(self, capacity: Capacity) -> None:
        self.running: list[Request] = []
        self._page_size = capacity.page_size
        # Freed pages are taken again first, so the memory of the others is never touched.
        self._seats = list(reversed(range(capacity.num_seats)))
        self._pages = list(reversed(range(capacity.num_pages)))

    def admit(self, request: Request) -> bool:
        num_pages = -(-request.max_fed // self._page_size)
        if not self._seats or num_pages > len(self._pages):
            return False
        request.seat, request.pages = self._seats.pop(), [self._pages.pop() for _ in range(num_pages)]
        self.running.append(request)
        return True

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self._seats.append(request.seat)
        self._pages.extend(reversed(request.pages))


class Scheduler:
    def __init__(self, capacity: Capacity, num_servers: int, stop_ids: Collection[int]) -> None:
        self.waiting: deque[Request] = deque()
        self._capacity, self._stop_ids = capacity, stop_ids
        self._servers = [_Server(capacity) for _ in range(num_servers)]

    def plan(self) -> Step | None:
        """The next step, which may be planned before the tokens of the one before it are known."""
        self._admit()
        step = Step(True, [self._prefill_chunks(server) for server in self._servers])
        if not any(step.chunks):
            step = Step(False, [[Chunk(r, r.num_fed, r.num_fed + 1) for r in s.running] for s in self._servers])
        for server, chunks in zip(self._servers, step.chunks, strict=True):
            for request, _, stop in chunks:
                request.num_fed = stop
                if request.num_fed == request.max_fed:
                    server.release(request)
        return step if any(step.chunks) else None

    def record(self, step: Step, last_tokens: Sequence[Sequence[int]]) -> list[Request]:
        """Takes each server's tokens by seat, and returns the requests that got one."""
        advanced = []
        for server, chunks, tokens in zip(self._servers, step.chunks, last_tokens, strict=True):
            for request in (chunk.request for chunk in chunks if chunk.samples and not chunk.request.finish_reason):
                request.tokens.append(tokens[request.seat])
                advanced.append(request)
                if request.tokens[-1] in self._stop_ids:
                    request.finish_reason = "stop"
                    if request in server.running:
                        server.release(request)
                elif len(request.tokens) == request.max_new_tokens:
                    request.finish_reason = "length"
        return advanced

    def _admit(self) -> None:
        # A prefill step holds up every running sequence, so places are refilled several at a time.
        num_seats = self._capacity.num_seats * len(self._servers)
        num_free = num_seats - sum(len(server.running) for server in self._servers)
        if num_free < min(len(self.waiting), num_seats // 8):
            return
        while self.waiting and any(
            server.admit(self.waiting[0]) for server in sorted(self._servers, key=lambda server: len(server.running))
        ):
            self.waiting.popleft()

    def _prefill_chunks(self, server: _Server) -> list[Chunk]:
        chunks, room = [], self._capacity.prefill_chunk
        for request in server.running:
            if (size := min(room, len(request.prompt) - request.num_fed)) > 0:
                chunks.append(Chunk(request, request.num_fed, request.num_fed + size))
                room -= size
        return chunks
