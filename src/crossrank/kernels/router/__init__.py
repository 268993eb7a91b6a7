"""Choosing each token's experts."""

import math

import torch
from torch import Tensor

from crossrank.checks import check, check_choice, check_count, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.router import reference

_router_topk = kernel(reference.router_topk, "weights", "ids")
_route = kernel(reference.route, "weights", "ids")


def router_topk(
    logits: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    num_shared: int = 0,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The float32 weights and int32 ids [T, top_k] of the best experts, best first; ties go to the lower id.

    Scores are the "softmax" or "sigmoid" of logits [T, E]. A `bias` [E] is added to them for the choice only.
    With `num_shared`, that many further columns of logits belong to experts that every token uses: they follow in
    further slots, with ids from E on and the sigmoid of their logits as weights.

    `groups=(num_groups, top_groups)` cuts the experts into equal runs, and chooses only within the `top_groups` runs
    whose best two biased scores have the largest sums. `scale` multiplies the top_k weights, after `renormalize`.
    """
    width = check("logits", logits, (None, None))[1]
    weights, ids = _outputs(logits, width, top_k, scoring, bias, num_shared, out)
    choice = *checked_groups(groups, width - num_shared, top_k), _checked_scale(scale)
    if ids.numel():
        _router_topk(logits, scoring == "sigmoid", bool(renormalize), bias, num_shared, *choice, weights, ids)
    return weights, ids


def route(
    x: Tensor,
    gate: Tensor,
    top_k: int,
    *,
    scoring: str = "softmax",
    renormalize: bool = False,
    bias: Tensor | None = None,
    num_shared: int = 0,
    groups: tuple[int, int] | None = None,
    scale: float = 1.0,
    logit_bias: Tensor | None = None,
    invariant: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`router_topk` of the float32 logits x · gateᵀ + logit_bias, for x [T, H] and gate [E + num_shared, H]."""
    hidden = check("x", x, (None, None))[1]
    width = check("gate", gate, (None, hidden), (x.dtype,))[0]
    weights, ids = _outputs(x, width, top_k, scoring, bias, num_shared, out)
    choice = *checked_groups(groups, width - num_shared, top_k), _checked_scale(scale)
    if logit_bias is not None:
        check("logit_bias", logit_bias, (width,), (x.dtype,))
    if ids.numel():
        _route(
            x,
            gate,
            logit_bias,
            scoring == "sigmoid",
            bool(renormalize),
            bias,
            num_shared,
            *choice,
            bool(invariant),
            weights,
            ids,
        )
    return weights, ids


def checked_groups(groups: tuple[int, int] | None, num_experts: int, top_k: int) -> tuple[int, int]:
    """(1, 1) where no expert is left out."""
    if groups is None:
        return 1, 1
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise TypeError(f"groups must be a pair (num_groups, top_groups), not {groups!r}")
    num_groups, top_groups = groups
    check_count("num_groups", num_groups, 1)
    check_count("top_groups", top_groups, 1)
    if top_groups > num_groups:
        raise ValueError(f"top_groups is {top_groups}, but there are only {num_groups} groups")
    if num_experts % num_groups or num_experts < 2 * num_groups:
        raise ValueError(f"{num_experts} experts don't make {num_groups} equal groups of two or more")
    if top_k > (num_kept := num_experts // num_groups * top_groups):
        raise ValueError(f"top_k is {top_k}, but the best {top_groups} groups hold only {num_kept} experts")
    return (num_groups, top_groups) if top_groups < num_groups else (1, 1)


def _checked_scale(scale: float) -> float:
    if not isinstance(scale, int | float):
        raise TypeError(f"scale must be a number, not {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)


def _outputs(
    rows: Tensor,
    width: int,
    top_k: int,
    scoring: str,
    bias: Tensor | None,
    num_shared: int,
    out: tuple[Tensor, Tensor] | None,
) -> tuple[Tensor, Tensor]:
    check_choice("scoring", scoring, ("softmax", "sigmoid"))
    check_count("top_k", top_k, 1)
    check_count("num_shared", num_shared, 0)
    if top_k > width - num_shared:
        raise ValueError(f"top_k is {top_k}, but there are only {width - num_shared} experts to choose from")
    if bias is not None:
        check("bias", bias, (width - num_shared,))
    weights, ids = (None, None) if out is None else out
    shape = rows.shape[0], top_k + num_shared
    return output(weights, rows, shape, torch.float32, "out[0]"), output(ids, rows, shape, torch.int32, "out[1]")
