"""Threads for calls that block beyond the reach of Ctrl-C, so that the caller can go on watching the group."""

import queue
import threading
from collections.abc import Callable

_NAME = "crossrank network"


def is_current() -> bool:
    return threading.current_thread().name == _NAME


class Job:
    def __init__(self, function: Callable[[], object]) -> None:
        self.function: Callable[[], object] | None = function
        self.error: BaseException | None = None
        self.done = False
        self.running = threading.Lock()
        self.running.acquire()

    def wait(self, seconds: float) -> bool:
        """Whether the job has ended."""
        return self.done or self.running.acquire(timeout=seconds)


class Workers:
    """Starts a thread only when all are busy. They are daemons: one that is stuck never holds up the process's exit."""

    def __init__(self) -> None:
        self._idle: list[queue.SimpleQueue[Job | None]] = []
        self._threads: dict[queue.SimpleQueue[Job | None], threading.Thread] = {}
        self._closed = False

    def start(self, function: Callable[[], object]) -> Job:
        try:
            jobs = self._idle.pop()
        except IndexError:
            jobs = queue.SimpleQueue()
            thread = threading.Thread(target=self._serve, args=(jobs,), name=_NAME, daemon=True)
            thread.start()
            self._threads[jobs] = thread
        jobs.put(job := Job(function))
        if self._closed:  # another thread, which still had a transfer to abort
            jobs.put(None)
        return job

    def end(self, job: Job, abort: Callable[[], object]) -> None:
        """Call `abort` until a job has ended, for half a second at most."""
        for _ in range(5):
            if job.done:
                return
            self.start(abort)
            job.wait(0.1)

    def close(self) -> None:
        self._closed = True
        for jobs, thread in list(self._threads.items()):
            jobs.put(None)
            thread.join(None if jobs in self._idle else 0.1)

    def _serve(self, jobs: "queue.SimpleQueue[Job | None]") -> None:
        while (job := jobs.get()) and job.function:
            try:
                job.function()
            except BaseException as error:
                job.error = error
            job.function = None  # and with it the caller's tensors
            self._idle.append(jobs)
            job.done = True
            job.running.release()
