"""Autograd. The gradient of a dispatch is a combine, and that of a combine is a cached dispatch.

Each Function is applied after its exchange, to results that exist already. Backward passes are collective.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.routing import Routing
from crossrank.ep.traffic import Traffic


def wanted(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and True in [getattr(tensor, "requires_grad", False) for tensor in tensors]


class OfDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor | None, traffic: Traffic, job: Dispatch) -> Any:
        ctx.traffic, ctx.routing, ctx.limit = traffic, job.routing, job.limit
        return job.tokens, job.token_weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tokens: Tensor, weights: Tensor | None) -> Any:
        rows, values = tokens if ctx.needs_input_grad[0] else None, weights if ctx.needs_input_grad[1] else None
        return *_plain_combine(ctx.traffic, ctx.routing, ctx.limit, rows, values), None, None


class OfCombine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor, weights: Tensor | None, values: Tensor | None, traffic: Traffic, job: Combine
    ) -> Any:
        """`weights` are those that combine applied: [B, K] in low-latency mode, else one for each packed row."""
        ctx.traffic, ctx.routing, ctx.limit, ctx.shape = traffic, job.routing, job.limit, y.shape
        ctx.save_for_backward(y if ctx.needs_input_grad[1] else None, weights)
        return job.out, job.out_values

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, out: Tensor, out_values: Tensor | None) -> Any:
        traffic, routing, (y, weights) = ctx.traffic, ctx.routing, ctx.saved_tensors
        low_latency = traffic.settings.low_latency
        rows, values = _cached_dispatch(
            traffic, routing, ctx.limit, ctx.shape, out, weights if low_latency else out_values
        )
        if weights is None:
            return rows, None, values, None, None
        if low_latency:
            weights, values = values, None
        products = None if y is None else (rows.float() * y.float()).sum(-1)
        if low_latency and products is not None:
            products = _plain_combine(traffic, routing, ctx.limit, None, products)[1]
        # Rows that hold no token have zeros for gradients, and zeros for weights.
        return (rows * weights[..., None]).to(rows.dtype), products, values, None, None


def _plain_combine(
    traffic: Traffic, routing: Routing, limit: int, rows: Tensor | None, values: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    job = Combine(routing, None, None, None, None, None, None, limit)
    if rows is not None:
        job.y, job.out = rows.contiguous(), rows.new_empty(routing.num_sent, traffic.settings.hidden)
    if values is not None:
        job.values, job.out_values = values.contiguous(), values.new_empty(routing.num_sent, routing.num_slots)
    traffic.combine_whole(job)
    return job.out, job.out_values


def _cached_dispatch(
    traffic: Traffic, routing: Routing, limit: int, shape: torch.Size, x: Tensor, values: Tensor | None
) -> tuple[Any, Any]:
    job = Dispatch(routing, x.contiguous(), None, None, None, False, False, limit, x.new_zeros(shape))
    if values is not None:
        slots = () if traffic.settings.by_expert else (routing.num_slots,)
        job.weights, job.token_weights = values.contiguous(), values.new_zeros(*shape[:-1], *slots)
    traffic.dispatch_whole(job)
    return job.tokens, job.token_weights
