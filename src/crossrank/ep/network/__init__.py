"""Dispatch and combine for a group of several islands. The host routes, and rows travel by all-to-all.

A send agrees on the call and moves all the data, so it waits for the peers. The receive puts the rows in place.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from crossrank.collectives import all_gather
from crossrank.ep.buffers import NUM_LANES
from crossrank.ep.exchange import OTHER_BATCH, Exchange, Totals
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.network import sums
from crossrank.ep.network.routes import Routes, index, pick
from crossrank.ep.routing import EXTENT, NUM_ENTRIES, NUM_TOKENS, SERIAL, Routing
from crossrank.ep.settings import Settings
from crossrank.errors import MismatchError, RoutingError
from crossrank.kernels.grouped.reference import SCALE_GROUP
from crossrank.numerics.fp8 import encode_fp8
from crossrank.runtime.group import Group
from crossrank.toolchain.cpu import tape

_KEPT_ROUTES = 4  # an older batch's are worked out again


def _on_host(method: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """A step that a tape replays as a whole, and that closes the group if it fails midway."""

    def run(exchange: "NetworkExchange", job: Dispatch | Combine) -> None:
        call = exchange.describe(job)
        exchange.network.refuse_capture(call)
        with exchange.group.internals.health.guard(call), torch.inference_mode():
            method(exchange, job)

    return functools.wraps(method)(lambda exchange, job: tape.call(run, exchange, job))


class NetworkExchange(Exchange):
    """A routing's `sent` holds this rank's own ids, from which the ranks can always rebuild a batch's routes."""

    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        assert group.internals.network is not None
        super().__init__(group, settings, max_tokens, totals)
        self.network = group.internals.network
        self.network.agree(settings.description)
        self._serials = group.internals.state.setdefault(NetworkExchange, itertools.count(1))
        self.nbytes, self.name = 0, f"exchange {next(self._serials)} across islands"
        settings.check_indexable(max_tokens, self.nbytes)
        self._routes: dict[int, Routes] = {}  # by serial
        self._calls: dict[int, str] = {}  # by signature
        self._views: dict[tuple[int, str], Tensor] = {}
        self._arrived: list[Any] = [None] * NUM_LANES

    def view(self, lane: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self._view((lane, "tokens"), self.settings.hidden * self.settings.dtype.itemsize, shape, dtype)

    def view_scales(self, lane: int, shape: tuple[int, ...]) -> Tensor:
        return self._view((lane, "scales"), self.settings.num_scales * 4, shape, torch.float32)

    def describe(self, job: Dispatch | Combine) -> str:
        if job.signature not in self._calls:
            self._calls[job.signature] = self.group.internals.health.block.describe(
                self.group.internals.island.rank, job.signature
            )
        return self._calls[job.signature]

    @_on_host
    def send_dispatch(self, job: Dispatch) -> None:
        routes = self._recall(job) if job.ids is None else self._route(job, job.ids)
        if job.kept_weights is not None and job.weights is not None:
            job.kept_weights.copy_(job.weights)
        x, scales = _quantize(job.x, job.round_scales) if job.quantize else (job.x, job.scales)
        # A token's row on the wire: its values, then any scales and weights.
        parts = [x, scales, None if job.token_weights is None else job.weights]
        fields = [x.new_empty(len(x), 0, dtype=torch.uint8) if part is None else _viewed(part) for part in parts]
        rows = torch.cat(fields, 1) if sum(part is not None for part in parts) > 1 else fields[0]
        rows, places = routes.to_relays.carry(rows, routes.host_tokens[routes.to_relays.sent] - routes.first)
        rows, places = routes.to_holders.carry(rows, places[routes.relayed])
        self._arrived[job.lane] = routes, rows.split([field.shape[1] for field in fields], 1), places

    @_on_host
    def receive_routing(self, job: Dispatch) -> None:
        routes, (_, _, weights), places = self._arrived[job.lane]
        if job.token_weights is not None:
            if not self.settings.by_expert:
                job.token_weights.zero_()
            entries = _viewed(pick(weights, places), torch.float32).flatten()
            chosen = pick(entries, routes.own_entries * job.routing.num_slots + routes.own_slots)
            job.token_weights.view(-1).index_copy_(0, index(routes.spots, chosen), chosen)

    @_on_host
    def receive_tokens(self, job: Dispatch) -> None:
        (routes, (tokens, scales, _), places), self._arrived[job.lane] = self._arrived[job.lane], None
        for out, rows in (job.tokens, tokens), (job.token_scales, scales):
            if out is not None and len(places):
                bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[out.itemsize]
                out = out.view(bits).view(-1, out.shape[-1])
                if self.settings.by_expert:
                    out.index_copy_(0, index(routes.spots, out), _viewed(pick(rows, places[routes.own_entries]), bits))
                else:
                    torch.index_select(rows, 0, index(places, rows), out=_viewed(out[: len(places)]))

    @_on_host
    def send_combine(self, job: Combine) -> None:
        settings, routes = self.settings, self._recall(job)
        total = values = None
        if job.y is not None:
            y = job.y.view(-1, settings.hidden)
            total = (
                sums.of_slots(routes, job, y)
                if settings.low_latency
                else sums.of_ranks(routes, job, y, settings.by_expert)
            )
        if job.values is not None:
            values = sums.slot_values(routes, job, job.values)
        self._arrived[job.lane] = total, values

    @_on_host
    def receive_combine(self, job: Combine) -> None:
        results, self._arrived[job.lane] = self._arrived[job.lane], None
        for out, result in zip((job.out, job.out_values), results, strict=True):
            if out is not None:
                out.copy_(result)

    def _route(self, job: Dispatch, ids: Tensor) -> Routes:
        routing, settings = job.routing, self.settings
        if len(wrong := ids[(ids < -1) | (ids >= settings.num_experts)]):
            raise RoutingError(self.bad_id.format(int(wrong[0])))
        num_sent = self.network.agree(self.describe(job), routing.num_sent)
        _own_ids(routing).copy_(ids)
        routes = self._find_routes(serial := next(self._serials), job, num_sent)
        header = np.zeros(4, np.int64)
        header[[SERIAL, NUM_ENTRIES, NUM_TOKENS, EXTENT]] = serial, len(routes.entries), routes.num_rows, routes.extent
        for part, numbers in (
            (routing.table[:4], header),
            (routing.counts(), routes.counts),
            (routing.offsets(), routes.offsets),
        ):
            part.copy_(torch.from_numpy(numbers))
        self.load += routing.counts()
        if not settings.by_expert:
            local_ids = routing.ids(routing.max_entries).view(-1).fill_(-1)
            local_ids.index_copy_(0, index(routes.spots, ids), index(routes.experts, ids).int())
        return routes

    def _recall(self, job: Dispatch | Combine) -> Routes:
        call, serial = self.describe(job), int(job.routing.word(SERIAL))
        serials, num_sent = zip(*self.network.agree(call, [serial, job.routing.num_sent]), strict=True)
        if len(set(serials)) > 1:
            raise MismatchError({r: call if s == serials[0] else OTHER_BATCH for r, s in enumerate(serials)})
        return self._find_routes(serial, job, list(num_sent))

    def _find_routes(self, serial: int, job: Dispatch | Combine, num_sent: list[int]) -> Routes:
        if serial not in self._routes:
            own = _own_ids(job.routing)
            padded = own.new_zeros(1, max(num_sent), own.shape[1])
            padded[0, : len(own)] = own
            everyone = all_gather(padded, self.group).cpu().numpy()
            self.group.check()
            ids = np.concatenate([ids[:count] for ids, count in zip(everyone, num_sent, strict=True)], dtype=np.int64)
            if len(self._routes) == _KEPT_ROUTES:
                del self._routes[next(iter(self._routes))]
            self._routes[serial] = Routes(self.group, self.settings, ids, num_sent, job.limit)
        if (routes := self._routes[serial]).extent > job.limit:
            raise RoutingError(self.overflow(job.limit).format(routes.extent))
        return routes

    def _view(self, key: tuple[int, str], row_bytes: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if key not in self._views:
            num_rows = math.prod(self.settings.row_shape(self.max_tokens, self.settings.num_local))
            with torch.inference_mode(False):
                self._views[key] = torch.empty(num_rows * row_bytes, dtype=torch.uint8, device=self.group.device)
        return self._views[key][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _own_ids(routing: Routing) -> Tensor:
    start = len(routing.table) - routing.num_sent * routing.num_slots
    return routing.table[start:].view(routing.num_sent, routing.num_slots)


def _viewed(rows: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Contiguous rows as another type. A dimension of size 1 may have had any stride."""
    return rows.as_strided(rows.shape, (rows.shape[1], 1)).view(dtype)


def _quantize(x: Tensor, round_scales: bool) -> tuple[Tensor, Tensor]:
    values = torch.nn.functional.pad(x.float(), (0, -x.shape[1] % SCALE_GROUP)).unflatten(1, (-1, SCALE_GROUP))
    scales = values.abs().amax(2).clamp_(min=1e-4).div_(values.new_full((1,), 448))
    if round_scales:
        fractions, exponents = torch.frexp(scales)
        scales = torch.where(scales.isfinite() & (fractions != 0.5), scales / fractions, scales)
    return encode_fp8((values / scales[..., None]).flatten(1)[:, : x.shape[1]].contiguous(), "e4m3fn"), scales
