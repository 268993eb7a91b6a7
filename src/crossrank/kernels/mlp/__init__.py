"""The expert layer in the forms that models give it, with gradients."""

from collections.abc import Callable

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, check
from crossrank.kernels.experts import routed_experts
from crossrank.kernels.gating import Activation as Activation
from crossrank.kernels.mlp import steps

_SWIGLU = Activation()


def expert_mlp(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | Callable[[Tensor], Tensor] = _SWIGLU,
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
    compact: bool = False,
) -> Tensor:
    """For each token of x [T, H], the weighted sum of its experts' two-layer networks. It is differentiable once.

    `up` is [E, N, H] and `down` [E, H, I]; weights that are stored transposed are passed as `.mT`, and aren't copied.
    ids and float32 weights are [T, k], and a slot whose id is no expert's is skipped. `activation` may also be any
    function from rows [n, N] to rows [n, I]. `finish(rows, their experts)` changes the rows [n, H] before the sum.
    `compact` waits for the device to count the slots in use, and then keeps no rows for the others.
    """
    (num_tokens, hidden), dtypes = check("x", x, (None, None)), (x.dtype,)
    num_experts, _, width = check("down", down, (None, hidden, None), dtypes)
    if isinstance(activation, Activation):
        height = check("up", up, (num_experts, width if activation.gate == "none" else 2 * width, hidden), dtypes)[1]
    elif callable(activation):
        height = check("up", up, (num_experts, None, hidden), dtypes)[1]
    else:
        raise TypeError(f"activation must be an Activation or a function, not {activation!r}")
    check("weights", weights, check("ids", ids, (num_tokens, None), INTEGERS), (torch.float32,))
    for name, bias, size in ("up_bias", up_bias, height), ("down_bias", down_bias, hidden):
        if bias is not None:
            check(name, bias, (num_experts, size))

    tracked = torch.is_grad_enabled() and True in [each.requires_grad for each in (x, up, down, weights)]
    if not tracked and up_bias is None and down_bias is None and finish is None:
        if isinstance(activation, Activation) and activation.is_swiglu and up.stride(2) == down.stride(2) == 1:
            return routed_experts(x, up, down, ids, weights)

    if isinstance(activation, Activation) and finish is None:
        order = steps.sort(ids, num_experts, x.itemsize, compact=compact, zeroed=False)
        return steps.Layer.apply(x, up, up_bias, down, down_bias, weights, order, activation.arguments)

    # The caller's functions see every row, and their parameters' gradients sum over all of them.
    order = steps.sort(ids, num_experts, x.itemsize, compact=compact, zeroed=not compact)
    rows = steps.Product.apply(x, up, up_bias, order, True)
    if isinstance(activation, Activation):
        rows = steps.Activate.apply(rows, activation.arguments)
    else:
        rows = _as_rows("activation", activation(rows), len(rows), width, x.dtype)
    rows = steps.Product.apply(rows, down, down_bias, order, False)
    if finish is not None:
        experts = ids.flatten()[order.row_to_slot].clamp(0, max(num_experts - 1, 0))
        rows = _as_rows("finish", finish(rows, experts), len(rows), hidden, x.dtype)
    return steps.Combine.apply(rows, weights, order)


def _as_rows(name: str, rows: Tensor, count: int, width: int, dtype: torch.dtype) -> Tensor:
    check(f"the result of {name}", rows, (count, width))
    return rows.to(dtype)
