"""A socket to the launcher, which closes when the launcher wants its ranks to end, or has died."""

import contextlib
import os
import select
import sys
import threading
import time
from typing import NoReturn

import torch

from crossrank.toolchain import torch_private

_VARIABLE = "CROSSRANK_LIFELINE"
_LINGER_SECONDS = 0.3  # for waits to see the abort word, and the program its error

descriptor: int | None = None  # each group's watchdog sets the abort word when this hangs up


def hold(lifeline: int) -> None:
    """From now on this process ends with its launcher, once its kernels have."""
    global descriptor
    descriptor = lifeline
    os.set_inheritable(lifeline, False)
    threading.Thread(target=_leave_when_cut, args=(lifeline,), name="crossrank lifeline", daemon=True).start()


def bequeath(lifeline: int) -> None:
    """Before an exec: leave the lifeline for the new program's `inherit`."""
    os.set_inheritable(lifeline, True)
    os.environ[_VARIABLE] = f"{lifeline} {os.fstat(lifeline).st_ino}"


def inherit() -> None:
    with contextlib.suppress(KeyError, ValueError, OSError):
        lifeline, inode = map(int, os.environ.pop(_VARIABLE).split())
        if os.fstat(lifeline).st_ino == inode:  # a process in between may have closed it
            hold(lifeline)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()


def leave(code: int) -> NoReturn:
    try:
        flush_output()
        if torch.cuda.is_initialized():
            for index in range(torch.cuda.device_count()):
                if torch_private.has_context(index):
                    torch.cuda.synchronize(index)
    finally:
        os._exit(code)


def _leave_when_cut(lifeline: int) -> None:
    poll = select.poll()
    poll.register(lifeline, select.POLLRDHUP)
    poll.poll()
    time.sleep(_LINGER_SECONDS)
    leave(1)
