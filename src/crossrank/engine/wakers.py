"""Sets an event loop's events from other threads. A step wakes every stream, and one system call serves them all."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable


class _Due:
    def __init__(self) -> None:
        self._events, self._is_scheduled = deque[asyncio.Event](), False

    def add(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        self._events.append(event)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(self._set_all)

    def _set_all(self) -> None:
        self._is_scheduled = False  # first, so that an event that is added meanwhile is either seen or scheduled
        while self._events:
            self._events.popleft().set()


_by_loop = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Due]()


def waker(event: asyncio.Event) -> Callable[[], None]:
    loop = asyncio.get_running_loop()
    return functools.partial(_by_loop.setdefault(loop, _Due()).add, loop, event)
