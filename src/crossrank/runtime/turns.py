"""Lets one thread at a time make a group's calls, in the order of arrival.

A lock would cost a twentieth of a small all-reduce between cores. So a turn is taken by deleting an attribute, which
only one thread can succeed in, and those that find it gone wait in a queue and poll.
"""

import collections
import inspect
import time
import traceback
from collections.abc import Callable
from threading import get_ident
from typing import Any, TypeVar

from crossrank.runtime import logs

Result = TypeVar("Result")

_POLL_SECONDS = 1e-4
_RACING = (
    "two threads are calling on one group at once. Its calls are made in the order of their arrival, which must be the "
    "same on every rank; Group.split gives a thread a group of its own"
)


class Turn:
    __slots__ = ("_check", "_warned", "free", "holder", "queue", "shortcut")

    def __init__(self, check: Callable[[], None]) -> None:
        """`check` raises the group's error, which ends a wait. The holder's own waits are bounded."""
        self._check, self._warned = check, False
        self.holder: int | None = None  # a thread's identifier
        self.queue: collections.deque[int] = collections.deque()
        self.free = True
        # For a caller that takes the turn by itself, and then has it in a variable `held_turn`. A waiter clears it.
        self.shortcut: Any = None

    def run(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Not a context manager, since a Ctrl-C on the way into `__exit__` would keep the turn for good."""
        me = get_ident()
        try:
            if self.queue:
                raise AttributeError
            del self.free
        except AttributeError:
            taken = False
        else:
            self.holder, taken = me, True
        if not taken and (self.is_held_here() or me in self.queue):
            raise ValueError("this thread is already in a call on the group, so a signal handler can't make another")
        try:
            if not taken:
                self._wait(me)
            return function(*arguments)
        finally:
            if self.holder == me:
                self.holder, self.free = None, True

    def run_if_free(self, function: Callable[[], object]) -> bool:
        """The quickest way. `is_held_here` then finds the holder by its variable."""
        if self.queue:
            return False
        try:
            del self.free
        except AttributeError:
            return False
        held_turn = self
        try:
            function()
        finally:
            held_turn.free = True
        return True

    def is_held_here(self) -> bool:
        if hasattr(self, "free") or self.holder is not None:
            return self.holder == get_ident()
        frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
        return any(
            "held_turn" in frame.f_code.co_varnames and frame.f_locals.get("held_turn") is self for frame in frames
        )

    def try_to_take(self, me: int) -> bool:
        try:
            del self.free
        except AttributeError:
            return False
        self.holder = me
        return True

    def give_back(self) -> None:
        self.holder, self.free = None, True

    def _wait(self, me: int) -> None:
        try:
            self.queue.append(me)
            if not self._warned:
                self._warned = True
                logs.warning(_RACING)
            while self.queue[0] != me or not self.try_to_take(me):
                self.shortcut = None
                self._check()
                time.sleep(_POLL_SECONDS)
        finally:
            if me in self.queue:
                self.queue.remove(me)
