"""Reductions across islands. Each host folds its ranks, a slice on each, and then the hosts' results are folded.

Partial results are in the accumulator's type, but values cross in their own wherever that gives the same bits: those of
a host with one rank, a minimum or a maximum, and all in a job on one host.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from crossrank.collectives.calls import AllReduce, Exchange, Piece
from crossrank.collectives.network.shuffle import Builder, Move, Program
from crossrank.numerics.formats import FLOAT32, Rule
from crossrank.runtime.group import Group

Spans = dict[int, range]  # by rank, some elements of the whole tensor

_ONE_SHOT_BYTES = 128 << 10  # sent by a host, up to which a second crossing costs more than the bytes that it saves
_ALIGNMENT = 16  # elements


def all_reduce(builder: Builder, call: AllReduce) -> Program:
    group, rule = builder.group, _narrowest(call.rule)
    count, teams = call.nbytes // rule.src.itemsize, _teams(group)
    wire = rule.accum if len(teams) < group.size else rule.src
    held, whole = _slices(teams, count), dict.fromkeys(range(group.size), range(count))
    one_shot = count * wire.itemsize * (len(teams) - 1) <= _ONE_SHOT_BYTES or (len(teams) == 2 and wire is rule.dst)
    # In this order, what a rank folds lies within what it holds wherever the hosts are of one size.
    owned = held if one_shot else _slices([sorted(held, key=lambda rank: held[rank].start + held[rank].stop)], count)
    reduce, size = _reduce_to(builder, rule, count, owned), rule.dst.itemsize

    def spread(have: Spans, want: Spans, is_needed: Callable[[int, int], bool]) -> Program:
        def move(src: int, dst: int) -> Move:
            both = _common(have[src], want[dst])
            return Move(both.start * size, both.start * size, len(both) * size if is_needed(src, dst) else 0)

        return builder.of_moves(call.dtype, move)

    team_of, mine = {rank: team for team in teams for rank in team}, owned[group.rank].start * size
    steps = [] if one_shot else [spread(owned, held, lambda src, dst: src != dst)]
    if len(teams) < group.size:
        steps.append(spread(held, whole, lambda src, dst: src != dst and src in team_of[dst]))

    def run(src: int, dst: int) -> Iterator[None]:
        yield from reduce(src, dst + mine)
        for step in steps:
            yield from step(dst, dst)

    return run


def reduce_or_scatter(builder: Builder, call: Exchange) -> Program:
    assert call.rule is not None
    size = call.rule.src.itemsize
    owned = {rank: range(at // size, (at + nbytes) // size) for rank, (at, nbytes) in enumerate(call.sends)}
    return _reduce_to(builder, _narrowest(call.rule), max(span.stop for span in owned.values()), owned)


def _narrowest(rule: Rule) -> Rule:
    is_exact = rule.op in ("min", "max") and rule.accum is FLOAT32 and rule.src.itemsize == 2
    return replace(rule, accum=rule.src) if is_exact else rule


def _reduce_to(builder: Builder, rule: Rule, count: int, owned: Spans) -> Program:
    """Leaves the result for the elements that a rank owns in its output."""
    group, island, topology = builder.group, builder.island, builder.group.internals.topology
    teams, whole_hosts = _teams(group), topology.islands == topology.hosts
    held = _slices(teams, count)
    if len(teams) == group.size:
        return _fold_step(builder, rule, held, owned, lambda rank: teams)
    lone = {team[0] for team in teams if len(team) == 1 and whole_hosts and rule.src.itemsize <= rule.accum.itemsize}
    across = _fold_step(builder, rule.final(), held, owned, lambda rank: teams, dict.fromkeys(lone, rule.partial()))
    if group.rank in lone:
        return across
    if rule.accum is rule.src and whole_hosts:
        size = rule.src.itemsize
        sends = tuple(Piece(held[member].start * size, len(held[member]) * size) for member in island.members)
        receives, longest = (Piece(0, sends[island.rank].nbytes),) * island.size, max(each.nbytes for each in sends)
        scatter = Exchange("reduce_scatter", builder.text, rule.src.dtype, sends, receives, longest, rule.partial())
        within = _without_steps(builder.on_island(scatter))
    else:
        ranks_of = {rank: [[peer] for peer in team] for team in teams for rank in team}
        whole = dict.fromkeys(range(group.size), range(count))
        within = _fold_step(builder, rule.partial(), whole, held, ranks_of.__getitem__)
    nbytes = len(held[group.rank]) * rule.accum.itemsize
    # A core writes the lines that it has just read without fetching others from memory first.
    in_out = group.device.type == "cpu" and rule.accum is rule.dst and owned == held

    def run(src: int, dst: int) -> Iterator[None]:
        scratch = None if in_out else builder.take_scratch(nbytes)
        yield from within(src, partial := dst if scratch is None else scratch.data_ptr())
        yield from across(partial, dst)
        if scratch is not None:
            builder.give_back(scratch)

    return run


def _fold_step(
    builder: Builder,
    rule: Rule,
    held: Spans,
    owned: Spans,
    terms_of: Callable[[int], list[list[int]]],
    unconverted: dict[int, Rule] | None = None,
) -> Program:
    """Each rank fetches the elements that it owns of each of its terms, and folds them.

    A term is a team of ranks that between them hold one whole tensor. Some hold it `unconverted`, by another rule.
    """
    group, rank = builder.group, builder.group.rank
    raw = {peer: other for peer, other in (unconverted or {}).items() if other.src is not rule.src}
    sizes = [(raw[peer] if peer in raw else rule).src.itemsize for peer in range(group.size)]
    index = {dst: {src: i for i, term in enumerate(terms_of(dst)) for src in term} for dst in range(group.size)}

    def is_at_hand(rank: int) -> bool:
        return len(_common(held[rank], owned[rank])) == len(owned[rank])

    def spacing(rank: int) -> int:
        return -(-len(owned[rank]) // _ALIGNMENT) * _ALIGNMENT * rule.src.itemsize

    def move(src: int, dst: int) -> Move:
        if src not in index[dst] or (src == dst and is_at_hand(src)):
            return Move()
        both = _common(held[src], owned[dst])
        place = index[dst][src] * spacing(dst) + (both.start - owned[dst].start) * sizes[src]
        return Move((both.start - held[src].start) * sizes[src], place, len(both) * sizes[src])

    fetch, count, num_terms = builder.of_moves(rule.src.dtype, move), len(owned[rank]), len(terms_of(rank))
    stride, own = spacing(rank), (owned[rank].start - held[rank].start) * sizes[rank] if is_at_hand(rank) else None
    fold = builder.fold(rule, num_terms, count) if count else None
    conversions = [(index[rank][peer], builder.fold(other, 1, count)) for peer, other in raw.items() if count]

    def run(src: int, dst: int) -> Iterator[None]:
        scratch = builder.take_scratch((num_terms + len(conversions)) * stride)
        yield from fetch(src, fetched := scratch.data_ptr())
        if fold:
            terms = [fetched + i * stride for i in range(num_terms)]
            if own is not None:
                terms[index[rank][rank]] = src + own
            for place, (term, convert) in enumerate(conversions, num_terms):
                convert(fetched + place * stride, (terms[term],))
                terms[term] = fetched + place * stride
            fold(dst, tuple(terms))
        builder.give_back(scratch)

    return run


def _without_steps(function: Callable[[int, int], None]) -> Program:
    def run(src: int, dst: int) -> Iterator[None]:
        function(src, dst)
        yield from ()

    return run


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
