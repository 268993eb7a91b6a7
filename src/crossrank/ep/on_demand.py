"""Groups and ExpertParallels for interfaces that learn the device and the shapes only from their calls."""

import weakref
from collections.abc import Callable
from typing import Any

import torch

from crossrank.ep.parallel import ExpertParallel
from crossrank.runtime.group import Group

# Closed when the next is made, or at exit: the collector may run in a watchdog thread, or during a graph's capture.
_dropped: list[Group] = []


class Exchanges:
    """Each is made, collectively, when it is first asked for. They are kept, since a CUDA graph may use any."""

    def __init__(self, join: Callable[[torch.device], Group]) -> None:
        self._join: Callable[[torch.device], Group] | None = join
        self.groups: dict[torch.device, Group] = {}
        self._built: dict[tuple[Any, ...], list[ExpertParallel]] = {}

    def group(self, device: torch.device) -> Group:
        if device not in self.groups:
            if self._join is None:
                raise ValueError("this buffer has been destroyed")
            while _dropped:
                _dropped.pop().close()
            with torch.inference_mode(False):
                self.groups[device] = self._join(device)
            weakref.finalize(self, _dropped.append, self.groups[device]).atexit = False
        return self.groups[device]

    def parallel(
        self, device: torch.device, dtype: torch.dtype, mode: str, num_experts: int, hidden: int, top_k: int,
        max_tokens: int | None,
    ) -> ExpertParallel:  # fmt: skip
        """In high-throughput mode, where no shape follows from `max_tokens`, the largest so far serves if it can."""
        room = "any" if mode == "high_throughput" and max_tokens else max_tokens
        built = self._built.setdefault((device, dtype, mode, num_experts, hidden, top_k, room), [])
        if not built or (built[-1].max_tokens or 0) < (max_tokens or 0):
            group = self.group(device)
            with torch.inference_mode(False):
                new = ExpertParallel(
                    group, num_experts=num_experts, hidden=hidden, top_k=top_k, max_tokens=max_tokens, mode=mode,
                    dtype=dtype, reserve_views=False,
                )  # fmt: skip
            built.append(new)
        return built[-1]

    def close(self) -> None:
        self._join = None
        self._built.clear()
        while self.groups:
            self.groups.popitem()[1].close()
