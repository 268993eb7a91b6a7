"""Collectives that only move data. What several ranks of an island need crosses the network to one of them."""

from dataclasses import replace

from torch import Tensor

from crossrank.collectives import on_island
from crossrank.collectives.calls import NOTHING, Exchange, Piece, Plan
from crossrank.collectives.network import shuffle
from crossrank.collectives.network.shuffle import Move
from crossrank.runtime.group import Group


def all_gather(group: Group, call: Exchange) -> Plan:
    nbytes, islands = call.sends[0].nbytes, group.internals.topology.islands
    # For each rank, the ranks of other islands whose blocks it fetches and passes on.
    fetches = {
        rank: [peer for peer in range(group.size) if peer not in island][i :: len(island)]
        for island in islands
        for i, rank in enumerate(island)
    }
    members = group.internals.island.members

    def cross(src: int, dst: int) -> Move:
        is_needed = src in fetches[dst] or (src in members and dst in members)
        return Move(0, src * nbytes, nbytes if is_needed else 0)

    def pass_on(turn: int) -> Plan:
        def move(src: int, dst: int) -> Move:
            if src == dst or src not in members or dst not in members or turn >= len(fetches[src]):
                return Move()
            return Move(fetches[src][turn] * nbytes, fetches[src][turn] * nbytes, nbytes)

        return shuffle.of_moves(group, call.text, call.dtype, move)

    first = shuffle.of_moves(group, call.text, call.dtype, cross)
    rest = [pass_on(turn) for turn in range(len(fetches[members[0]]) if len(members) > 1 else 0)]

    def run(x: Tensor, out: Tensor) -> None:
        first(x, out)
        for step in rest:
            step(out, out)

    return run


def broadcast(group: Group, call: Exchange) -> Plan:
    """The root's island is served last by the root, and each other island by its first rank."""
    root, whole, members = call.root, Move(0, 0, call.longest or 0), group.internals.island.members
    firsts = {island[0] for island in group.internals.topology.islands if root not in island}
    source = root if root in members else members[0]

    def cross(src: int, dst: int) -> Move:
        return whole if src == root and dst in firsts else Move()

    steps = [shuffle.of_moves(group, call.text, call.dtype, cross)]
    if len(members) > 1:
        piece = Piece(0, whole.nbytes)
        sends = tuple(piece if group.rank == source != member else NOTHING for member in members)
        receives = tuple(piece if group.rank != source == member else NOTHING for member in members)
        pass_on = replace(call, sends=sends, receives=receives, root=members.index(source))
        steps.append(on_island.prepare(group.internals.island, pass_on))

    def run(x: Tensor, out: Tensor) -> None:
        for step in steps:
            step(x if group.rank == root else out, out)

    return run


def direct(group: Group, call: Exchange) -> Plan:
    """Every piece has one receiver, and goes straight there."""
    if call.root is not None and call.root not in group.internals.island.members:
        call = replace(call, longest=0)
    step = shuffle.of_pieces(group, call)

    def run(x: Tensor, out: Tensor) -> None:
        step(x.clone() if call.name == "all_to_all" and x.data_ptr() == out.data_ptr() else x, out)

    return run
