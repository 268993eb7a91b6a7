"""Send and receive where at least one peer is on another island."""

from torch import Tensor

from crossrank.collectives import on_island
from crossrank.collectives.calls import Message, Plan, Transfer
from crossrank.runtime.group import Group


def transfer(group: Group, call: Transfer) -> Plan:
    network, island = group.internals.network, group.internals.island
    assert network is not None

    def if_near(message: Message | None) -> Message | None:
        return (
            message._replace(peer=island.members.index(message.peer))
            if message and message.peer in island.members
            else None
        )

    local = Transfer(call.dtype, if_near(call.send), if_near(call.receive))
    within = on_island.prepare(island, local) if local.send or local.receive else None
    remote = []  # a lane, what it carries, and whether that is the output
    if call.send and not local.send:
        remote.append((network.lanes[group.rank, call.send.peer], _contents(call.send), False))
    if call.receive and not local.receive:
        remote.append((network.lanes[call.receive.peer, group.rank], _contents(call.receive), True))
    if within and not remote:
        return within
    text = " and ".join(lane.describe(contents) for lane, contents, _ in remote)

    def run(x: Tensor, out: Tensor) -> None:
        network.check_capture(text, waits_for_host=True)
        try:
            with island.health.guard(text):
                for lane, contents, is_output in remote:
                    lane.start(out if is_output else x, contents)
                if within:
                    within(x, out)
                for lane, _, _ in reversed(remote):
                    lane.finish()
        except BaseException:
            for lane, _, _ in remote:
                lane.abandon()
            raise

    return run


def _contents(message: Message) -> str:
    return message.text.partition("(")[2].removesuffix(")")
