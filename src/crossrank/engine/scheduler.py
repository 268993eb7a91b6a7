"""Decides which tokens each step computes: one of each decoding sequence, and the next chunks of prompts.

Every rank runs the same scheduler on the same requests and tokens, so ranks agree on each step without a message.
A server is one cache and the ranks behind it: all of them in tensor mode, each one alone in data mode.

A step may be planned while the tokens of the one before it are still unknown, but no earlier.
"""

from collections import deque

from crossrank.engine.cache import Cache
from crossrank.engine.request import Chunk, Request, Share, Step
from crossrank.models.batch import Capacity

_TOKENS_A_NEIGHBOUR = 16  # in choosing a server, each sequence that runs there weighs as much as these prompt tokens
_MOST_DELAYS = 8  # steps for which a free seat may stay empty while requests wait
_NOTHING = range(0)


class Server:
    def __init__(self, capacity: Capacity) -> None:
        self.cache = Cache(capacity)
        self.running: list[Request] = []  # from the oldest
        # Of the step being planned:
        self.chunks: list[Chunk] = []
        self.room = 0  # for prompt tokens

    def feed(self, request: Request) -> None:
        """Plan the request's next chunk, for which it has the pages."""
        start, decodes = request.num_fed, request.num_fed >= request.num_known
        stop, scored = start + 1, _NOTHING
        if not decodes:
            stop = self.cache.chunk_end(request, min(request.num_known, start + self.room))
            self.room -= stop - start
            if scored := range(request.unscored.start, min(stop, request.unscored.stop)):
                request.num_scored = scored.stop
        if stop > start:
            samples, request.num_fed = stop >= request.num_known, stop
            self.chunks.append(
                Chunk(request, start, stop, request.seat, request.pages, decodes, samples, scored, request.window_pages)
            )
            if self.cache.reuses:
                self.cache.note_fed(request)

    def release(self, request: Request) -> None:
        self.running.remove(request)
        self.cache.release(request)


class Scheduler:
    def __init__(self, capacity: Capacity, num_servers: int) -> None:
        self.waiting: deque[Request] = deque()
        self.servers = [Server(capacity) for _ in range(num_servers)]
        self.num_preemptions = 0
        self._capacity, self._num_delays = capacity, 0

    def plan(self) -> Step | None:
        num_preemptions = self.num_preemptions
        for server in self.servers:
            self._continue(server)
        # A request that has just been preempted may have a token on its way, and there is no room anyway.
        if self.waiting and self.num_preemptions == num_preemptions:
            self._admit()
        if not any(server.chunks for server in self.servers):
            return None
        prefill = any(server.room < self._capacity.prefill_chunk for server in self.servers)
        return Step(prefill, [Share(server.chunks, *server.cache.take_copies()) for server in self.servers])

    def remove(self, request: Request) -> None:
        if request.server is not None and request.seat >= 0:
            self.servers[request.server].release(request)
        elif request.num_fed < request.max_fed:
            self.waiting.remove(request)

    def _continue(self, server: Server) -> None:
        server.chunks, server.room = [], self._capacity.prefill_chunk
        for request in list(server.running):
            if request.num_fed == request.max_fed:
                server.release(request)
                continue
            if server.cache.reuses:
                server.cache.publish(request)
            server.cache.slide(request)
        for request in list(server.running):
            while request.seat >= 0 and not server.cache.grow(request):
                self._preempt(server)
            if request.seat >= 0:
                server.feed(request)

    def _preempt(self, server: Server) -> None:
        """The youngest gives up its pages, and later computes again whatever of them is gone by then."""
        self.waiting.appendleft(server.running[-1])
        server.release(server.running[-1])
        self.num_preemptions += 1

    def _admit(self) -> None:
        # A step with a prompt in it is slower for every sequence, so a full batch is refilled several at a time.
        num_free = sum(len(server.cache.seats) for server in self.servers)
        too_few = num_free < min(len(self.waiting), self._capacity.num_seats * len(self.servers) // 8)
        self._num_delays = self._num_delays + 1 if too_few and num_free else 0
        if not too_few or self._num_delays > _MOST_DELAYS:
            while self.waiting and self._place(self.waiting[0]):
                self.waiting.popleft()

    def _place(self, request: Request) -> bool:
        """On the server that has the least to do for it. It waits a step for one that has its prefix but is busy."""
        choices = []
        for index, server in enumerate(self.servers):
            if server.cache.seats and request.server in (None, index):
                reusable = server.cache.reusable(request)
                choices.append((_TOKENS_A_NEIGHBOUR * len(server.running) - reusable, index, reusable))
        for _, index, reusable in sorted(choices):
            server = self.servers[index]
            if reusable and (not server.room or server.cache.is_about_to_have(request)):
                return False
            if server.room and server.cache.admit(request):
                if request.server is None:
                    request.server, request.num_cached = index, request.num_fed
                request.num_known = len(request.tokens)
                server.running.append(request)
                server.feed(request)
                return True
        return False
