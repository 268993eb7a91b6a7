"""The definitions of an expert layer's steps. Rows are in expert order, `sizes[e]` for expert e; indices are int32."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


def plan_products(sizes: Tensor, num_rows: int, itemsize: int, plan: Tensor) -> None:
    """An implementation may note in `plan`, of `plan_size` words, how it will share out all products of these rows."""


def plan_size(num_rows: int, num_experts: int) -> int:
    return 1 + 3 * (num_rows // 16 + num_experts)


def expert_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, plan: Tensor, row_to_slot: Tensor | None,
    top_k: int, transposed: bool, out: Tensor,
) -> None:  # fmt: skip
    """weight is [E, N, K], or [E, K, N] if `transposed`. With `row_to_slot`, row r is x[row_to_slot[r] // top_k]."""
    for expert, rows in _runs(sizes):
        inputs = x[rows] if row_to_slot is None else x[row_to_slot[rows] // top_k]
        product = inputs.float() @ (weight[expert] if transposed else weight[expert].T).float()
        out[rows] = product if bias is None else product + bias[expert]


def expert_outer(a: Tensor, b: Tensor, sizes: Tensor, out: Tensor) -> None:
    """out[e] is aᵀ · b over expert e's rows: a weight's gradient."""
    for expert, rows in _runs(sizes):
        out[expert] = a[rows].float().T @ b[rows].float()


def activated(
    x: Tensor, function: str, gate: str, alpha: float, limit: float, clamp_after: bool, up_offset: float
) -> Tensor:
    """An `Activation`, in differentiable operations."""
    first, up = (x, None) if gate == "none" else x.chunk(2, -1) if gate == "halves" else (x[..., ::2], x[..., 1::2])
    first = first if clamp_after else first.clamp(max=limit)
    first = FUNCTIONS[function](first * alpha) / alpha if alpha else first / 2
    first = first.clamp(max=limit) if clamp_after else first
    return first if up is None else first * (up.clamp(-limit, limit) + up_offset)


def activate(
    x: Tensor, grad: Tensor | None, function: str, gate: str, alpha: float, limit: float, clamp_after: bool,
    up_offset: float, out: Tensor,
) -> None:  # fmt: skip
    """The activation of x or, given the gradient of that, x's gradient."""
    with torch.enable_grad():
        x = x.detach().float().requires_grad_()
        y = activated(x, function, gate, alpha, limit, clamp_after, up_offset)
    out.copy_(y.detach() if grad is None else torch.autograd.grad(y, x, grad.float())[0])


def combine_gradients(
    grad: Tensor, rows: Tensor, slot_to_row: Tensor, weights: Tensor, rows_grad: Tensor, weights_grad: Tensor
) -> None:
    """Those of `combine_rows`, where no two slots share a row. A row of no slot isn't written."""
    used = (slot_to_row >= 0) & (slot_to_row < len(rows))
    spread, chosen = grad.float()[torch.where(used)[0]], slot_to_row[used]
    rows_grad[chosen] = (spread * weights[used][:, None]).to(rows.dtype)
    weights_grad.zero_()[used] = (spread * rows[chosen]).sum(1)


def _runs(sizes: Tensor) -> Iterator[tuple[int, slice]]:
    ends = sizes.cumsum(0).tolist()
    return enumerate(map(slice, [0, *ends], ends))
