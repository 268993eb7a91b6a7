"""An expert layer's steps, each with its backward pass on the kernels. Their arguments have been checked."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from crossrank.checks import check_memory
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.mlp import reference
from crossrank.kernels.permute import combine_rows, expand_rows

_expert_product = kernel(reference.expert_product, "out")
_expert_outer = kernel(reference.expert_outer, "out")
_activate = kernel(reference.activate, "out")
_combine_gradients = kernel(reference.combine_gradients, "rows_grad", "weights_grad")


class Product(torch.autograd.Function):
    """Each row times its expert's weight [E, N, K], which is read where it lies if either of N and K has stride 1.

    With `slot_to_row`, x is in token order. Rows of no expert hold anything, unless they are `zeroed`.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, row_to_slot: Tensor,
        slot_to_row: Tensor | None, zeroed: bool,
    ) -> Tensor:  # fmt: skip
        ctx.save_for_backward(x, weight, bias, sizes, row_to_slot, slot_to_row)
        ctx.zeroed = zeroed
        out = _new(x, (len(row_to_slot), weight.shape[1]), zeroed)
        if slot_to_row is None:
            return _multiply(x, weight, bias, sizes, None, 1, out)
        return _multiply(x, weight, bias, sizes, row_to_slot, slot_to_row.shape[1], out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, bias, sizes, row_to_slot, slot_to_row = _still_there(grad, ctx.saved_tensors)
        x_grad = weight_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _multiply(grad, weight.mT, None, sizes, None, 1, _new(x, (len(grad), x.shape[1]), ctx.zeroed))
            if slot_to_row is not None:
                x_grad = combine_rows(x_grad, slot_to_row, x.new_ones(slot_to_row.shape, dtype=torch.float32))
        if ctx.needs_input_grad[1]:
            rows = x if slot_to_row is None else expand_rows(x, row_to_slot, max(slot_to_row.shape[1], 1))
            # In the weight's own layout, so that autograd keeps it without a copy.
            weight_grad = _outer(rows, grad, sizes).mT if _is_transposed(weight) else _outer(grad, rows, sizes)
        if bias is not None and ctx.needs_input_grad[2]:
            bias_grad = _outer(grad.new_ones(len(grad), 1), grad, sizes, bias.dtype)[:, 0]
        return x_grad, weight_grad, bias_grad, None, None, None, None


class Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, arguments: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.arguments = arguments
        out = x.new_empty(len(x), x.shape[1] if arguments[1] == "none" else x.shape[1] // 2)
        if out.numel():
            _activate(x, None, *arguments, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = _still_there(grad, ctx.saved_tensors)
        out = x.new_empty(x.shape)
        if out.numel():
            _activate(x, grad, *ctx.arguments, out)
        return out, None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, slot_to_row: Tensor, zeroed: bool) -> Tensor:
        ctx.save_for_backward(rows, weights, slot_to_row)
        ctx.zeroed = zeroed
        if not rows.numel():
            return rows.new_zeros(len(weights), rows.shape[1])
        return combine_rows(rows, slot_to_row, weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, weights, slot_to_row = _still_there(grad, ctx.saved_tensors)
        rows_grad, weights_grad = _new(rows, rows.shape, ctx.zeroed), _new(weights, weights.shape, not rows.numel())
        if rows.numel():
            _combine_gradients(grad, rows, slot_to_row, weights, rows_grad, weights_grad)
        return rows_grad, weights_grad, None, None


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


def _multiply(
    x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, row_to_slot: Tensor | None, top_k: int, out: Tensor
) -> Tensor:
    if out.numel() and len(weight):
        transposed = _is_transposed(weight)
        _expert_product(x, weight.mT if transposed else weight, bias, sizes, row_to_slot, top_k, transposed, out)
    return out


def _outer(a: Tensor, b: Tensor, sizes: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    out = a.new_empty(len(sizes), a.shape[1], b.shape[1], dtype=dtype)
    if not (len(a) and out.numel()):
        return out.zero_()
    _expert_outer(a, b, sizes, out)
    return out
