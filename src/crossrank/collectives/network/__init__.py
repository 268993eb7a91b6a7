"""Plans for a group of several islands. The ranks agree on a call, on the host, before any of its data moves."""

import torch
from torch import Tensor

from crossrank.collectives.calls import AllReduce, Exchange, Plan, Transfer, balance
from crossrank.collectives.network import messages, moves, reductions
from crossrank.errors import MismatchError
from crossrank.runtime.group import Group
from crossrank.runtime.network.link import as_bytes
from crossrank.toolchain.cpu import tape

_MOVES = {"all_gather": moves.all_gather, "broadcast": moves.broadcast}


def prepare(group: Group, call: AllReduce | Exchange | Transfer) -> Plan:
    plan = messages.transfer(group, call) if isinstance(call, Transfer) else _collective(group, call)
    return lambda x, out: tape.call(plan, x, out)


def _collective(group: Group, call: AllReduce | Exchange) -> Plan:
    network, health, counts = group.internals.network, group.internals.health, None
    assert network is not None
    if isinstance(call, AllReduce):
        if call.algorithm == "nvls_packet":
            raise ValueError("nvls_packet needs GPUs joined by an NVSwitch, and some of this group's ranks use NET")
        steps = reductions.all_reduce(group, call)
    elif call.rule:
        steps = reductions.reduce_or_scatter(group, call)
    else:
        steps = _MOVES.get(call.name, moves.direct)(group, call)
        counts = [balance(call, group.rank), call.detail] if call.longest is None else None
    waits_for_stream = group.device.type == "cuda" and isinstance(call, Exchange) and call.name == "barrier"

    def run(x: Tensor, out: Tensor) -> None:
        if waits_for_stream:  # peers take this rank's arrival to mean that its earlier work is done
            network.refuse_capture(call.text)
            group.synchronize()
        told = network.agree(call.text, counts)
        with health.guard(call.text), torch.inference_mode():
            if counts and sum(checksum for checksum, _ in told) % (1 << 48):
                raise MismatchError({rank: detail for rank, (_, detail) in enumerate(told)})
            steps(as_bytes(x), as_bytes(out))

    return run
