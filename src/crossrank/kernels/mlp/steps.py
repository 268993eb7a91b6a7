"""An expert layer's steps, each with its backward pass on the kernels. Their arguments have been checked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossrank.checks import check_memory
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.mlp import reference
from crossrank.kernels.permute import expand_rows, expert_index, unchecked_combine_rows

_plan_products = kernel(reference.plan_products, "plan")
_expert_product = kernel(reference.expert_product, "out")
_expert_outer = kernel(reference.expert_outer, "out")
_activate = kernel(reference.activate, "out")
_combine_gradients = kernel(reference.combine_gradients, "rows_grad", "weights_grad")


class Order(NamedTuple):
    """A batch's slots, sorted by expert. Rows of no expert hold anything, unless they are `zeroed`."""

    slot_to_row: Tensor
    row_to_slot: Tensor
    sizes: Tensor
    plan: Tensor
    zeroed: bool


def sort(ids: Tensor, num_experts: int, itemsize: int, *, compact: bool, zeroed: bool) -> Order:
    slot_to_row, row_to_slot, sizes = expert_index(ids if num_experts else torch.full_like(ids, -1), num_experts or 1)
    sizes = sizes if num_experts else sizes[:0]
    if compact:
        row_to_slot = row_to_slot[: int(sizes.sum())]
    plan = sizes.new_empty(reference.plan_size(num_rows := row_to_slot.shape[0], num_experts))
    if num_rows and num_experts:
        _plan_products(sizes, num_rows, itemsize, plan)
    return Order(slot_to_row, row_to_slot, sizes, plan, zeroed)


