"""Dispatch and combine on the CPU. One thread routes and waits; the rank's team moves the rows."""

import ctypes
import functools
from typing import Any

from crossrank.ep.cpu import combine, context, routes, tokens
from crossrank.ep.exchange import LANE_TAKEN, IslandExchange, Totals
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.settings import Settings
from crossrank.errors import RoutingError
from crossrank.numerics.pointers import tag, tagged
from crossrank.runtime.cpu import signals
from crossrank.runtime.group import Group
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.tape import address


class DeviceExchange(IslandExchange):
    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        super().__init__(group, settings, max_tokens, totals)
        self._link: int = group.internals.island.link.address  # type: ignore[union-attr]
        pointers = self._link, self.placement.data_ptr(), self.serial.data_ptr(), self.load.data_ptr()
        self._words = [context.words(lane, settings, *pointers) for lane in self.lanes]
        self._contexts = [ctypes.addressof(words) for words in self._words]

    def send_dispatch(self, job: Dispatch) -> None:
        routing, lane, weights = job.routing, self._contexts[job.lane], address(job.weights)
        parts, shape = routing.addresses(), (routing.num_sent, routing.num_slots)
        tape.keep((self, routing.table))
        ids, id_bytes = address(job.ids), 0 if job.ids is None else job.ids.itemsize
        tape.run(
            routes.announce, lane, parts.header, parts.sent, *shape, ids, id_bytes,
            weights, address(job.kept_weights), job.token_weights is not None,
            on_status=functools.partial(self._refuse_id, job.ids),
        )  # fmt: skip
        num_parts = threads.num_parts(job.x.numel())
        if job.quantize:
            threads.run(tokens.stage_as_fp8, num_parts, lane, tagged(job.x), routing.num_sent, job.round_scales)
        elif not self.is_direct(job):
            threads.run(tokens.stage, num_parts, lane, address(job.x), address(job.scales), *shape, parts.sent)
        tape.run(context.post, lane, job.signature)

    def receive_routing(self, job: Dispatch) -> None:
        routing, lane, parts = job.routing, self._contexts[job.lane], job.routing.addresses()
        on_status = functools.partial(self._refuse_batch, job)
        if job.ids is None:
            tape.run(context.meet_about, lane, parts.header, job.limit, on_status=on_status)
        else:
            sizes = routing.num_slots, routing.max_entries, job.limit
            tape.run(routes.number_rows, lane, *parts[:-1], *sizes, on_status=on_status)
        if job.zero_copy or job.token_weights is not None:
            tape.run(
                routes.link_back, lane, parts.header, parts.origins, parts.terms, parts.spots, routing.num_slots,
                job.zero_copy, address(job.token_weights), job.limit,
            )  # fmt: skip

    def receive_tokens(self, job: Dispatch) -> None:
        routing, lane, parts = job.routing, self._contexts[job.lane], job.routing.addresses()
        num_parts = self._num_parts(job)
        if self.is_direct(job):
            tape.run(signals.barrier, self._link, job.signature)
            source = 0 if job.quantize else address(job.x), address(job.scales), routing.num_sent
            threads.run(tokens.deliver, num_parts, lane, *source, parts.sent, routing.num_slots)
            tape.run(signals.barrier, self._link, job.signature)
        else:
            outputs = address(job.tokens), address(job.token_scales)
            tables = parts.header, parts.origins, parts.spots, routing.num_slots
            threads.run(tokens.fetch, num_parts, lane, *tables, *outputs)

    def send_combine(self, job: Combine) -> None:
        routing, lane, parts = job.routing, self._contexts[job.lane], job.routing.addresses()
        tape.keep((self, routing.table))
        tables = parts.header, parts.origins, parts.terms, parts.spots, routing.num_slots
        tape.run(
            combine.begin, lane, *tables, job.limit, address(job.values), job.holds_view,
            on_status=functools.partial(self._refuse_batch, job),
        )  # fmt: skip
        if job.y is not None and not self.is_in_place(job):
            rows = tagged(job.y), address(job.row_weights), job.holds_view
            threads.run(combine.send, self._num_parts(job), lane, *tables, *rows)
        tape.run(context.post, lane, job.signature)

    def receive_combine(self, job: Combine) -> None:
        routing, lane, parts = job.routing, self._contexts[job.lane], job.routing.addresses()
        on_status = functools.partial(self._refuse_batch, job)
        tape.run(context.meet_about, lane, parts.header, job.limit, on_status=on_status)
        threads.run(
            combine.add_terms, self._num_parts(job), lane, parts.sent, routing.num_sent, routing.num_slots,
            address(job.weights), tagged(job.out), address(job.out_values), job.holds_view,
            tag(0, self.settings.dtype), job.first_terms, job.keeps_terms,
        )  # fmt: skip

    def settle(self) -> None:
        signals.settle(self._link)

    def meet(self, signature: int) -> None:
        signals.barrier(self._link, signature)

    def _num_parts(self, job: Dispatch | Combine) -> int:
        """The rows that arrive aren't known on the host. Ranks mostly get about as many as they send."""
        routing, settings = job.routing, self.settings
        num_tokens = routing.num_sent or self.max_tokens
        return threads.num_parts(num_tokens * settings.num_terms(routing.num_slots) * settings.hidden)

    def _refuse_id(self, ids: Any, status: int) -> None:
        given = self.settings.logical_id(int(ids.flatten()[status - 1]))
        self.group.internals.health.fail(RoutingError(self.bad_id.format(given)))

    def _refuse_batch(self, job: Dispatch | Combine, status: int) -> None:
        health = self.group.internals.health
        if status == context.LANE_TAKEN:
            health.fail(RoutingError(LANE_TAKEN.format(self.group.rank)))
        if status > 0:
            health.fail(RoutingError(self.overflow(job.limit).format(status)))
        health.fail(health.mismatch({self.settings.rank: job.signature, ~status: self.other_batch}))
