"""The two places where an LLM's cores can live. Either takes `News` to them, and brings `Report`s back."""

import asyncio
import contextlib
import hashlib
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

from crossrank.engine import rank_loop, survival
from crossrank.engine.core import Core
from crossrank.engine.exchange import exchange
from crossrank.engine.rank_loop import Add, Call, Cancel, Loaded, News, Report, Resume
from crossrank.engine.setup import Limits, Setup
from crossrank.errors import Error
from crossrank.launch.pool import RankPool
from crossrank.launch.supervisor import GRACE_SECONDS
from crossrank.runtime import logs
from crossrank.runtime.connect import launchers
from crossrank.runtime.devices import DeviceLike
from crossrank.runtime.group import Group

OnBytes = Callable[[int], None] | None


class Listener(Protocol):
    def on_report(self, report: Report) -> None: ...

    def on_reload(self, resume: Resume, num_ranks: int, loaded: Loaded) -> None: ...

    def on_refusal(self, ids: list[int], error: BaseException) -> None: ...

    def on_failure(self, error: BaseException) -> None: ...


class OwnRanks:
    """New processes, one a rank, which step by themselves. One thread sends to them, and another listens."""

    def __init__(self, size: int, device: DeviceLike, mps: bool, timeout: float, survives: bool) -> None:
        launchers.warn_if_several("LLM", "for one model across them, pass group=crossrank.init()")
        self._pool = RankPool(size, device=device, mps=mps, timeout=timeout)
        self.survives, self._round = survives, 0
        self._outbox = queue.SimpleQueue[list[News]]()
        self._answers = deque[Future[Any]]()
        self._receiver: threading.Thread | None = None
        self._calling = threading.Lock()

    def start(self, setup: Setup, limits: Limits, on_bytes: OnBytes, listener: Listener) -> Loaded:
        on_event = (lambda rank, done: on_bytes(done)) if on_bytes else None
        loaded = self._pool.run(rank_loop.load, setup, limits, on_bytes is not None, on_event=on_event)[0]
        self._listener = listener
        self._receiver = threading.Thread(
            target=self._receive_all, args=(setup, limits), name="crossrank-receiver", daemon=True
        )
        self._receiver.start()
        return loaded

    def send(self, news: list[News]) -> None:
        """Never blocks. The news of one call reach the same step."""
        self._outbox.put(news)

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool:
        return event.wait(timeout)

    async def wait_async(self, event: asyncio.Event) -> None:
        await event.wait()

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Rank 0's result of `function(group, core, *args)`, which every rank runs between two steps."""
        with self._calling:
            if self._pool.closed:
                raise ValueError("the ranks have been ended")
            self._answers.append(answer := Future[Any]())
            self.send([Call(function, args)])
        return answer.result()

    def agree_on(self, seed: int) -> int:
        return seed

    def close(self) -> None:
        self.send([None])
        if self._receiver is None:
            self._pool.close()
        elif self._receiver is not threading.current_thread():
            try:
                self._receiver.join(GRACE_SECONDS)
            finally:
                self._pool.abort()  # if they are still in a long step
                self._receiver.join()

    def _send_all(self) -> None:
        news: list[News] = []
        while None not in news:
            news = self._outbox.get()
            while not self._outbox.empty():
                news += self._outbox.get()
            try:
                self._pool.post(news)
            except Exception as error:
                if isinstance(error, Error) or not self._pool.closed:  # else the receiver has the cause
                    self._listener.on_failure(error)
                return self._pool.abort()

    def _receive_all(self, setup: Setup, limits: Limits) -> None:
        sender = threading.Thread(target=self._send_all, name="crossrank-sender", daemon=True)
        failure: BaseException = ValueError("the ranks have been ended")

        def on_event(rank: int, message: tuple[int, Any]) -> None:
            round, event = message
            if event is None and sender.ident is None:  # all ranks have the pool's request, so posts come after it
                sender.start()
            elif isinstance(event, survival.Reloaded):
                if round > self._round:
                    self._resume(round, event)
            elif isinstance(event, Report) and round == self._round:
                self._listener.on_report(event)
            elif event and round == self._round:
                self._answers.popleft().set_result(*event)

        try:
            if self.survives:
                self._pool.outlast(survival.serve, setup, limits, on_event=on_event)
            else:
                self._pool.run(rank_loop.serve, on_event=on_event)
        except BaseException as error:
            self._listener.on_failure(failure := error)
        finally:
            self.send([None])
            with self._calling, contextlib.suppress(Exception):
                self._pool.close()
            while self._answers:
                self._answers.popleft().set_exception(failure)

    def _resume(self, round: int, event: survival.Reloaded) -> None:
        logs.warning("%s; the model goes on with %d of its %d ranks", event.cause, event.num_ranks, self._pool.size)
        with self._calling:
            self._round = round
            while self._answers:
                self._answers.popleft().set_exception(event.cause)
            self._listener.on_reload(Resume(round), event.num_ranks, event.loaded)


