"""Where compiled kernels are kept, and the lock that lets one rank compile for all."""

import contextlib
import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

_PATIENCE_SECONDS = 30.0
_held: set[tuple[int, str]] = set()


def cache_folder() -> Path:
    if folder := os.environ.get("CROSSRANK_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "crossrank"


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


@contextlib.contextmanager
def compile_lock(*key: object) -> Iterator[None]:
    """It only saves work, so a process goes on without it if the folder is read-only or the holder takes too long."""
    holder = threading.get_ident(), digest(repr(key).encode())
    with contextlib.ExitStack() as stack:
        if holder not in _held:
            with contextlib.suppress(OSError):
                (folder := cache_folder() / "locks").mkdir(mode=0o700, parents=True, exist_ok=True)
                _acquire(stack.enter_context(open(folder / holder[1], "w")).fileno())
            _held.add(holder)
            stack.callback(_held.remove, holder)
        yield


def _acquire(descriptor: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.003)
