"""Prepares a call for our own kernels."""

from crossrank.collectives.calls import AllReduce, Call, Exchange, Plan
from crossrank.runtime.island import Island
from crossrank.toolchain import target


def prepare(island: Island, call: Call) -> Plan:
    """The call's ranks are the island's."""
    device = target.implementation(__package__, island.device)
    if isinstance(call, AllReduce):
        return device.prepare_all_reduce(island, call)
    if isinstance(call, Exchange):
        return device.prepare_exchange(island, call)
    return device.prepare_transfer(island, call)
