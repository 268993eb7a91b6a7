"""Prepares a call for a group's island or network, and keeps the plan."""

from collections.abc import Hashable

from crossrank.collectives import on_island
from crossrank.collectives.calls import Call, Plan, Transfer
from crossrank.runtime.group import Group


def prepare(group: Group, key: Hashable, call: Call) -> Plan:
    """The plan for a call, which the group's `plans[key]` then holds."""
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
    internals.keep_plan(key, plan)
    return plan
