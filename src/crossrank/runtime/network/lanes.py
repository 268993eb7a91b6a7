"""Send and receive between islands. As within one, a small message doesn't wait for its receiver."""

import collections
import threading
from typing import NamedTuple

import torch

from crossrank.errors import Error, MismatchError
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.health import failures
from crossrank.runtime.health.monitor import Health
from crossrank.runtime.network.courier import Courier

_MOST_COPIES, _MOST_COPIED_BYTES = 8, 512 << 10


class _Message(NamedTuple):
    tensor: torch.Tensor
    contents: str
    ready: torch.cuda.Event | None


class Lane:
    """The messages from `src` to `dst`, one of which is this rank. A worker moves them in order."""

    def __init__(self, courier: Courier, control: Control, health: Health, src: int, dst: int) -> None:
        self._courier, self._control, self._health, self._src, self._dst = courier, control, health, src, dst
        self._sending, self._peer, self._channel = src == control.rank, src + dst - control.rank, f"{src} to {dst}"
        self._messages: collections.deque[_Message] = collections.deque()
        self._changed = threading.Condition()
        self._lent = False  # whether the last message is still in the caller's own tensor
        self._stream: torch.cuda.Stream | None = None

    def describe(self, contents: str, rank: int | None = None) -> str:
        sending = self._sending if rank is None else rank == self._src
        return f"send({contents}, dst={self._dst})" if sending else f"recv({contents}, src={self._src})"

    def start(self, tensor: torch.Tensor, contents: str) -> None:
        """`contents` describes the tensor, and must be the same at the other end. `finish` must follow."""
        self._lent = not self._sending or tensor.nbytes > _MOST_COPIED_BYTES
        tensor, ready = tensor if self._lent else tensor.detach().clone(), None
        if tensor.is_cuda:
            # The caller's stream may next hold a kernel that waits for this message's effects.
            self._stream = self._stream or torch.cuda.Stream(tensor.device)
            ready = torch.cuda.current_stream(tensor.device).record_event()
        self._control.send(self._peer, contents, channel=self._channel)
        with self._changed:
            self._messages.append(_Message(tensor, contents, ready))
            if len(self._messages) == 1:
                self._courier.workers.start(self._move_all)

    def finish(self, *, flush: bool = False) -> None:
        """Wait until the caller has its tensor back, or with `flush` until every message has arrived."""
        patience = None
        with self._changed:
            while self._messages and (flush or self._lent or self._is_full()):
                call = self.describe(self._messages[0].contents)
                patience = patience or failures.Patience(self._control.rank, call, self._control.timeout)
                with self._health.guard(call):
                    patience.keep_waiting([self._peer])
                    self._changed.wait(POLL_SECONDS)
        self._health.check()

    def refuse_more(self) -> None:
        """Tell the sender that this rank is leaving, so that two ranks which close don't wait for each other."""
        if not self._sending:
            self._control.send(self._peer, None, channel=self._channel)

    def abandon(self) -> None:
        """Once the group has failed: give the worker time to let go of the caller's tensor."""
        with self._changed:
            self._changed.wait_for(lambda: not self._messages, 0.5)

    def _is_full(self) -> bool:
        return len(self._messages) > _MOST_COPIES or sum(m.tensor.nbytes for m in self._messages) > _MOST_COPIED_BYTES

    def _move_all(self) -> None:
        more = True
        while more:
            try:
                self._move(self._messages[0])
            except Exception as error:
                more, call = False, self.describe(self._messages[0].contents)
                other = failures.interrupted(self._control.rank, f"{call}, by {error!r}")
                self._health.abort(error if isinstance(error, Error) else other)  # where the caller finds it
            with self._changed:
                self._messages.popleft() if more else self._messages.clear()
                more = bool(self._messages)
                self._changed.notify_all()

    def _move(self, message: _Message) -> None:
        control, peer, call = self._control, self._peer, self.describe(message.contents)
        inbox = control.inbox(peer, self._channel)
        control.wait(lambda: [] if inbox else [peer], call, timed=False)  # whoever waits in `finish` keeps the time
        if (theirs := inbox.popleft()) is None:
            raise failures.lost(peer, control.rank, call)
        if theirs != message.contents:
            raise MismatchError({control.rank: call, peer: self.describe(theirs, peer)})
        if self._stream is None or message.ready is None:
            return self._courier.carry(message.tensor, peer, self._sending, call)
        torch.cuda.set_device(self._stream.device)
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(message.ready)
            self._courier.carry(message.tensor, peer, self._sending, call)
            self._stream.synchronize()
