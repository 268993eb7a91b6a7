"""Turns a checked call into a job, and the finished job into its result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crossrank.ep import gradients, operators
from crossrank.ep.batch import Batch, PendingCombine
from crossrank.ep.experts import Experts
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.replicas import Directory
from crossrank.ep.routing import Routing
from crossrank.ep.settings import Settings
from crossrank.ep.traffic import Traffic


class Dispatching(NamedTuple):
    """What the checks have made of a dispatch's options."""

    num_slots: int
    rows: tuple[int, ...] | None
    quantize: bool
    round_scales: bool
    tracked: bool
    zero_copy: bool
    wait: bool


def dispatch(
    traffic: Traffic, directory: Directory | None, x: Tensor, scales: Tensor | None, topk_ids: Tensor | None,
    topk_weights: Tensor | None, out: Tensor | None, like: Batch | None, options: Dispatching,
) -> Batch:  # fmt: skip
    settings, compiling = traffic.settings, is_compiling()
    num_slots, rows, quantize, round_scales, tracked, zero_copy, wait = options
    lane = 0 if compiling else traffic.free_lane()
    if like is None and settings.max_tokens is None:
        traffic.make_room(x.shape[0])
    if directory is not None and topk_ids is not None:
        topk_ids = directory.choose(topk_ids)
    exchange = traffic.exchange
    room = rows or settings.row_shape(exchange.max_tokens, settings.num_local)
    if like is None:
        max_entries = max(settings.size * exchange.max_tokens, 0 if settings.by_expert else room[0])
        routing = Routing(settings, x.shape[0], num_slots, max_entries, traffic.group.device)
        if compiling and settings.across_islands:  # a graph's operators pass on nothing that they find out
            routing.capacity = exchange.known_capacity() or exchange.max_tokens
    else:
        routing = like._routing
    job = Dispatch(
        routing, x.contiguous(), _dense(scales), _dense(topk_ids), _dense(topk_weights), quantize,
        round_scales, room[-1], out if out is not None and out.is_contiguous() else None,
        zeroed=tracked, zero_copy=zero_copy, wait=wait, lane=lane,
    )  # fmt: skip
    if rows or settings.max_tokens is not None:
        traffic.make_outputs(exchange, job, room)
    if topk_weights is not None:
        _make_weights(settings, job, topk_weights, room)
    batch = Batch(traffic, exchange, job)
    if directory is not None:
        batch._placement = directory.placement

    def finish() -> None:
        if compiling:
            operators.compiled_dispatch(traffic, job)
        else:
            traffic.receive_dispatch(exchange, job)
        batch._take(job, out, like, topk_weights)
        if tracked:
            job.token_weights = None if topk_weights is None else batch._weights
            batch._tokens, weights = gradients.OfDispatch.apply(x, job.weights, traffic, job)
            batch._weights = batch._weights if weights is None else weights

    if not compiling:
        traffic.send_dispatch(exchange, job)
        traffic.releases[lane] = batch.release
    if wait:
        finish()
    else:
        batch._finish = functools.partial(_eagerly, traffic.group.internals.turn.run, finish)
    return batch


def combine(
    traffic: Traffic, expert_out: Tensor, batch: Batch, weights: Tensor | None, out: Tensor | None,
    slot_values: Tensor | None, rows: tuple[int, ...], tracked: bool, wait: bool,
) -> Any:  # fmt: skip
    settings, compiling = traffic.settings, is_compiling()
    routing, held = batch._routing, batch._exchange
    job = Combine(routing, expert_out.contiguous(), out, None, None, _dense(slot_values), None, rows[-1])
    if out is None or not out.is_contiguous():
        job.out = torch.empty(routing.num_sent, settings.hidden, dtype=settings.dtype, device=traffic.group.device)
    if settings.low_latency:
        job.weights = _dense(weights)
    elif weights is not None:
        job.row_weights = weights = weights if rows == batch._rows else weights[: rows[0]]
    if slot_values is not None:
        job.out_values = slot_values.new_empty(routing.num_sent, routing.num_slots)
    exchange = held or traffic.exchange

    def finish() -> Any:
        if compiling:
            operators.compiled_combine(traffic, job)
        else:
            traffic.receive_combine(exchange, job)
        result, values = job.out, job.out_values
        if tracked:
            result, values = gradients.OfCombine.apply(expert_out, weights, slot_values, traffic, job)
        elif out is not None and result is not None and result is not out:
            result = out.copy_(result)
        return result if values is None else (result, values)

    if not compiling:
        traffic.group.check()
        job.wait, job.holds_view = wait, held is not None
        job.lane = batch._lane if job.holds_view else traffic.free_lane()
        traffic.send_combine(exchange, job)
        batch._exchange = None
    if wait:
        return finish()
    pending = PendingCombine(functools.partial(_eagerly, traffic.group.internals.turn.run, finish))
    traffic.releases[job.lane] = pending.wait
    return pending


def run_fused(
    traffic: Traffic,
    directory: Directory | None,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: Experts,
    zero_copy: bool,
) -> Tensor:
    settings = traffic.settings
    lane, limit = traffic.free_lane(), settings.row_shape(traffic.exchange.max_tokens, settings.num_local)[-1]
    routing, out = Routing(settings, ids.shape[0], ids.shape[1], 0, traffic.group.device), x.new_empty(x.shape)
    ids = ids.contiguous() if directory is None else directory.choose(ids)
    traffic.run_fused(
        Dispatch(routing, x.contiguous(), None, ids, None, False, False, limit, zero_copy=zero_copy, lane=lane),
        experts,
        Combine(routing, None, out, weights.contiguous(), None, None, None, limit, zero_copy, lane=lane, is_sent=True),
    )
    return out


def _make_weights(settings: Settings, job: Dispatch, weights: Tensor, rows: tuple[int, ...]) -> None:
    """Low-latency weights stay with their source. The others travel."""
    if not settings.low_latency:
        # Only a new routing in the ranked layout fills the unused places, which a backward pass multiplies by.
        zeroed = job.ids is None or settings.by_expert and torch.is_grad_enabled()
        shape = rows if settings.by_expert else (*rows, job.routing.num_slots)
        job.token_weights = weights.new_zeros(shape) if zeroed else weights.new_empty(shape)
    elif gradients.wanted(weights):
        job.weights = None
    else:
        job.kept_weights = weights.new_empty(weights.shape)


def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    return operators.outside_graph(function, *arguments) if is_compiling() else function(*arguments)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()
