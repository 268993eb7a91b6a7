"""The two places where an LLM's workers can live, and the calls that it makes to them."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

from crossrank.engine.exchange import exchange
from crossrank.engine.sampling import Sampling
from crossrank.engine.scheduler import Request
from crossrank.engine.setup import Limits, Setup
from crossrank.engine.worker import Usage, Worker
from crossrank.launch.pool import RankPool
from crossrank.launch.pool_rank import emit
from crossrank.runtime.connect import launchers
from crossrank.runtime.devices import DeviceLike
from crossrank.runtime.group import Group

Report = Callable[[Any], None] | None


class OwnRanks:
    """New processes, one a rank. Rank 0 does the reporting."""

    def __init__(self, size: int, device: DeviceLike, mps: bool, timeout: float) -> None:
        launchers.warn_if_several("LLM", "for one model across them, pass group=crossrank.init()")
        self._pool = RankPool(size, device=device, mps=mps, timeout=timeout)

    def call(self, function: Callable[..., Any], *args: Any, report: Report = None) -> Any:
        on_event = (lambda rank, value: report(value)) if report else None
        return self._pool.run(_call_in_rank, function, args, report is not None, on_event=on_event)[0]

    def agree_on(self, seed: int) -> int:
        return seed

    def close(self) -> None:
        self._pool.close()


class GroupRanks:
    """This process is one of the ranks, and all of them make the same calls."""

    def __init__(self, group: Group) -> None:
        self._group, self._state = group, dict[str, Worker]()

    def call(self, function: Callable[..., Any], *args: Any, report: Report = None) -> Any:
        self._check_same(args)
        return function(self._group, self._state, report, *args)

    def agree_on(self, seed: int) -> int:
        return exchange(self._group, seed)[0]

    def close(self) -> None:
        self._state.clear()

    def _check_same(self, args: tuple[Any, ...]) -> None:
        """Steps of one shape on different prompts would pass every collective's check, and give nonsense."""
        digests = exchange(self._group, int.from_bytes(hashlib.blake2b(repr(args).encode(), digest_size=7).digest()))
        if others := [rank for rank, theirs in enumerate(digests) if theirs != digests[0]]:
            raise ValueError(f"rank {others[0]} and rank 0 were given different models, prompts or settings")


def _call_in_rank(group: Group, function: Callable[..., Any], args: tuple[Any, ...], reports: bool) -> Any:
    result = function(group, group.internals.state, emit if reports and group.rank == 0 else None, *args)
    return result if group.rank == 0 else None


def load(group: Group, state: dict[str, Worker], report: Report, setup: Setup, limits: Limits) -> tuple[int, int]:
    """The longest sequence that fits, and how many sequences can run at once."""
    worker = state["worker"] = Worker(group, setup, limits, report)
    return worker.capacity.context, worker.capacity.num_seats * worker.runner.num_servers


def begin(
    group: Group, state: dict[str, Worker], report: Report, sampling: Sampling, stop_ids: Collection[int]
) -> None:
    state["worker"].begin(sampling, stop_ids)


def advance(
    group: Group, state: dict[str, Worker], report: Report, requests: list[Request]
) -> tuple[list[Request], Usage]:
    return state["worker"].advance(requests, report), state["worker"].usage
