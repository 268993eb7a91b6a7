"""The failures that close a group. A call refused for its own arguments raises ValueError or TypeError instead."""

import importlib
from collections.abc import Iterable, Mapping
from types import ModuleType
from typing import Any


class Error(RuntimeError):
    """A failure of the group, which is closed on every rank."""


class MismatchError(Error):
    """Ranks made different calls. `calls` maps each rank that had arrived to its call."""

    def __init__(self, calls: Mapping[int, str]) -> None:
        self.calls = dict(sorted(calls.items()))
        super().__init__("ranks made different calls:" + "".join(f"\n  rank {r}: {c}" for r, c in self.calls.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.calls,), {**self.__dict__, "args": self.args}


class PeerLostError(Error):
    """The process of `rank` ended, or its host became unreachable, while it was still needed.

    `rank` counts within the group that failed, and `job_rank` is the same process's number in the whole job.
    """

    def __init__(self, rank: int, message: str) -> None:
        super().__init__(message)
        self.rank = self.job_rank = rank

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.rank, str(self)), self.__dict__


class StallError(Error):
    """The ranks in `ranks` didn't make a call within the group's timeout."""

    def __init__(self, ranks: Iterable[int], message: str) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.ranks, str(self)), self.__dict__


class NoTransportError(Error):
    """Two ranks have no way left to reach each other."""


class RegroupError(Error):
    """This rank can't go on: the others have left it out, or too few of them are in reach."""


class RoutingError(Error):
    """A dispatch named an expert that doesn't exist, or overfilled one."""


def require_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{error.name} is missing; it comes with crossrank's '{extra}' extra. "
            f'In a clone of crossrank, run: pip install ".[{extra}]"',
            name=error.name,
        ) from None
