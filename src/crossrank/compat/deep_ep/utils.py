"""Events. Every call runs on the current stream, so they matter only to a caller that uses several."""

from typing import Any

import torch

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """The current stream's present point. In a process that hasn't used CUDA, all earlier work is done already."""

    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_initialized() else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """As a context manager, it waits for the event on leaving."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Any = None) -> None:
        self.event, self.extra_tensors, self._releases = event, extra_tensors, False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        if self.event is None:
            raise ValueError("there is no event to wait for, since the call wasn't asynchronous")
        self.event.current_stream_wait()
        if release_handle:
            self.event = None

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *error: object) -> None:
        if self.event is not None:
            self.current_stream_wait(self._releases)
        self._releases = False
