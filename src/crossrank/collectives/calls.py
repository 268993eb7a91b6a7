"""What the public functions ask of a device or of the network. Every collective is one of three kinds of call.

`text` describes just what the ranks must agree on. A call is prepared once, as a `Plan`, and run many times.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from crossrank.numerics.formats import Rule
from crossrank.toolchain.cache import digest

# Takes the contiguous input and output. Either may be empty, and they may be one tensor.
Plan = Callable[[torch.Tensor, torch.Tensor], None]


class Piece(NamedTuple):
    offset: int  # in bytes
    nbytes: int


NOTHING = Piece(0, 0)


@dataclass(frozen=True)
class AllReduce:
    text: str
    dtype: torch.dtype
    rule: Rule
    nbytes: int
    algorithm: str | None


@dataclass(frozen=True)
class Exchange:
    """Each rank sends a piece of its input to each rank, itself included, and receives a piece of its output from each.

    With a `rule`, the received pieces are all the same one, and are folded into it in rank order.
    """

    name: str  # of the public function
    text: str
    dtype: torch.dtype
    sends: tuple[Piece, ...]
    receives: tuple[Piece, ...]
    longest: int | None  # the bytes in any rank's longest piece; None if only `detail` describes this rank's pieces
    rule: Rule | None = None
    root: int | None = None
    detail: str = ""

    @property
    def one_source(self) -> bool:
        """Whether each rank sends the same piece to all to whom it sends."""
        return self.name in ("all_gather", "broadcast", "reduce", "gather", "all_reduce")


class Message(NamedTuple):
    peer: int
    text: str
    nbytes: int


@dataclass(frozen=True)
class Transfer:
    """A send, a receive, or both at once. It isn't part of the group's sequence of calls."""

    dtype: torch.dtype  # of what is received
    send: Message | None
    receive: Message | None


Call = AllReduce | Exchange | Transfer


def on_addresses(run: Callable[[int, int], None], bind: Callable[[int, int], Callable[[], None]] | None = None) -> Plan:
    """A plan that needs only its tensors' addresses, and that offers `at_addresses` to callers who have those.

    `bind` prepares a run at two addresses, for a caller that will use them again and again.
    """

    def plan(x: torch.Tensor, out: torch.Tensor) -> None:
        run(x.data_ptr(), out.data_ptr())

    vars(plan).update(at_addresses=run, bind=bind)
    return plan


def balance(call: Exchange, rank: int) -> int:
    """A 48-bit checksum. The ranks' values add up to 0 if every piece is as long as its receiver expects."""

    def term(src: int, dst: int, piece: Piece) -> int:
        return int(digest(f"{src} {dst} {piece.nbytes}".encode()), 16)

    sent = sum(term(rank, peer, piece) for peer, piece in enumerate(call.sends))
    return (sent - sum(term(peer, rank, piece) for peer, piece in enumerate(call.receives))) % (1 << 48)
