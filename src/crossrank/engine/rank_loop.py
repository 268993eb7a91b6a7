"""What a rank that the LLM started does: take the caller's news, step, and report."""

import functools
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

_REPORT_SECONDS = 0.25  # between reports that have only statistics: waking the caller takes a core from a rank
# Agreeing on the news is an exchange among the ranks, so very quick steps run several at a time.
_NEWS_SECONDS, _MOST_STEPS = 0.005, 16
_IDLE_SECONDS = 0.2  # between looks at the group's health


class Add(NamedTuple):
    id: int
    job: Job


class Cancel(NamedTuple):
    id: int


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]


class Resume(NamedTuple):
    """The caller's answer to `Reloaded`. The ranks drop all news before it, and every open request follows it."""

    round: int


News = Add | Cancel | Call | Resume | None  # None ends the loop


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


def tell_caller(group: Group, event: object) -> None:
    """With the group's round, by which the caller knows the late events of an earlier group."""
    pool_rank.emit((group.internals.membership.round, event))


def serve(group: Group) -> None:
    begin(group)
    step_until_closed(group, [])


def begin(group: Group) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C is the caller's, who cancels its requests or closes
    tell_caller(group, None)


def step_until_closed(group: Group, news: list[News]) -> None:
    core: Core = group.internals.state["core"]
    emit = functools.partial(tell_caller, group) if group.rank == 0 else lambda event: None
    reported, num_steps = 0.0, 0
    while True:
        if None in news:
            return
        apply(core, news)
        for call in (item for item in news if isinstance(item, Call)):
            emit([call.function(group, core, *call.args)])
        start = time.monotonic()
        for _ in range(num_steps):
            if (updates := core.step()) or not core.busy or time.monotonic() > reported + _REPORT_SECONDS:
                emit(Report(updates, core.stats()))
                reported = time.monotonic()
            if not core.busy:
                break
        num_steps = max(1, min(int(num_steps * _NEWS_SECONDS / (time.monotonic() - start + 1e-9)), _MOST_STEPS))
        news, num_steps = _agree(group, num_steps, wait=not core.busy)


def await_post(group: Group) -> list[News]:
    """The caller's next message. A peer that leaves meanwhile is an error, though no call waits for it yet."""
    control = group.internals.control
    while not pool_rank.has_post(_IDLE_SECONDS):
        with group.internals.health.guard(call := "the wait for a request"):
            control.require(lambda: list(control.sockets), call)
    news: list[News] = pool_rank.take_post()
    return news


def apply(core: Core, news: Iterable[News]) -> None:
    for item in news:
        if isinstance(item, Add):
            core.add(*item)
        elif isinstance(item, Cancel):
            core.cancel(item.id)


def _agree(group: Group, num_steps: int, wait: bool) -> tuple[list[News], int]:
    """Collective: the news, and how many steps to run before asking again. Rank 0 decides both.

    Every rank is sent the same messages, and takes as many as have reached rank 0.
    """
    # An idle rank reads before the exchange, since a long message reaches the next rank only once this one has it.
    messages: list[list[News]] = [await_post(group)] if wait else []
    while group.rank == 0 and len(messages) < 64 and pool_rank.has_post():
        messages.append(pool_rank.take_post())
    count, num_steps = divmod(exchange_on_host(group, len(messages) << 8 | num_steps)[0], 1 << 8)
    messages += [await_post(group) for _ in range(count - len(messages))]
    return [item for message in messages for item in message], 1 if count else num_steps