class GroupRanks:
    """This process is one of the ranks, and all of them make the same calls. Whoever waits for a request steps."""

    survives = False

    def __init__(self, group: Group) -> None:
        self._group, self._outbox, self._lock = group, deque[list[News]](), threading.RLock()
        self._core: Core | None = None

    def start(self, setup: Setup, limits: Limits, on_bytes: OnBytes, listener: Listener) -> Loaded:
        self._check_same((setup, limits))
        self._core, self._listener = Core(self._group, setup, limits, on_bytes), listener
        return Loaded.of(self._core)

    def send(self, news: list[News]) -> None:
        self._outbox.append(news)

    def wait(self, event: threading.Event, timeout: float | None = None) -> bool:
        if timeout is not None and self._group.size > 1:
            raise ValueError("with a group of several ranks a wait takes no timeout, since their clocks would disagree")
        start = time.monotonic()
        while not event.is_set() and (timeout is None or time.monotonic() < start + timeout):
            with self._lock:
                if not event.is_set():
                    self._step()
        return event.is_set()

    async def wait_async(self, event: asyncio.Event) -> None:
        while not event.is_set():
            with self._lock:
                self._step()
            await asyncio.sleep(0)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        with self._lock:
            self._take_news()
            return function(self._group, self._core, *args)

    def agree_on(self, seed: int) -> int:
        with self._lock:
            return exchange(self._group, seed)[0]

    def close(self) -> None:
        with self._lock:
            self._core = None

    def _step(self) -> None:
        try:
            self._take_news()
            if self._core:
                self._listener.on_report(Report(self._core.step(), self._core.stats()))
        except BaseException as error:  # half a step can't be resumed
            self._listener.on_failure(error)
            raise

    def _take_news(self) -> None:
        if self._core and (news := [item for _ in range(len(self._outbox)) for item in self._outbox.popleft()]):
            try:
                self._apply(self._core, news)
            except ValueError as error:
                self._listener.on_refusal([item.id for item in news if isinstance(item, Add)], error)
                running = set(self._core.open_ids)
                with contextlib.suppress(ValueError):  # if these differ too, the requests run to their ends
                    self._apply(self._core, [item for item in news if isinstance(item, Cancel) and item.id in running])

    def _apply(self, core: Core, news: list[Any]) -> None:
        """Requests are compared by their places, since a refusal may have left the ranks with different ids."""
        ids = [*core.open_ids, *(item.id for item in news if isinstance(item, Add))]
        places = {id: place for place, id in enumerate(ids)}
        # Only some ranks may follow the text.
        self._check_same([n.job._replace(live=False) if isinstance(n, Add) else places.get(n.id) for n in news])
        rank_loop.apply(core, news)

    def _check_same(self, value: object) -> None:
        """Steps of one shape on different prompts would pass every collective's check, and give nonsense."""
        if self._group.size > 1:
            digest = int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=7).digest())
            digests = exchange(self._group, digest)
            if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
                raise ValueError(f"rank {others[0]} and rank 0 were given different models, prompts or settings")
