"""Reductions across islands. Each host folds its ranks, a slice on each, and then the hosts' results are folded.

A job on one host has no partial results: its ranks' own values cross the network, so that no bit changes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from crossrank.collectives import on_island
from crossrank.collectives.calls import AllReduce, Exchange, Piece, Plan
from crossrank.collectives.network import shuffle
from crossrank.collectives.network.shuffle import Move
from crossrank.numerics.fold import fold
from crossrank.numerics.formats import Rule
from crossrank.runtime.group import Group

Spans = dict[int, range]  # by rank, some elements of the whole tensor

_ONE_SHOT_BYTES = 128 << 10  # sent by a host, up to which a second crossing costs more than the bytes that it saves
_MOST_KEPT_BYTES = 128 << 20
_ALIGNMENT = 16  # elements


def all_reduce(group: Group, call: AllReduce) -> Plan:
    rule, count = call.rule, call.nbytes // call.rule.src.itemsize
    teams, wire = _teams(group), rule.accum if len(group.internals.topology.hosts) > 1 else rule.src
    held, whole = _slices(teams, count), dict.fromkeys(range(group.size), range(count))
    one_shot = count * wire.itemsize * (len(teams) - 1) <= _ONE_SHOT_BYTES or (len(teams) == 2 and wire is rule.dst)
    # In this order, what a rank folds lies within what it holds wherever the hosts are of one size.
    owned = held if one_shot else _slices([sorted(held, key=lambda rank: held[rank].start + held[rank].stop)], count)
    reduce, size = _reduce_to(group, call.text, rule, count, owned), rule.dst.itemsize

    def spread(have: Spans, want: Spans, is_needed: Callable[[int, int], bool]) -> Plan:
        def move(src: int, dst: int) -> Move:
            both = _common(have[src], want[dst])
            return Move(both.start * size, both.start * size, len(both) * size if is_needed(src, dst) else 0)

        return shuffle.of_moves(group, call.text, call.dtype, move)

    team_of = {rank: team for team in teams for rank in team}
    steps = [] if one_shot else [spread(owned, held, lambda src, dst: src != dst)]
    steps.append(spread(held, whole, lambda src, dst: src != dst and src in team_of[dst]))
    mine = slice(owned[group.rank].start * size, owned[group.rank].stop * size)

    def run(x: Tensor, out: Tensor) -> None:
        reduce(x, out[mine])
        for step in steps:
            step(out, out)

    return run


def reduce_or_scatter(group: Group, call: Exchange) -> Plan:
    assert call.rule is not None
    size = call.rule.src.itemsize
    owned = {rank: range(at // size, (at + nbytes) // size) for rank, (at, nbytes) in enumerate(call.sends)}
    return _reduce_to(group, call.text, call.rule, max(span.stop for span in owned.values()), owned)


def _reduce_to(group: Group, text: str, rule: Rule, count: int, owned: Spans) -> Plan:
    """Leaves the result for the elements that a rank owns in its output."""
    teams, hosts = _teams(group), group.internals.topology.hosts
    held = _slices(teams, count)
    if len(hosts) == 1:
        return _fold_step(group, text, rule, held, owned, lambda rank: teams)
    across, island = _fold_step(group, text, rule.final(), held, owned, lambda rank: teams), group.internals.island
    if rule.accum is rule.src and island.members in hosts:
        if island.size == 1:
            return across
        size = rule.src.itemsize
        sends = tuple(Piece(held[member].start * size, len(held[member]) * size) for member in island.members)
        receives, longest = (Piece(0, sends[island.rank].nbytes),) * island.size, max(each.nbytes for each in sends)
        scatter = Exchange("reduce_scatter", text, rule.src.dtype, sends, receives, longest, rule.partial())
        within = on_island.prepare(island, scatter)
    else:
        ranks_of = {rank: [[peer] for peer in host] for host in hosts for rank in host}
        whole = dict.fromkeys(range(group.size), range(count))
        within = _fold_step(group, text, rule.partial(), whole, held, ranks_of.__getitem__)
    nbytes = len(held[group.rank]) * rule.accum.itemsize
    # A core writes the lines that it has just read without fetching others from memory first.
    in_out = group.device.type == "cpu" and rule.accum is rule.dst and owned == held

    def run(x: Tensor, out: Tensor) -> None:
        within(x, partial := out if in_out else _scratch(group, "partial", nbytes))
        across(partial, out)

    return run


def _fold_step(
    group: Group, text: str, rule: Rule, held: Spans, owned: Spans, terms_of: Callable[[int], list[list[int]]]
) -> Plan:
    """Each rank fetches the elements that it owns of each of its terms, and folds them.

    A term is a team of ranks that between them hold one whole tensor.
    """
    size, rank = rule.src.itemsize, group.rank
    index = {dst: {src: i for i, term in enumerate(terms_of(dst)) for src in term} for dst in range(group.size)}

    def is_at_hand(rank: int) -> bool:
        return len(_common(held[rank], owned[rank])) == len(owned[rank])

    def spacing(rank: int) -> int:
        return -(-len(owned[rank]) // _ALIGNMENT) * _ALIGNMENT * size

    def move(src: int, dst: int) -> Move:
        if src not in index[dst] or (src == dst and is_at_hand(src)):
            return Move()
        both = _common(held[src], owned[dst])
        place = index[dst][src] * spacing(dst) + (both.start - owned[dst].start) * size
        return Move((both.start - held[src].start) * size, place, len(both) * size)

    fetch, nbytes, num_terms = (
        shuffle.of_moves(group, text, rule.src.dtype, move),
        len(owned[rank]) * size,
        len(terms_of(rank)),
    )
    stride, own = spacing(rank), (owned[rank].start - held[rank].start) * size if is_at_hand(rank) else None

    def run(x: Tensor, out: Tensor) -> None:
        fetch(x, fetched := _scratch(group, "terms", num_terms * stride))
        if nbytes:
            terms = [fetched[i * stride : i * stride + nbytes] for i in range(num_terms)]
            if own is not None:
                terms[index[rank][rank]] = x[own : own + nbytes]
            fold([term.view(rule.src.bits_dtype) for term in terms], out.view(rule.dst.bits_dtype), rule, group.size)

    return run


def _scratch(group: Group, name: str, nbytes: int) -> Tensor:
    """On the CPU it is kept between calls, since touching new pages costs more than folding them."""
    if group.device.type == "cuda" or nbytes > _MOST_KEPT_BYTES:
        return torch.empty(nbytes, dtype=torch.uint8, device=group.device)
    if len(group.internals.state.get(key := (__name__, name), ())) <= nbytes:
        group.internals.state[key] = torch.empty(nbytes + 1, dtype=torch.uint8, device=group.device)
    kept: Tensor = group.internals.state[key]
    return kept[:nbytes]


def _teams(group: Group) -> list[list[int]]:
    hosts = group.internals.topology.hosts
    return hosts if len(hosts) > 1 else [[rank] for rank in range(group.size)]


def _slices(teams: list[list[int]], count: int) -> Spans:
    """Each team's ranks share the elements evenly."""

    def edge(i: int, parts: int) -> int:
        return count if i == parts else count * i // parts // _ALIGNMENT * _ALIGNMENT

    return {r: range(edge(i, len(team)), edge(i + 1, len(team))) for team in teams for i, r in enumerate(team)}


def _common(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))
