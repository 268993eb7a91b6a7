"""What a call does between islands: it is marked as begun, and then takes steps, the same ones on every rank.

In a step a rank exchanges pieces with some ranks of other islands, and hears from at least one on each, its *partner*.
An island's ranks agree on the call before its first step, so a partner speaks for its island. Nothing of a step is
accepted from a rank in another call, so ranks that disagree all come to a halt, where `watch` finds out why.
"""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from crossrank.toolchain.cache import digest

Finish = Callable[[], None]


class Span(NamedTuple):
    """A piece for or from a peer, in bytes from a step's source or destination. A peer's keep their order."""

    peer: int
    offset: int
    nbytes: int


class Mark(NamedTuple):
    """What the ranks of one call must have in common. Each number has 48 bits."""

    signature: int
    balance: int = 0  # of counts that differ by rank; the ranks' values add up to 0
    detail: int = 0  # the signature of a text that shows those counts


class Pair(NamedTuple):
    """A step's business with one peer."""

    peer: int
    sends: list[Span]
    receives: list[Span]
    salt: int  # the same at both ends if they agree on the pieces' lengths


class Step(abc.ABC):
    @abc.abstractmethod
    def start(self, src: int, dst: int, *, beside: bool = False, lengths: Sequence[int] | None = None) -> Finish:
        """Takes addresses. Until the function returned has been called, neither may be touched.

        `beside` lets a GPU's other work go on meanwhile. On the CPU, `lengths` may shorten each of the sends.
        """


class Carrier(abc.ABC):
    """Takes a rank's steps over one engine, and shows in the status block how far it has come."""

    capturable = False

    @abc.abstractmethod
    def mark(self, mark: Mark, subject: Tensor | None, at_once: bool) -> None:
        """Begin a call. The first int32 of `subject` must be the same on all ranks too.

        Unless `at_once`, nothing waits for a peer before the first step, which may then do this work.
        """

    @abc.abstractmethod
    def prepare(self, pairs: list[Pair], sends: Sequence[Span]) -> Step: ...

    @abc.abstractmethod
    def abandon(self) -> None:
        """Once the group has failed: make the engine let go of the caller's memory."""


def partners(rank: int, islands: list[list[int]]) -> set[int]:
    """Two islands' ranks are paired off in order, those of the smaller one several times."""
    own = next(island for island in islands if rank in island)
    return {
        other[i % len(other)]
        for other in islands
        for i in range(max(len(own), len(other)))
        if other is not own and own[i % len(own)] == rank
    }


def pairs_of(rank: int, peers: set[int], sends: Sequence[Span], receives: Sequence[Span], spoiled: bool) -> list[Pair]:
    """For `peers` and all that have a piece. A `spoiled` step matches nobody's."""
    pairs = []
    for peer in sorted(peers | {span.peer for span in (*sends, *receives)}):
        ours, theirs = ([span for span in spans if span.peer == peer] for spans in (sends, receives))
        lengths = [[span.nbytes for span in spans] for spans in ((ours, theirs) if rank < peer else (theirs, ours))]
        salt = int(digest(repr((lengths, spoiled and rank + 1)).encode())[:12], 16)
        pairs.append(Pair(peer, ours, theirs, salt))
    return pairs
