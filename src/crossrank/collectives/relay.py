"""Broadcast and reduce in two steps, so that the root's link carries the message once instead of once for each peer.

The ranks other than the root each look after one share of the message:

    broadcast:  root --a share each--> others      others --their share--> each other
    reduce:     all --a share each--> others       others --their folded share--> root

A share is folded over all ranks in rank order, so the bits are those of a reduce in one step.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from crossrank.collectives.calls import NOTHING, Exchange, Piece, Plan, on_addresses
from crossrank.runtime.island import Island

NAMES = ("broadcast", "reduce")

_ALIGNMENT = 16  # bytes: whole elements of every type, and vector accesses


def prepare(island: Island, call: Exchange, prepare_step: Callable[[Exchange], Plan]) -> Plan:
    first, second = (vars(prepare_step(step))["at_addresses"] for step in steps(call, island.rank))
    share = _shares(call)[island.rank]

    def run(src: int, dst: int) -> None:
        scratch = torch.empty(share.nbytes, dtype=torch.uint8, device=island.device) if call.rule else None
        held = dst if scratch is None else scratch.data_ptr()
        with island.health.guard(call.text):  # the steps have one signature, so peers can't tell if one is left out
            first(src, held)
            second(held, dst)

    return on_addresses(run)


def steps(call: Exchange, rank: int) -> tuple[Exchange, Exchange]:
    shares = _shares(call)
    mine, peers, nothing = shares[rank], range(len(shares)), (NOTHING,) * len(shares)
    call = replace(call, longest=max(share.nbytes for share in shares))

    def with_root(piece: Piece) -> tuple[Piece, ...]:
        return tuple(piece if peer == call.root else NOTHING for peer in peers)

    if call.rule:
        folded = Piece(0, mine.nbytes)
        return (
            replace(call, sends=shares, receives=(folded,) * len(shares)),
            replace(call, sends=with_root(folded), receives=shares if rank == call.root else nothing, rule=None),
        )
    if rank == call.root:
        return replace(call, sends=shares, receives=nothing), replace(call, sends=nothing, receives=nothing)
    sends = tuple(NOTHING if peer == call.root else mine for peer in peers)  # to itself too, for a failure to blank
    return replace(call, sends=nothing, receives=with_root(mine)), replace(call, sends=sends, receives=shares)


def _shares(call: Exchange) -> tuple[Piece, ...]:
    """By rank. The root's is empty."""
    assert call.root is not None and call.longest is not None
    count = len(call.sends) - 1
    edges = [call.longest * i // count // _ALIGNMENT * _ALIGNMENT for i in range(count)] + [call.longest]
    shares = [Piece(start, end - start) for start, end in zip(edges, edges[1:], strict=False)]
    return *shares[: call.root], NOTHING, *shares[call.root :]
