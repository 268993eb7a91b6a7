"""The definitions: attention with one KV head, whose value is the first part of its key."""

import torch
from torch import Tensor

from crossrank.kernels.attention.reference import paged_prefill
from crossrank.kernels.rotary.reference import normed, rotated


def latent_decode(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float, out: Tensor, lse: Tensor | None,
    invariant: bool = False,
) -> None:  # fmt: skip
    latent_prefill(q, cache, page_table, lengths, torch.arange(len(q) + 1), scale, out, lse)


def latent_prefill(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, starts: Tensor, scale: float, out: Tensor,
    lse: Tensor | None, invariant: bool = False,
) -> None:  # fmt: skip
    keys = cache[:, :, None]
    paged_prefill(q, keys, keys[..., : out.shape[2]], page_table, lengths, starts, scale, None, out, lse, 0, None)


def latent_rotary_and_cache(
    positions: Tensor, q: Tensor, kv: Tensor, cos_sin: Tensor, cache: Tensor, slots: Tensor, weight: Tensor,
    eps: float, neox: bool, out: Tensor,
) -> None:  # fmt: skip
    latent, key = kv.float()[:, None].split([len(weight), q.shape[2]], -1)
    rows = torch.cat([normed(latent, weight, eps, 0.0), rotated(key, cos_sin[positions], neox)], -1)[:, 0]
    kept = slots[slots >= 0]
    cache[kept // cache.shape[1], kept % cache.shape[1]] = rows[slots >= 0].to(cache.dtype)
    out.copy_(rotated(q.float(), cos_sin[positions], neox))
