"""Each collective as a case: its buffers, its call, and what its output must hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from crossrank import collectives
from crossrank.bench.perf.patterns import Pattern
from crossrank.numerics.formats import Rule
from crossrank.runtime.group import Group


@dataclass(frozen=True)
class Setting:
    group: Group
    src: Tensor  # the larger buffer's length, like `dst`. In place they are one tensor
    dst: Tensor
    rule: Rule
    root: int
    algorithm: str | None
    spare_bits: int

    def input_of(self, rank: int, run: int) -> Pattern:
        return Pattern.of_rank(self.rule.src, rank, run, self.spare_bits)

    def share(self, x: Tensor, rank: int) -> Tensor:
        count = len(x) // self.group.size
        return x[rank * count : (rank + 1) * count]

    def own(self, x: Tensor) -> Tensor:
        return self.share(x, self.group.rank)

    def folded(self, inputs: Sequence[Pattern]) -> Pattern:
        return Pattern.folded(inputs, self.rule, self.group.internals.topology.hosts)


Expected = list[tuple[Tensor, Pattern]]


@dataclass(frozen=True)
class Case:
    input: Tensor
    call: Callable[[], object]
    expected: Callable[[Sequence[Pattern]], Expected]  # from every rank's input


def _all_reduce(s: Setting) -> Case:
    x, group, op, accum = s.src, s.group, s.rule.op, s.rule.accum.dtype
    out = None if s.dst is x else s.dst
    return Case(
        x,
        lambda: collectives.all_reduce(x, group, op, out=out, accum=accum, algorithm=s.algorithm),
        lambda inputs: [(s.dst, s.folded(inputs))],
    )


def _reduce_scatter(s: Setting) -> Case:
    out = s.own(s.dst)
    return Case(
        s.src,
        lambda: collectives.reduce_scatter(s.src, s.group, s.rule.op, out=out, accum=s.rule.accum.dtype),
        lambda inputs: [(out, s.folded(inputs).after(s.group.rank * len(out)))],
    )


def _reduce(s: Setting) -> Case:
    is_root = s.group.rank == s.root
    return Case(
        s.src,
        lambda: collectives.reduce(
            _staged(s) if is_root else s.src, s.group, s.root, s.rule.op, accum=s.rule.accum.dtype
        ),
        lambda inputs: [(s.dst, s.folded(inputs))] if is_root else [],
    )


def _broadcast(s: Setting) -> Case:
    return Case(
        s.src,
        lambda: collectives.broadcast(_staged(s) if s.group.rank == s.root else s.dst, s.group, s.root),
        lambda inputs: [(s.dst, inputs[s.root])],
    )


def _staged(s: Setting) -> Tensor:
    """Broadcast and reduce work in place, so out of place costs the root a copy."""
    return s.dst if s.dst is s.src else s.dst.copy_(s.src)


def _all_gather(s: Setting) -> Case:
    x = s.own(s.src)
    return Case(x, lambda: collectives.all_gather(x, s.group, out=s.dst), lambda inputs: _in_shares(s, inputs))


def _gather(s: Setting) -> Case:
    x = s.own(s.src)
    return Case(
        x,
        lambda: collectives.gather(x, s.group, s.root, out=s.dst),
        lambda inputs: _in_shares(s, inputs) if s.group.rank == s.root else [],
    )


def _scatter(s: Setting) -> Case:
    out = s.own(s.dst)
    return Case(
        s.src,
        lambda: collectives.scatter(s.src, s.group, s.root, out=out),
        lambda inputs: [(out, inputs[s.root].after(s.group.rank * len(out)))],
    )


def _all_to_all(s: Setting) -> Case:
    start = s.group.rank * len(s.own(s.src))
    return Case(
        s.src,
        lambda: collectives.all_to_all(s.src, s.group, out=s.dst),
        lambda inputs: _in_shares(s, [pattern.after(start) for pattern in inputs]),
    )


def _in_shares(s: Setting, patterns: Sequence[Pattern]) -> Expected:
    return [(s.share(s.dst, rank), pattern) for rank, pattern in enumerate(patterns)]


def _sendrecv(s: Setting) -> Case:
    dst, src = ((s.group.rank + step) % s.group.size for step in (1, -1))
    return Case(
        s.src, lambda: collectives.sendrecv(s.src, s.dst, s.group, dst, src), lambda inputs: [(s.dst, inputs[src])]
    )


@dataclass(frozen=True)
class Collective:
    case: Callable[[Setting], Case]
    reduces: bool = False
    rooted: bool = False
    in_shares: bool = False  # the larger buffer holds a share for each rank

    def bus_factor(self, size: int) -> float:
        """The busiest link's bytes over the buffer's."""
        if self.case is _all_reduce:
            return 2 * (size - 1) / size
        return (size - 1) / size if self.in_shares else 1.0


COLLECTIVES = {
    "all_reduce": Collective(_all_reduce, reduces=True),
    "all_gather": Collective(_all_gather, in_shares=True),
    "reduce_scatter": Collective(_reduce_scatter, reduces=True, in_shares=True),
    "alltoall": Collective(_all_to_all, in_shares=True),
    "broadcast": Collective(_broadcast, rooted=True),
    "reduce": Collective(_reduce, reduces=True, rooted=True),
    "gather": Collective(_gather, rooted=True, in_shares=True),
    "scatter": Collective(_scatter, rooted=True, in_shares=True),
    "sendrecv": Collective(_sendrecv),
}
