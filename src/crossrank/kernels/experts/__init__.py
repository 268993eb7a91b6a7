"""The expert layer as a whole."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check, check_count, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.experts import reference

_routed_experts = kernel(reference.routed_experts, "out")
_gather_weights = kernel(reference.gather_weights, "out")


def routed_experts(
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    ids: Tensor,
    weights: Tensor,
    *,
    first_expert: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """For each token of x [T, H], the weighted sum of its experts' SwiGLU layers.

    w13 [E, 2I, H] holds each expert's gate rows, then its up rows; w2 is [E, H, I]. ids and float32 weights are [T, k].
    These are experts `first_expert` to `first_expert + E - 1`; a slot with any other id, such as -1, is skipped.
    """
    shape, dtype = check("x", x, (None, None)), x.dtype
    num_experts, hidden, width = check("w2", w2, (None, shape[1], None), (dtype,))
    check("w13", w13, (num_experts, 2 * width, hidden), (dtype,))
    slots = check("ids", ids, (shape[0], None), INTEGERS)
    check("weights", weights, slots, (torch.float32,))
    check_count("first_expert", first_expert, 0)
    out = output(out, x, shape, dtype)
    if not (ids.numel() and w2.numel()):
        return out.zero_()
    _routed_experts(x, w13, w2, as_int32(ids), weights, first_expert, out)
    return out


def gather_weights(weight: Tensor, ids: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy [n, N, K] of the experts `ids` [n] of weight [E, N, K]. An id outside them, such as -1, gives zeros."""
    shape = check("weight", weight, (None, None, None))
    count = check("ids", ids, (None,), INTEGERS)[0]
    out = output(out, weight, (count, shape[1], shape[2]), weight.dtype)
    if out.numel():
        _gather_weights(weight, as_int32(ids), out)
    return out
