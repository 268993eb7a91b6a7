"""One step of a collective across islands: pieces go by our kernels within an island, and else by the network."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.collectives import on_island
from crossrank.collectives.calls import NOTHING, Exchange, Piece
from crossrank.numerics.formats import UINT8, Rule
from crossrank.runtime.group import Group
from crossrank.runtime.network.steps import Span
from crossrank.toolchain import target

# Takes the addresses of an input and an output. It yields while pieces are on the network, as often on every rank.
Program = Callable[[int, int], Iterator[None]]

_COPY = Rule("sum", UINT8, UINT8, UINT8)
_MOST_KEPT_BYTES = 128 << 20


class Move(NamedTuple):
    """What one rank gives another, in bytes."""

    src_offset: int = 0
    dst_offset: int = 0
    nbytes: int = 0


class Builder:
    """Makes the parts of one call's program."""

    def __init__(self, group: Group, text: str, *, beside: bool) -> None:
        assert group.internals.network is not None
        self.group, self.text, self._beside = group, text, beside
        self.island, self._network = group.internals.island, group.internals.network
        self._device = target.implementation(__package__, group.device)
        self._idle: list[Tensor] = group.internals.state.setdefault(Builder, [])
        self.crosses = False  # whether any part takes a step over the network

    def of_pieces(self, call: Exchange, *, crosses: bool = True) -> Program:
        """`longest` may be 0 only if no two ranks of this island have anything to exchange."""
        members, rank, beside = self.island.members, self.group.rank, self._beside
        own_src, own_dst = call.sends[rank], call.receives[rank]
        step = within = copy = None
        if crosses:
            remote = [peer for peer in range(self.group.size) if peer not in members]
            sends, receives = ([Span(peer, *side[peer]) for peer in remote] for side in (call.sends, call.receives))
            step, self.crosses = self._network.prepare(sends, receives, spoiled=own_src.nbytes != own_dst.nbytes), True
        if len(members) > 1 and call.longest != 0:
            ours = (tuple(pieces[member] for member in members) for pieces in (call.sends, call.receives))
            within = self.on_island(replace(call, sends=next(ours), receives=next(ours)))
        elif own_src.nbytes == own_dst.nbytes > 0:
            copy = self.fold(_COPY, 1, own_src.nbytes)

        def run(src: int, dst: int) -> Iterator[None]:
            finish = step and step.start(src, dst, beside=beside)
            if within:
                within(src, dst)
            elif copy and src + own_src.offset != dst + own_dst.offset:
                copy(dst + own_dst.offset, (src + own_src.offset,))
            if finish:
                yield
                finish()

        return run

    def of_moves(self, dtype: torch.dtype, move: Callable[[int, int], Move]) -> Program:
        """`move(src, dst)` must give the same answers on every rank, for ranks of different islands."""

        def pieces(moves: Sequence[Move], side: int) -> tuple[Piece, ...]:
            return tuple(Piece(each[side], each.nbytes) if each.nbytes else NOTHING for each in moves)

        group, members = self.group, self.island.members
        local = [(src, each) for src, dst in itertools.permutations(members, 2) if (each := move(src, dst)).nbytes]
        one_source = len({(src, each.src_offset, each.nbytes) for src, each in local}) == len({src for src, _ in local})
        longest = max(move(src, dst).nbytes for src in members for dst in members) if local else 0
        sends = pieces([move(group.rank, peer) for peer in range(group.size)], 0)
        receives = pieces([move(peer, group.rank) for peer in range(group.size)], 1)
        apart = itertools.permutations(group.internals.topology.islands, 2)
        crosses = any(move(src, dst).nbytes for first, second in apart for src in first for dst in second)
        call = Exchange("all_gather" if one_source else "all_to_all", self.text, dtype, sends, receives, longest)
        return self.of_pieces(call, crosses=crosses)

    def on_island(self, call: Exchange) -> Callable[[int, int], None]:
        plan: Any = on_island.prepare(self.island, call)
        return lambda src, dst: plan.at_addresses(src, dst)  # which needs the plan itself to live on

    def fold(self, rule: Rule, num_terms: int, count: int) -> Callable[[int, tuple[int, ...]], None]:
        """A function of the addresses of the result and of the terms."""
        return self._device.prepare_fold(self.island, rule, num_terms, count, self.group.size)

    def take_scratch(self, nbytes: int) -> Tensor:
        """On the CPU it is used again, since touching new pages costs more than folding them."""
        for index, idle in enumerate(self._idle):
            if len(idle) >= nbytes:
                return self._idle.pop(index)
        del self._idle[:1]
        return torch.empty(nbytes, dtype=torch.uint8, device=self.group.device)

    def give_back(self, scratch: Tensor) -> None:
        if scratch.is_cpu and scratch.nbytes <= _MOST_KEPT_BYTES:
            self._idle.append(scratch)
