"""Collectives that only move data. What several ranks of an island need crosses the network to one of them."""

from collections.abc import Iterator
from dataclasses import replace

from crossrank.collectives.calls import NOTHING, Exchange, Piece
from crossrank.collectives.network.shuffle import Builder, Move, Program


def all_gather(builder: Builder, call: Exchange) -> Program:
    group, members, nbytes = builder.group, builder.island.members, call.sends[0].nbytes
    # For each rank, the ranks of other islands whose blocks it fetches and passes on.
    fetches = {
        rank: [peer for peer in range(group.size) if peer not in island][i :: len(island)]
        for island in group.internals.topology.islands
        for i, rank in enumerate(island)
    }

    def cross(src: int, dst: int) -> Move:
        is_needed = src in fetches[dst] or (src in members and dst in members)
        return Move(0, src * nbytes, nbytes if is_needed else 0)

    def pass_on(turn: int) -> Program:
        def move(src: int, dst: int) -> Move:
            if src == dst or src not in members or dst not in members or turn >= len(fetches[src]):
                return Move()
            return Move(fetches[src][turn] * nbytes, fetches[src][turn] * nbytes, nbytes)

        return builder.of_moves(call.dtype, move)

    first = builder.of_moves(call.dtype, cross)
    rest = [pass_on(turn) for turn in range(len(fetches[members[0]]) if len(members) > 1 else 0)]

    def run(src: int, dst: int) -> Iterator[None]:
        yield from first(src, dst)
        for step in rest:
            yield from step(dst, dst)

    return run


def broadcast(builder: Builder, call: Exchange) -> Program:
    """The root's island is served last by the root, and each other island by its first rank."""
    group, members, root, whole = builder.group, builder.island.members, call.root, Move(0, 0, call.longest or 0)
    firsts = {island[0] for island in group.internals.topology.islands if root not in island}
    source, pass_on = root if root in members else members[0], None
    cross = builder.of_moves(call.dtype, lambda src, dst: whole if src == root and dst in firsts else Move())
    if len(members) > 1:
        piece = Piece(0, whole.nbytes)
        sends = tuple(piece if group.rank == source != member else NOTHING for member in members)
        receives = tuple(piece if group.rank != source == member else NOTHING for member in members)
        pass_on = builder.on_island(replace(call, sends=sends, receives=receives, root=members.index(source)))

    def run(src: int, dst: int) -> Iterator[None]:
        yield from cross(src, dst)
        if pass_on:
            pass_on(src if group.rank == root else dst, dst)

    return run


def direct(builder: Builder, call: Exchange) -> Program:
    """Every piece has one receiver, and goes straight there."""
    if call.root is not None and call.root not in builder.island.members:
        call = replace(call, longest=0)
    return builder.of_pieces(call)
