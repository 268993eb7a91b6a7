"""How tokens travel between the ranks of one island. Both devices follow this protocol.

An exchange is one call of the group, with work on either side that waits for nobody:

    dispatch   send     A source copies each token once into its own half, and writes into each receiver's half which
                        of its tokens have experts there.
               call     Every rank posts its signature and compares the others'.
               receive  A receiver numbers its rows, reads each of its tokens once from the source's half, and writes
                        it to every row that wants it.
    combine    send     The holder of an expert writes each term of a token's sum into the source's half.
               call
               receive  The source adds the terms in order.

`wait=False` stops after posting. The group compares the signatures before its next call, or at the later wait.

Why a half is free. Lanes are part of the signature, so all ranks make the same exchanges on a lane, and a rank sends on
a lane only after its last receive there. Exchange n uses half n mod 2, counted on the device so that replays alternate
too. A rank sends n + 2 after it has received n + 1, for which every peer had posted n + 1, after its own receive of n.

Zero copy. The receiver writes its rows into the lane's view, and their places into each source's half for n + 1. That
half is free, since the source has posted n. Combining the view then sends nothing: the sources read their terms from
it. A rank that combines another tensor sends as usual and overwrites its own places with -1. Those of a
released batch may still be arriving, so only the combine of a held view looks at places. The view is next written in
the receive of a later dispatch, which every peer has posted after it had finished reading.

Direct delivery. A waiting zero-copy dispatch in the ranked layout stages no tokens. After a second call the sources
know the places, and write each token straight to them; a third call tells the receivers that they have.

Fused experts make the same two exchanges without a batch in between: see `cuda/fused`.

A signature can't say which batch is meant, since a replay repeats it. So a combine and a cached dispatch also write
their batch's serial into every half, and receivers compare those. The lane keeps the serial too, which shows a receive
whether a replay has used the lane since the send.
"""

import abc
import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from crossrank.ep.buffers import plan_lanes
from crossrank.ep.experts import Experts
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.settings import Settings
from crossrank.runtime.group import Group
from crossrank.runtime.network.watch import OTHER_BATCH

LANE_TAKEN = "on rank {} a replay took the lane that a zero-copy batch or a pending call was holding"


class Refused(ValueError):
    """From a send that has not begun, and so leaves the group usable."""


class Totals(NamedTuple):
    """What each new routing adds to. They outlast an Exchange that is replaced by a larger one."""

    load: Tensor  # rows by local expert
    serial: Tensor  # routings so far


class Exchange(abc.ABC):
    """What an ExpertParallel needs of a transport, for batches of up to `max_tokens`. Building one is collective.

    Each send is followed by its receives, at once if the job waits, and before the next send on the same lane.
    """

    nbytes: int  # of shared memory, on each rank
    name: str  # the same on every rank, and different for each Exchange of a group
    batch_limit: int | None = None  # the most tokens that any rank now has, if the caller has said so
    can_repeat = False  # whether a call is nothing but launches, once `begin_repeat` has been called
    can_fuse = False  # whether it is a `FusingExchange` in this mode; the same on every rank

    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        self.group, self.settings, self.max_tokens = group, settings, max_tokens
        self.load, self.serial = totals
        last = settings.num_experts - settings.num_redundant - 1
        self.bad_id = f"rank {group.rank} dispatched to expert {{}}, but ids go from -1 to {last}"

    def overflow(self, limit: int) -> str:
        """The text of a RoutingError, with {} for the rows needed."""
        rank = self.group.rank
        if self.settings.layout == "padded":
            return f"an expert of rank {rank} was sent {{}} rows, but its capacity is {limit}"
        return f"the batch of rank {rank} has {{}} rows, but its tensor only {limit}"

    def known_capacity(self) -> int:
        """Across islands, the tokens that every rank's next batch is padded to; 0 if that isn't known."""
        return 0

    def begin_repeat(self, signature: int, num_tokens: int) -> int:
        """The capacity of a dispatch that is sure to follow, as noted launches or else in the usual way."""
        return 0

    def end_repeat(self) -> None:  # noqa: B027
        """It did follow as noted launches."""

    @abc.abstractmethod
    def view(self, lane: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """The lane's tokens for a zero-copy batch."""

    @abc.abstractmethod
    def view_scales(self, lane: int, shape: tuple[int, ...]) -> Tensor: ...

    @abc.abstractmethod
    def send_dispatch(self, job: Dispatch) -> None: ...

    @abc.abstractmethod
    def receive_routing(self, job: Dispatch) -> None:
        """Fill in the routing, unless it is cached, and `token_weights`."""

    @abc.abstractmethod
    def receive_tokens(self, job: Dispatch) -> None: ...

    @abc.abstractmethod
    def send_combine(self, job: Combine) -> None: ...

    @abc.abstractmethod
    def receive_combine(self, job: Combine) -> None: ...


class FusingExchange(Protocol):
    """An Exchange that can run the experts in place of a dispatch's receives and its combine's send."""

    def fuses(self, experts: Experts, num_tokens: int, num_slots: int) -> bool:
        """Ranks may differ in this."""

    def serve(self, experts: Experts, job: Dispatch) -> None: ...


class IslandExchange(Exchange):
    """What the two devices share."""

    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        super().__init__(group, settings, max_tokens, totals)
        self.nbytes = plan_lanes(settings, max_tokens)[1]
        settings.check_indexable(max_tokens, self.nbytes)
        self.region = group.internals.allocate(self.nbytes, settings.description)
        self.name = f"buffers at {self.region.offset:#x}"
        self.lanes = plan_lanes(settings, max_tokens, self.region.offset)[0]
        self.other_batch = group.internals.island.sign(OTHER_BATCH, for_good=True)
        self.placement = torch.tensor(settings.runs.table(), dtype=torch.int32, device=group.device)
        self._memory = self.region.tensor()

    def view(self, lane: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._tensor(self.lanes[lane].view, shape, dtype)

    def view_scales(self, lane: int, shape: tuple[int, ...]) -> Tensor:
        return self._tensor(self.lanes[lane].view_scales, shape, torch.float32)

    @abc.abstractmethod
    def settle(self) -> None:
        """Wait until every rank has posted the island's last call, if this one only posted it."""

    @abc.abstractmethod
    def meet(self, signature: int) -> None:
        """A call of its own, after which the island's ranks see what each has written."""

    def is_direct(self, job: Dispatch) -> bool:
        return job.zero_copy and job.wait and not self.settings.by_expert

    def is_in_place(self, job: Combine) -> bool:
        """Whether sources can read their terms from `y`. A packed high-throughput batch sends sums of its rows."""
        settings, view = self.settings, self.region.address() + self.lanes[job.lane].view - self.region.offset
        is_view = job.holds_view and job.y is not None and job.y.data_ptr() == view
        return is_view and (settings.low_latency or not settings.by_expert)

    def _tensor(self, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        start = offset - self.region.offset
        return self._memory[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
