"""Prepares a call for a group's island or network, and keeps the plans."""

from collections.abc import Hashable

from crossrank.collectives.calls import AllReduce, Exchange, Plan, Transfer
from crossrank.runtime.group import Group
from crossrank.runtime.health import status
from crossrank.runtime.island import Island

Call = AllReduce | Exchange | Transfer

# A plan's descriptions must still be in the status block when an error wants them, and it signs up to two.
_MOST_PLANS = status.NUM_ENTRIES // 4


def prepare(group: Group, key: Hashable, call: Call) -> Plan:
    """The plan for a call, which `group._plans[key]` then holds."""
    group.check()
    if group._network is None:
        plan = within(group._island, call)
    else:
        from crossrank.collectives import network

        plan = network.prepare(group, call)
    if isinstance(call, Transfer):
        group._log_use([message.peer for message in (call.send, call.receive) if message], 1)
    else:
        group._log_use(range(group.size), 0)
    keep(group, key, plan)
    return plan


def keep(group: Group, key: Hashable, plan: object) -> None:
    if len(group._plans) >= _MOST_PLANS:
        group._plans.clear()
    group._plans[key] = plan


def within(island: Island, call: Call) -> Plan:
    """A plan on our own kernels. The call's ranks are the island's."""
    if island.uses_triton:
        from crossrank.collectives import cuda as device
    else:
        from crossrank.collectives import cpu as device  # type: ignore[no-redef]
    if isinstance(call, AllReduce):
        return device.prepare_all_reduce(island, call)
    if isinstance(call, Exchange):
        return device.prepare_exchange(island, call)
    return device.prepare_transfer(island, call)