class Layer(torch.autograd.Function):
    """All the steps below as one, which takes the host less time. It is for a layer with none of the caller's code."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, up_bias: Tensor | None, down: Tensor, down_bias: Tensor | None,
        weights: Tensor, order: Order, arguments: tuple[Any, ...],
    ) -> Tensor:  # fmt: skip
        wide = _product(x, up, up_bias, order, gathers=True)
        inner = _activated(wide, arguments)
        rows = _product(inner, down, down_bias, order, gathers=False)
        _save(ctx, order, x, up, up_bias, down, down_bias, weights, wide, inner, rows)
        ctx.arguments = arguments
        return _combined(rows, weights, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        order, (x, up, up_bias, down, down_bias, weights, wide, inner, rows) = _saved(ctx, grad)
        needs, first = ctx.needs_input_grad, (None, None, None)
        grad, weights_grad = _gradients_of_combined(grad, rows, weights, order)
        goes_on = needs[0] or needs[1] or needs[2]
        grad, *second = _gradients_of_product(grad, inner, down, down_bias, order, False, (goes_on, *needs[3:5]))
        if goes_on:
            grad = _gradient_of_activated(grad, wide, ctx.arguments)
            first = _gradients_of_product(grad, x, up, up_bias, order, True, needs)
        return *first, *second, weights_grad, None, None


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, order: Order, gathers: bool) -> Tensor:
        _save(ctx, order, x, weight, bias)
        ctx.gathers = gathers
        return _product(x, weight, bias, order, gathers)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        order, (x, weight, bias) = _saved(ctx, grad)
        return *_gradients_of_product(grad, x, weight, bias, order, ctx.gathers, ctx.needs_input_grad), None, None


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.arguments = arguments
        return _activated(x, arguments)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = _still_there(grad, ctx.saved_tensors)
        return _gradient_of_activated(grad, x, ctx.arguments), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, order: Order) -> Tensor:
        _save(ctx, order, rows, weights)
        return _combined(rows, weights, order)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        order, (rows, weights) = _saved(ctx, grad)
        return *_gradients_of_combined(grad, rows, weights, order), None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, order: Order, gathers: bool) -> Tensor:
    """Each row times its expert's weight [E, N, K], which is read where it lies if either of N and K has stride 1.

    If it `gathers`, x is in token order.
    """
    out = _new(x, (order.row_to_slot.shape[0], weight.shape[1]), order.zeroed)
    if out.numel() and weight.shape[0]:
        transposed = _is_transposed(weight)
        rows = (order.row_to_slot, order.slot_to_row.shape[1]) if gathers else (None, 1)
        _expert_product(x, weight.mT if transposed else weight, bias, order.sizes, order.plan, *rows, transposed, out)
    return out


def _gradients_of_product(
    grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, order: Order, gathers: bool, needs: Sequence[bool]
) -> Any:
    slot_to_row, row_to_slot, sizes = order[:3]
    x_grad = weight_grad = bias_grad = None
    if needs[0]:
        x_grad = _product(grad, weight.mT, None, order, gathers=False)
        if gathers:
            x_grad = _combined(x_grad, x.new_ones(slot_to_row.shape, dtype=torch.float32), order)
    if needs[1]:
        rows = expand_rows(x, row_to_slot, max(slot_to_row.shape[1], 1)) if gathers else x
        # In the weight's own layout, so that autograd keeps it without a copy.
        weight_grad = _outer(rows, grad, sizes).mT if _is_transposed(weight) else _outer(grad, rows, sizes)
    if bias is not None and needs[2]:
        bias_grad = _outer(grad.new_ones(len(grad), 1), grad, sizes, bias.dtype)[:, 0]
    return x_grad, weight_grad, bias_grad


def _activated(x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    out = x.new_empty(x.shape[0], x.shape[1] if arguments[1] == "none" else x.shape[1] // 2)
    if out.numel():
        _activate(x, None, *arguments, out)
    return out


def _gradient_of_activated(grad: Tensor, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
    out = x.new_empty(x.shape)
    if out.numel():
        _activate(x, grad, *arguments, out)
    return out


def _combined(rows: Tensor, weights: Tensor, order: Order) -> Tensor:
    out = _new(rows, (weights.shape[0], rows.shape[1]), not rows.numel())
    if rows.numel():
        unchecked_combine_rows(rows, order.slot_to_row, weights, out)
    return out


def _gradients_of_combined(grad: Tensor, rows: Tensor, weights: Tensor, order: Order) -> tuple[Tensor, Tensor]:
    rows_grad, weights_grad = _new(rows, rows.shape, order.zeroed), _new(weights, weights.shape, not rows.numel())
    if rows.numel():
        _combine_gradients(grad, rows, order.slot_to_row, weights, rows_grad, weights_grad)
    return rows_grad, weights_grad


def _save(ctx: Any, order: Order, *tensors: Tensor | None) -> None:
    ctx.save_for_backward(*order[:-1], *tensors)
    ctx.zeroed = order.zeroed


def _saved(ctx: Any, grad: Tensor) -> tuple[Order, tuple[Any, ...]]:
    slot_to_row, row_to_slot, sizes, plan, *tensors = ctx.saved_tensors
    return Order(slot_to_row, row_to_slot, sizes, plan, ctx.zeroed), _still_there(grad, tuple(tensors))


def _still_there(grad: Tensor, saved: tuple[Any, ...]) -> tuple[Any, ...]:
    """FSDP and offloading free a weight's storage between the passes, and should have brought it back."""
    for tensor in grad, *saved:
        if tensor is not None:
            check_memory("a tensor of the experts' backward pass", tensor)
    return saved


def _new(like: Tensor, shape: tuple[int, ...], zeroed: bool) -> Tensor:
    return like.new_zeros(shape) if zeroed else like.new_empty(shape)


def _is_transposed(weight: Tensor) -> bool:
    return weight.stride(2) != 1 and weight.stride(1) == 1


def _outer(a: Tensor, b: Tensor, sizes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out = a.new_empty(len(sizes), a.shape[1], b.shape[1], dtype=dtype)
    if not (len(a) and out.numel()):
        return out.zero_()
    _expert_outer(a, b, sizes, out)
    return out
