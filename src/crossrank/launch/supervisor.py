"""The process between a launcher and its ranks. It forks them, tells the launcher how each ends, and outlives them.

The launcher holds one end of a lifeline. When that closes, by choice or by death, each rank's watchdogs set the abort
word, the rank lets its kernels end and exits, and only then is whatever remains killed.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import time
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import NoReturn

from crossrank.launch import mps as mps_service
from crossrank.runtime.health import lifeline
from crossrank.runtime.resources import cores

GRACE_SECONDS = 2.0  # for the other ranks to meet a failure in their own code
_PR_SET_PDEATHSIG = 1


class ExitCodes:
    """In the launcher: what the supervisor reports over the lifeline."""

    def __init__(self, line: socket.socket) -> None:
        self._line = line
        self.codes: dict[int, int] = {}  # by rank, in the order of their ends; negative for a signal
        self.stopped: dict[int, float] = {}  # the ranks that a signal has stopped, and since when

    def read(self, seconds: float | None) -> bool:
        """False if nothing came in time, or the supervisor has ended."""
        text = self._line.recv(1 << 16) if wait([self._line], seconds) else b""
        for rank, news in map(str.split, text.decode().splitlines()):
            self.stopped.pop(int(rank), None)
            if news == "stopped":
                self.stopped[int(rank)] = time.monotonic()
            elif news != "continued":
                self.codes[int(rank)] = int(news)
        return bool(text)

    def await_all(self, size: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while len(self.codes) < size and self.read(deadline - time.monotonic()):
            pass


def describe_end(rank: int, code: int | None) -> str:
    if code is None or code >= 0:
        return f"rank {rank} ended" if code is None else f"rank {rank} exited with status {code}"
    name = next((known.name for known in signal.Signals if known == -code), f"signal {-code}")
    return f"rank {rank} was killed by {name}"


def fork(main: Callable[[], None]) -> int:
    """Start a supervisor as a copy of this process."""
    lifeline.flush_output()
    if pid := os.fork():
        return pid
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        main()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def supervise(
    size: int, be_rank: Callable[[int], None], line: int, *, uses_gpu: bool, mps: bool, theirs: Iterable[int] = ()
) -> None:
    """Call `be_rank` in a process for each rank. `theirs` are descriptors that only the ranks may keep open."""
    # These reach a whole process group, and the ranks' kernels must end before the supervisor does.
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGTERM, signal.SIGHUP)}
    with mps_service.private_service() if mps else contextlib.nullcontext():
        supervisor, ranks, shares = os.getpid(), {}, cores.divide(size)
        for rank in range(size):
            if (pid := os.fork()) == 0:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
                _start(be_rank, rank, shares[rank], supervisor)
            ranks[pid] = rank
        for descriptor in theirs:
            os.close(descriptor)
        # A process killed under MPS with kernels running can wedge the GPU for its other users.
        _watch(ranks, line, 0.6 if not uses_gpu else 120 if mps_service.is_running() else 10)


def _start(be_rank: Callable[[int], None], rank: int, cpus: list[int], supervisor: int) -> NoReturn:
    code = 1
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() == supervisor:
            os.sched_setaffinity(0, cpus)  # before it touches memory, which then comes from these CPUs' node
            be_rank(rank)
            code = 0
    except BrokenPipeError:  # the launcher has stopped listening
        pass
    except Exception:
        traceback.print_exc()
    finally:
        lifeline.leave(code)


def _watch(ranks: dict[int, int], line: int, grace: float) -> None:
    deadline, poll = None, select.poll()
    poll.register(line, select.POLLRDHUP)
    while ranks:
        pid, code = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid in ranks:
            if os.WIFSTOPPED(code) or os.WIFCONTINUED(code):
                report = f"{ranks[pid]} {'stopped' if os.WIFSTOPPED(code) else 'continued'}\n"
            else:
                report = f"{ranks.pop(pid)} {os.waitstatus_to_exitcode(code)}\n"
            with contextlib.suppress(OSError):
                os.write(line, report.encode())
        elif deadline is None:
            deadline = time.monotonic() + grace if poll.poll(20) else None
            for pid in ranks if deadline else ():
                os.kill(pid, signal.SIGCONT)  # so that a stopped one can let its kernels end
        else:
            time.sleep(0.005)
            for pid in ranks if time.monotonic() > deadline else ():
                os.kill(pid, signal.SIGKILL)
