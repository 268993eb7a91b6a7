"""The definitions. Norm and rotation are done in float32 and rounded once."""

import torch
from torch import Tensor

from crossrank.kernels.cache.reference import cache_write


def rotary_embedding(positions: Tensor, q: Tensor, k: Tensor, cos_sin: Tensor, neox: bool) -> None:
    for x in (q, k):
        x.copy_(rotated(x.float(), cos_sin[positions], neox))


def rotary_and_cache(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    offset: float,
    neox: bool,
) -> None:
    q.copy_(rotated(normed(q.float(), q_weight, eps, offset), cos_sin[positions], neox))
    keys = rotated(normed(k.float(), k_weight, eps, offset), cos_sin[positions], neox)
    cache_write(keys.to(k.dtype), v, k_cache, v_cache, slots)


def normed(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    if weight is None:
        return x
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (weight.float() + offset)


def rotated(x: Tensor, rows: Tensor, neox: bool) -> Tensor:
    width = rows.shape[1]
    cos, sin = rows.float()[:, None].chunk(2, -1)
    first = slice(0, width // 2) if neox else slice(0, width, 2)
    second = slice(width // 2, width) if neox else slice(1, width, 2)
    result = x.clone()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., second] * cos + x[..., first] * sin
    return result
