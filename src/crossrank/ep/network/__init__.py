"""Dispatch and combine for a group of several islands: one step over the network, and an exchange within each island.

    dispatch   pack     A source writes its batch once for each island, with the ids of that island's experts alone:
                        into its relay's memory on its own island, and into its own for the others.
               step     The island meets, and the network takes each batch to its relay.
               within   The relays dispatch what they hold.
    combine    within   The relays collect their tokens' terms, and in high-throughput mode add them.
               step     The island meets, and the network takes the terms to their sources.
               add      A source adds what came, and what it reads from its relay on its own island.

The memory is free again because a relay has copied its batch away before it posts the dispatch within, which the
sources see before they pack the next; and a source has added its terms before it posts the next combine within.
For that a combine does all its work when it is sent.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossrank.ep.buffers import NUM_LANES
from crossrank.ep.exchange import Exchange, Refused, Totals
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.network.geography import Geography
from crossrank.ep.network.trips import Trips
from crossrank.ep.settings import Settings
from crossrank.runtime import devices
from crossrank.runtime.group import Group
from crossrank.runtime.network.steps import Mark
from crossrank.toolchain import target
from crossrank.toolchain.cpu import tape

_MOST_TRIPS = 256
_NEGLIGIBLE_BYTES = 64 << 10  # of padding, which costs less than agreeing on a smaller capacity


def _as_a_whole(method: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """How much crosses depends on the routing, so a tape can't replay the launches alone."""
    return functools.wraps(method)(lambda exchange, job: tape.call(method, exchange, job))


