"""What the ranks that an LLM started do when one of them is lost: regroup, load the model again, and go on.

The caller has every token that counts, so the ranks carry nothing over:

    ranks    regroup, and load their new shards                 --Reloaded-->   caller
    ranks    drop the news that some of them may have taken     <--Resume---    caller: then each open request, with
             and prefill each request again                                     the tokens that it has had
"""

import copy
import gc
import itertools
from typing import NamedTuple

from crossrank.engine import rank_loop
from crossrank.engine.rank_loop import Loaded, News, Resume
from crossrank.engine.setup import Limits, Setup
from crossrank.errors import PeerLostError, RegroupError, StallError
from crossrank.launch import pool_rank
from crossrank.runtime.group import Group

_MOST_FALSE_ALARMS = 2  # in a row: a step that always outlasts the timeout mustn't be tried for ever


class Reloaded(NamedTuple):
    """Every rank sends it, since any may be the next to go."""

    cause: PeerLostError | StallError
    num_ranks: int
    loaded: Loaded


def serve(group: Group, setup: Setup, limits: Limits) -> None:
    rank_loop.begin(group)
    cause, num_false_alarms = None, 0
    while True:
        try:
            return rank_loop.step_until_closed(group, _reload(group, setup, limits, cause) if cause else [])
        except (PeerLostError, StallError) as error:
            cause = copy.copy(error)  # without the frames, which hold the model
        num_ranks, group = group.size, group.regroup()
        pool_rank.tell_members(group)
        num_false_alarms = num_false_alarms + 1 if group.size == num_ranks else 0
        if num_false_alarms > _MOST_FALSE_ALARMS:
            raise cause
        gc.collect()


def _reload(group: Group, setup: Setup, limits: Limits, cause: PeerLostError | StallError) -> list[News]:
    """Returns the first news for the new core."""
    try:
        loaded = rank_loop.load(group, setup.on_ranks(group.size), limits, False)
    except (ValueError, MemoryError) as error:
        raise RegroupError(f"{cause}, and the model can't run on the {group.size} that are left: {error}") from None
    rank_loop.tell_caller(group, Reloaded(cause, group.size, loaded))
    resume = Resume(group.internals.membership.round)
    while True:
        news = rank_loop.await_post(group)
        if None in news:
            return [None]
        if rest := list(itertools.dropwhile(lambda item: not isinstance(item, Resume) or item != resume, news)):
            return rest
