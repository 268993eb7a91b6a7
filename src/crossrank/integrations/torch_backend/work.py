"""Handles for torch.distributed's calls, and the threads on which asynchronous ones run."""

import datetime
import queue
import threading
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.runtime.group import Group


class Work(dist.Work):
    """A call whose results go into `tensors`, and that the host carries out."""

    def __init__(self, tensors: list[Tensor], sequencer: "Sequencer | None" = None) -> None:
        """`sequencer` is the one whose thread is to finish it."""
        super().__init__()
        self._sequencer = sequencer
        self.source = -1  # of a message
        self.ended = threading.Event()
        self._tensors = tensors
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._trigger: torch.futures.Future | None = None
        self._future: torch.futures.Future | None = None

    def finish(self, error: Exception | None = None) -> "Work":
        with self._lock:
            self._error, trigger, self._trigger = error, self._trigger, None
            self.ended.set()
        if trigger is not None:
            trigger.set_result(None)
        return self

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """Without a timeout of its own, the group's bounds it."""
        if not self.ended.is_set() and self._sequencer and self._sequencer.is_current:
            raise RuntimeError("a message's callback can't wait for a later message, which its own thread would move")
        if not self.ended.is_set() and not self.ended.wait(timeout.total_seconds() if timeout else None):
            raise _Unfinished(f"the call hasn't ended after {timeout}")
        if self._error:
            raise self._error
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self.ended.is_set()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._error

    def get_future(self) -> torch.futures.Future:
        """It fails by a callback that raises. After `set_exception`, C++ would take the exception for the tensors."""
        with self._lock:
            if self._future is None:
                trigger: torch.futures.Future = torch.futures.Future()
                self._future = trigger.then(lambda _: self._outcome())
                if self.ended.is_set():
                    trigger.set_result(None)
                else:
                    self._trigger = trigger
            return self._future

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def _outcome(self) -> list[Tensor]:
        if self._error:
            raise self._error
        return self._tensors


class StreamWork(Work):
    """A call that has been queued on the current stream, which a wait makes the then current one follow."""

    def __init__(self, tensors: list[Tensor], group: Group) -> None:
        super().__init__(tensors)
        self._group, self._stream = group, torch.cuda.current_stream(group.device)
        self._event = self._stream.record_event()
        self.ended.set()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        """As with NCCL, the host waits too only if there is a timeout."""
        torch.cuda.current_stream(self._group.device).wait_event(self._event)
        deadline = time.monotonic() + timeout.total_seconds() if timeout else None
        while deadline and not self._event.query():
            if time.monotonic() > deadline:
                raise _Unfinished(f"the call hasn't ended after {timeout}")
            time.sleep(1e-4)
        if self.exception():
            self._group.check()
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def exception(self) -> BaseException | None:
        return self._group.internals.health.error()

    def get_future(self) -> torch.futures.Future:
        if self._future is None and not self.exception():
            self._future = torch.futures.Future(devices=[self._group.device])
            with torch.cuda.stream(self._stream):
                self._future.set_result(self._tensors)
        return super().get_future()

    def _outcome(self) -> list[Tensor]:
        self._group.check()
        return self._tensors


class WorkOfMany(Work):
    def __init__(self, works: list[Work]) -> None:
        super().__init__([])
        self._works = works

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def exception(self) -> BaseException | None:
        return next(filter(None, (work.exception() for work in self._works)), None)

    def get_future(self) -> torch.futures.Future:
        return torch.futures.collect_all([work.get_future() for work in self._works])


class _Unfinished(TimeoutError, RuntimeError):
    """Gloo's callers expect a RuntimeError."""


class Sequencer:
    """Runs tasks in order on a thread, which starts with the first."""

    def __init__(self, *, nests: bool = False) -> None:
        """With `nests`, a task that a future's callback submits runs at once, since the callback may wait for it."""
        self._nests = nests
        self.last: Work | None = None  # None once it is known to have ended
        self._tasks: queue.SimpleQueue[tuple[Callable[[], object], Work] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()

    @property
    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Callable[[], object], tensors: list[Tensor]) -> Work:
        if self._nests and self.is_current:
            return _perform(task, Work(tensors))
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="crossrank backend", daemon=True)
                self._thread.start()
            self.last = work = Work(tensors, self)
            self._tasks.put((task, work))
        return work

    def drain(self) -> None:
        """Wait for the tasks. Their errors are for their own handles."""
        if self.last is not None and not self.is_current:
            marker = self.submit(lambda: None, [])  # which follows the last task's callbacks too
            marker.ended.wait()
            with self._lock:
                self.last = None if self.last is marker else self.last

    def close(self) -> None:
        if self._thread is not None:
            self._tasks.put(None)
            self._thread.join()
            self._thread = None  # a later task gets a new one, and so its error

    def _serve(self) -> None:
        while entry := self._tasks.get():
            _perform(*entry)
            del entry


def _perform(task: Callable[[], object], work: Work) -> Work:
    try:
        with torch.inference_mode():
            task()
    except Exception as error:
        return work.finish(error)
    return work.finish()
