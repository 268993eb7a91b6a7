"""Gated activations."""

from torch import Tensor

from crossrank.checks import check, check_choice, output, row_views
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.activation import reference

_act_and_mul = kernel(reference.act_and_mul, "out")


def act_and_mul(x: Tensor, activation: str = "silu", *, out: Tensor | None = None) -> Tensor:
    """The activation ("silu", "gelu" or "gelu_tanh") of the first half of x [..., 2I], times the second half."""
    shape = check("x", x, None)
    check_choice("activation", activation, ("silu", "gelu", "gelu_tanh"))
    if shape[-1] % 2:
        raise ValueError(f"x holds two halves, so its last size must be even, not {shape[-1]}")
    out = output(out, x, (*shape[:-1], shape[-1] // 2), x.dtype)
    for rows, out_rows in row_views(2, x, out):
        _act_and_mul(rows, activation, out_rows)
    return out
