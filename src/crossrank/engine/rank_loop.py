"""What a rank that the LLM started does: take the caller's news, step, and report."""

import signal
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from crossrank.engine.core import Core
from crossrank.engine.exchange import exchange_on_host
from crossrank.engine.request import Job, Update
from crossrank.engine.setup import Limits, Setup
from crossrank.engine.stats import Stats
from crossrank.launch import pool_rank
from crossrank.runtime.group import Group

_REPORT_SECONDS = 0.25  # how long tokens that nobody waits for may gather; waking the caller takes a core from a rank


class Add(NamedTuple):
    id: int
    job: Job


class Cancel(NamedTuple):
    id: int


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


News = Add | Cancel | Call | None  # None ends the loop


class Report(NamedTuple):
    updates: list[Update]
    stats: Stats


class Loaded(NamedTuple):
    context: int  # the longest sequence that fits
    max_running: int
    stats: Stats

    @staticmethod
    def of(core: Core) -> "Loaded":
        return Loaded(core.capacity.context, core.capacity.num_seats * core.runner.num_servers, core.stats())


def load(group: Group, setup: Setup, limits: Limits, reports: bool) -> Loaded:
    core = Core(group, setup, limits, pool_rank.emit if reports and group.rank == 0 else None)
    group.internals.state["core"] = core
    return Loaded.of(core)


def serve(group: Group) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C is the caller's, who cancels its requests or closes
    core: Core = group.internals.state["core"]
    emit = pool_rank.emit if group.rank == 0 else lambda event: None
    emit(None)
    updates: list[Update] = []
    reported = 0.0
    while None not in (news := _next_news(group, wait=not core.busy)):
        apply(core, news)
        for call in (item for item in news if isinstance(item, Call)):
            emit([call.function(group, core, *call.args)])
        updates += (latest := core.step())
        if any(update.urgent for update in latest) or not core.busy or time.monotonic() > reported + _REPORT_SECONDS:
            emit(Report(updates, core.stats()))
            updates, reported = [], time.monotonic()


def apply(core: Core, news: Iterable[News]) -> None:
    for item in news:
        if isinstance(item, Add):
            core.add(*item)
        elif isinstance(item, Cancel):
            core.cancel(item.id)


def _next_news(group: Group, wait: bool) -> list[News]:
    """Collective. Every rank is sent the same messages, and takes as many as have reached rank 0."""
    if wait:
        pool_rank.has_post(None)
    messages: list[list[News]] = []
    while group.rank == 0 and len(messages) < 64 and pool_rank.has_post(0):
        messages.append(pool_rank.take_post())
    count = exchange_on_host(group, len(messages))[0]
    messages += [pool_rank.take_post() for _ in range(count - len(messages))]
    return [item for message in messages for item in message]
