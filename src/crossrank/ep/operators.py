"""A whole dispatch or combine as one step of a `torch.compile` graph. Each claims to write the group's `order`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.routing import Routing
from crossrank.ep.traffic import Traffic, by_handle
from crossrank.toolchain import torch_private
from crossrank.toolchain.operators import operator


def compiled_dispatch(traffic: Traffic, job: Dispatch) -> None:
    _dispatch(
        *_common(traffic, job.routing, job.limit),
        *(job.x, job.scales, job.ids, job.weights, job.quantize, job.round_scales),
        *(job.tokens, job.token_scales, job.token_weights, job.kept_weights),
    )


def compiled_combine(traffic: Traffic, job: Combine) -> None:
    tensors = job.y, job.out, job.weights, job.row_weights, job.values, job.out_values
    _combine(*_common(traffic, job.routing, job.limit), *tensors)


@torch_private.outside_dynamo
def outside_graph(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For calls that hold a lane, wait for the host or record gradients: they break a compiled graph."""
    return function(*args, **kwargs)


def _common(traffic: Traffic, routing: Routing, limit: int) -> tuple[Any, ...]:
    sizes = routing.num_sent, routing.num_slots, routing.max_entries, routing.capacity
    return traffic.group.internals.order, traffic.handle, routing.table, *sizes, limit


def _ep_dispatch(
    order: Tensor, handle: int, table: Tensor, num_sent: int, num_slots: int, max_entries: int,
    capacity: int, limit: int,
    x: Tensor, scales: Tensor | None, ids: Tensor | None, weights: Tensor | None, quantize: bool, round_scales: bool,
    tokens: Tensor, token_scales: Tensor | None, token_weights: Tensor | None, kept_weights: Tensor | None,
) -> None:  # fmt: skip
    traffic = by_handle[handle]
    routing = Routing(traffic.settings, num_sent, num_slots, max_entries, table.device, table)
    routing.capacity = capacity
    outputs = tokens, token_scales, token_weights, kept_weights
    job = Dispatch(routing, x, scales, ids, weights, quantize, round_scales, limit, *outputs)
    traffic.dispatch_whole(job)


def _ep_combine(
    order: Tensor, handle: int, table: Tensor, num_sent: int, num_slots: int, max_entries: int,
    capacity: int, limit: int,
    y: Tensor, out: Tensor, weights: Tensor | None, row_weights: Tensor | None,
    values: Tensor | None, out_values: Tensor | None,
) -> None:  # fmt: skip
    traffic = by_handle[handle]
    routing = Routing(traffic.settings, num_sent, num_slots, max_entries, table.device, table)
    routing.capacity = capacity
    job = Combine(routing, y, out, weights, row_weights, values, out_values, limit)
    traffic.combine_whole(job)


_dispatch = operator(_ep_dispatch, ("order", "table", "tokens", "token_scales", "token_weights", "kept_weights"))
_combine = operator(_ep_combine, ("order", "out", "out_values"))
