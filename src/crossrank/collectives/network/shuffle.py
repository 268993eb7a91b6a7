"""One step of a collective across islands: pieces go by our kernels within an island, and else by the network."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.collectives import on_island
from crossrank.collectives.calls import NOTHING, Exchange, Piece, Plan
from crossrank.runtime.group import Group


class Move(NamedTuple):
    """What one rank gives another, in bytes."""

    src_offset: int = 0
    dst_offset: int = 0
    nbytes: int = 0


def of_pieces(group: Group, call: Exchange) -> Plan:
    """A plan on tensors of bytes. `longest` may be 0 only if no two ranks of this island have anything to exchange."""
    network, island = group.internals.network, group.internals.island
    assert network is not None
    remote = [peer for peer in range(group.size) if peer not in island.members]
    sends = [(peer, _as_slice(call.sends[peer])) for peer in remote if call.sends[peer].nbytes]
    receives = [(peer, _as_slice(call.receives[peer])) for peer in remote if call.receives[peer].nbytes]
    own_src, own_dst = _as_slice(call.sends[group.rank]), _as_slice(call.receives[group.rank])

    def copy_own(src: Tensor, dst: Tensor) -> None:
        if own_src.start < own_src.stop and src[own_src].data_ptr() != dst[own_dst].data_ptr():
            dst[own_dst].copy_(src[own_src])

    within: Plan = copy_own
    if island.size > 1 and call.longest != 0:
        ours = (tuple(pieces[member] for member in island.members) for pieces in (call.sends, call.receives))
        within = on_island.prepare(island, replace(call, sends=next(ours), receives=next(ours)))

    def run(src: Tensor, dst: Tensor) -> None:
        network.exchange([(p, src[at]) for p, at in sends], [(p, dst[at]) for p, at in receives], call.text)
        within(src, dst)

    return run


def of_moves(group: Group, text: str, dtype: torch.dtype, move: Callable[[int, int], Move]) -> Plan:
    """`move(src, dst)` must give the same answers on every rank."""

    def pieces(moves: Sequence[Move], side: int) -> tuple[Piece, ...]:
        return tuple(Piece(each[side], each.nbytes) if each.nbytes else NOTHING for each in moves)

    members, peers = group.internals.island.members, range(group.size)
    local = [(src, each) for src, dst in itertools.permutations(members, 2) if (each := move(src, dst)).nbytes]
    one_source = len({(src, each.src_offset, each.nbytes) for src, each in local}) == len({src for src, _ in local})
    longest = max(move(src, dst).nbytes for src in members for dst in members) if local else 0
    sends = pieces([move(group.rank, peer) for peer in peers], 0)
    receives = pieces([move(peer, group.rank) for peer in peers], 1)
    return of_pieces(
        group, Exchange("all_gather" if one_source else "all_to_all", text, dtype, sends, receives, longest)
    )


def _as_slice(piece: Piece) -> slice:
    return slice(piece.offset, piece.offset + piece.nbytes)