class NetworkExchange(Exchange):
    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        super().__init__(group, settings, max_tokens, totals)
        internals = group.internals
        assert internals.network is not None
        self._network, self._island = internals.network, internals.island
        self._geography = geography = Geography(internals.topology, settings, max_tokens)
        self._within = target.implementation("crossrank.ep", group.device).DeviceExchange(
            group, geography.settings_within(), geography.most_relayed, totals
        )
        self._region = region = internals.allocate(geography.nbytes, settings.description)
        self._base, self.nbytes = region.address(), self._within.nbytes + geography.nbytes
        self.name = f"exchange {next(internals.state.setdefault(NetworkExchange, itertools.count(1)))} across islands"
        trips = Trips(self._network, geography, settings, region.tensor())
        self._outward, self._homeward = map(functools.lru_cache(_MOST_TRIPS), (trips.outward, trips.homeward))
        islands = geography.island_table(region.address(0), self._island.heap.stride)
        self._ends = target.implementation(__name__, group.device).Ends(self, geography, trips, islands)
        padding = max_tokens * settings.top_k * settings.hidden * settings.dtype.itemsize
        self._always_full = not self._ends.sends_padding or padding <= _NEGLIGIBLE_BYTES
        self._marks: dict[tuple[int, int | None], tuple[Mark, str]] = {}
        self.can_repeat = self._within.can_repeat and self._network.capturable
        self._ahead = 0  # the capacity of a dispatch that `begin_repeat` has marked already
        self._pending: list[Any] = [None] * NUM_LANES

    def view(self, lane: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._within.view(lane, shape, dtype)

    def view_scales(self, lane: int, shape: tuple[int, ...]) -> Tensor:
        return self._within.view_scales(lane, shape)

    def known_capacity(self) -> int:
        """0 if the ranks must first tell each other their sizes."""
        if self._always_full:
            return self.max_tokens
        return 0 if self.batch_limit is None else min(_round_up(self.batch_limit), self.max_tokens)

    def begin_repeat(self, signature: int, num_tokens: int) -> int:
        if capacity := self.known_capacity():
            return capacity
        self._ahead = self._mark_and_agree(*self._mark_of(signature, 0), num_tokens)
        return self._ahead

    def end_repeat(self) -> None:
        self._ahead = 0

    @_as_a_whole
    def send_dispatch(self, job: Dispatch) -> None:
        routing, is_cached = job.routing, job.ids is None
        form = routing.num_slots, job.is_fp8, job.token_weights is not None
        capacity, trip, call = self._begin(job, is_cached, self._outward, form)
        try:
            routing.capacity = capacity
            if self._island.size > 1:
                self._within.settle()
            lengths = self._ends.pack(job, capacity, trip)
            self._cross(job, trip, lengths)
            self._pending[job.lane] = within = Dispatch(
                routing.relayed(len(trip.ids)), trip.x, trip.scales, None if is_cached else trip.ids, trip.weights,
                False, False, job.limit, job.tokens, job.token_scales, job.token_weights,
                zero_copy=job.zero_copy, wait=job.wait, lane=job.lane, signature=job.signature,
            )  # fmt: skip
            self._within.send_dispatch(within)
        except BaseException as error:
            self._network.fail(error, call)

    @_as_a_whole
    def receive_routing(self, job: Dispatch) -> None:
        self._within.receive_routing(self._pending[job.lane])

    @_as_a_whole
    def receive_tokens(self, job: Dispatch) -> None:
        within, self._pending[job.lane] = self._pending[job.lane], None
        within.tokens, within.token_scales = job.tokens, job.token_scales
        self._within.receive_tokens(within)

    @_as_a_whole
    def send_combine(self, job: Combine) -> None:
        routing, results = job.routing, (job.out, job.out_values)
        form = routing.num_slots, job.y is not None, job.values is not None
        capacity, trip, call = self._begin(job, True, self._homeward, form)
        try:
            within = Combine(
                routing.relayed(len(self._geography.relayed) * capacity), job.y, trip.terms, None, job.row_weights,
                job.values, trip.values, job.limit, job.holds_view, True, job.lane, job.signature,
                keeps_terms=not self._geography.sums_on_islands,
            )  # fmt: skip
            lengths = self._ends.place_terms(within, capacity, trip)
            self._within.send_combine(within)
            self._within.receive_combine(within)
            self._cross(job, trip, lengths)
            if not job.wait:  # until the wait, the caller's `out` is the caller's
                self._pending[job.lane] = results = tuple(t if t is None else torch.empty_like(t) for t in results)  # type: ignore[assignment]
            self._ends.add(job, capacity, *results)
        except BaseException as error:
            self._network.fail(error, call)

    @_as_a_whole
    def receive_combine(self, job: Combine) -> None:
        if not job.wait:
            results, self._pending[job.lane] = self._pending[job.lane], None
            self._island.link.catch_up()
            for out, result in zip((job.out, job.out_values), results, strict=True):
                if out is not None:
                    with torch.inference_mode():
                        out.copy_(result)
                    if result.is_cuda:
                        result.record_stream(torch.cuda.current_stream(result.device))

    def _begin(
        self, job: Dispatch | Combine, has_routing: bool, trips: Callable[..., Any], form: tuple[Any, ...]
    ) -> tuple[int, Any, str]:
        """Marks the call. Returns the tokens that each rank's batch is padded to, the trip for that, and the call."""
        routing, network = job.routing, self._network
        capacity = routing.capacity or self.known_capacity()
        if not capacity and self.group.internals.capturable and devices.is_capturing(self.group.device):
            capacity = self._agree(routing.num_sent, "the capture of a dispatch", "captured sizes")
        stated = None if has_routing else capacity  # a batch's serial vouches for its capacity
        mark, call = self._mark_of(job.signature, stated)
        try:
            network.check_capture(call)
            trip = capacity and trips(capacity, *form)
        except ValueError as error:
            raise Refused(str(error)) from None
        if capacity:
            network.mark(mark, routing.table if has_routing else None)
            return capacity, trip, call
        capacity, self._ahead = self._ahead or self._mark_and_agree(mark, call, routing.num_sent), 0
        return capacity, trips(capacity, *form), call

    def _mark_and_agree(self, mark: Mark, call: str, num_tokens: int) -> int:
        """The mark shows a rank that makes another call, and so never tells its size, that this one doesn't either."""
        self._network.mark(mark, at_once=True)
        if noted := getattr(self._island.link, "noted", None):
            noted.clear()  # a repeat comes here by itself
        return self._agree(num_tokens, call, "batch sizes")

    def _agree(self, num_tokens: int, call: str, channel: str) -> int:
        """From host to host, without waiting for any GPU."""
        try:
            sizes = self.group.internals.control.gather(num_tokens, call, channel=channel, spins=True)
        except BaseException as error:
            self._network.fail(error, call)
        return min(_round_up(max(sizes)), self.max_tokens)

    def _mark_of(self, signature: int, capacity: int | None) -> tuple[Mark, str]:
        if known := self._marks.get((signature, capacity)):
            return known
        call = self._island.health.block.describe(self._island.rank, signature)
        if capacity is not None:
            call += f", up to {capacity} tokens" if capacity else ", with sizes that the hosts exchange"
        self._marks[signature, capacity] = Mark(self._island.sign(call, for_good=True)), call
        return self._marks[signature, capacity]

    def _cross(self, job: Dispatch | Combine, trip: Any, lengths: list[int] | None) -> None:
        if self._island.size > 1:  # on the mark, since that may differ where the job's signature doesn't
            self._within.meet(self._network.signature)
        trip.step.start(self._base, self._base, lengths=lengths)()


def _round_up(num_tokens: int) -> int:
    """To eight sizes for each doubling, so that few trips are ever prepared."""
    unit = 1 << max(num_tokens.bit_length() - 4, 0)
    return max(num_tokens + -num_tokens % unit, 1)
