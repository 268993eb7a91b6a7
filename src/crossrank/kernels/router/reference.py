"""The definitions. Logits are [tokens, E + num_shared]; weights (float32) and ids (int32) [tokens, k + num_shared]."""

import torch
from torch import Tensor

SMALLEST_SUM = 1e-30
LOWEST_LOGIT = -3e38


def renormalized(scores: Tensor, logits: Tensor) -> Tensor:
    """Scores so small that they lose bits are, by either scoring, in the proportion of their logits' exponentials."""
    total = scores.sum(-1, keepdim=True)
    by_logits = logits.clamp(LOWEST_LOGIT, -LOWEST_LOGIT).softmax(-1)
    return torch.where(total < SMALLEST_SUM, by_logits, scores / total.masked_fill(total < SMALLEST_SUM, 1.0))


def router_topk(
    logits: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, num_shared: int,
    num_groups: int, top_groups: int, scale: float, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    num_experts, top_k = logits.shape[1] - num_shared, ids.shape[1] - num_shared
    routed, shared = logits.float().split([num_experts, num_shared], 1)
    scores = routed.sigmoid() if sigmoid else routed.softmax(1)
    # Without a bias the logits give the scores' order, less the false ties of rounding. NaN ranks as -inf.
    keys = routed if bias is None else scores + bias.float()
    candidates = torch.arange(num_experts, device=ids.device).expand_as(keys)
    if num_groups > 1:
        keys = scores if bias is None else keys
        by_group = _without_nan(keys).unflatten(1, (num_groups, -1))
        kept = _best(by_group.topk(2).values.sum(-1), top_groups).sort().values
        candidates = candidates[0].view(num_groups, -1)[kept].flatten(1)
    chosen = candidates.gather(1, _best(keys.gather(1, candidates), top_k))
    picked = scores.gather(1, chosen)
    weights[:, :top_k] = (renormalized(picked, routed.gather(1, chosen)) if renormalize else picked) * scale
    weights[:, top_k:] = shared.sigmoid()
    ids[:, :top_k] = chosen
    ids[:, top_k:] = torch.arange(num_experts, num_experts + num_shared, device=ids.device)


def route(
    x: Tensor, gate: Tensor, logit_bias: Tensor | None, sigmoid: bool, renormalize: bool, bias: Tensor | None,
    num_shared: int, num_groups: int, top_groups: int, scale: float, invariant: bool, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    logits = x.float() @ gate.float().T + (0.0 if logit_bias is None else logit_bias.float())
    router_topk(logits, sigmoid, renormalize, bias, num_shared, num_groups, top_groups, scale, weights, ids)


def _without_nan(keys: Tensor) -> Tensor:
    return keys.masked_fill(keys.isnan(), -torch.inf)


def _best(keys: Tensor, count: int) -> Tensor:
    return _without_nan(keys).sort(descending=True, stable=True).indices[:, :count]
