"""Prepares a call for a group's island or network, and keeps the plan."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from crossrank.collectives import on_island
from crossrank.collectives.calls import Call, Plan, Transfer
from crossrank.runtime.group import Group


def prepare(group: Group, key: Hashable, call: Call) -> Plan:
    """The plan for a call, which waits for its turn, and which the group's `plans[key]` then holds."""
    internals = group.internals
    if isinstance(call, Transfer):
        plan, sides = build(group, call), [(call.send, internals.send_turns), (call.receive, internals.receive_turns)]
        turns = [turns[message.peer] for message, turns in sides if message]
    else:
        plan, turns = internals.turn.run(build, group, call), [internals.turn]

    def in_turn(function: Any) -> Any:
        return functools.partial(turns[0].run, *(turn.run for turn in turns[1:]), function)

    guarded: Plan = in_turn(plan)
    if start := getattr(plan, "at_addresses", None):
        vars(guarded)["at_addresses"] = in_turn(start)
        if not isinstance(call, Transfer):
            vars(guarded)["bind_out_of_turn"] = functools.partial(_bind, plan)
    internals.keep_plan(key, guarded)
    return guarded


def _bind(plan: Any, src: int, dst: int) -> Callable[[], None]:
    bind = getattr(plan, "bind", None)
    start: Callable[[], None] = bind(src, dst) if bind else functools.partial(plan.at_addresses, src, dst)
    vars(start)["plan"] = plan  # which owns what the start points to
    return start


def build(group: Group, call: Call) -> Plan:
    """For a caller that has the turn whenever it runs the plan."""
    group.check()
    internals = group.internals
    if internals.network is None:
        plan = on_island.prepare(internals.island, call)
    else:
        from crossrank.collectives import network

        plan = network.prepare(group, call)
    if isinstance(call, Transfer):
        internals.log_use([message.peer for message in (call.send, call.receive) if message], 1)
    else:
        internals.log_use(range(group.size), 0)
    return plan
