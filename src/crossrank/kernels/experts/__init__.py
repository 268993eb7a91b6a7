"""The expert layer as a whole."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check, check_count, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.experts import reference
from crossrank.kernels.gating import Activation, gating_of
from crossrank.kernels.weight import Weight, check_weight, operand

_routed_experts = kernel(reference.routed_experts, "out")
_gather_weights = kernel(reference.gather_weights, "out")


def routed_experts(
    x: Tensor,
    w13: Tensor | Weight,
    w2: Tensor | Weight,
    ids: Tensor,
    weights: Tensor,
    *,
    first_expert: int = 0,
    out: Tensor | None = None,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: Activation | None = None,
    invariant: bool = False,
) -> Tensor:
    """For each token of x [T, H], the weighted sum of its experts' SwiGLU layers.

    w13 [E, 2I, H] holds each expert's gate rows, then its up rows; w2 is [E, H, I]. ids and float32 weights are [T, k].
    These are experts `first_expert` to `first_expert + E - 1`; a slot with any other id, such as -1, is skipped.
    The biases are [E, 2I] and [E, H], and an `activation` sets SwiGLU's alpha, limit and up_offset.
    If `invariant`, the result has the bits of two such grouped products and `combine_rows`, whatever the other tokens.
    """
    shape, dtype = check("x", x, (None, None)), x.dtype
    num_experts, hidden, width = check_weight("w2", w2, (None, shape[1], None), (dtype,))
    check_weight("w13", w13, (num_experts, 2 * width, hidden), (dtype,))
    if up_bias is not None:
        check("up_bias", up_bias, (num_experts, 2 * width), (dtype,))
    if down_bias is not None:
        check("down_bias", down_bias, (num_experts, hidden), (dtype,))
    gating = gating_of(activation)
    slots = check("ids", ids, (shape[0], None), INTEGERS)
    check("weights", weights, slots, (torch.float32,))
    check_count("first_expert", first_expert, 0)
    out = output(out, x, shape, dtype)
    if not (ids.numel() and num_experts and hidden and (width or down_bias is not None)):
        return out.zero_()
    _routed_experts(
        x,
        operand(w13),
        operand(w2),
        as_int32(ids),
        weights,
        first_expert,
        up_bias,
        down_bias,
        gating,
        bool(invariant),
        out,
    )
    return out


def gather_weights(weight: Tensor, ids: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy [n, N, K] of the experts `ids` [n] of weight [E, N, K]. An id outside them, such as -1, gives zeros."""
    shape = check("weight", weight, (None, None, None))
    count = check("ids", ids, (None,), INTEGERS)[0]
    out = output(out, weight, (count, shape[1], shape[2]), weight.dtype)
    if out.numel():
        _gather_weights(weight, as_int32(ids), out)
    return out
