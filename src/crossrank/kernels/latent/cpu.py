"""Latent attention on the CPU: the kernels of paged attention and of the rotary embedding, on views of the cache."""

from torch import Tensor

from crossrank.kernels.attention.cpu import paged_decode, paged_prefill
from crossrank.kernels.cache.cpu import check_locations
from crossrank.kernels.cpu.rows import check_indices
from crossrank.kernels.rotary.cpu import norm_and_rotate


def latent_decode(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, scale: float, out: Tensor, lse: Tensor | None,
    invariant: bool = False,
) -> None:  # fmt: skip
    keys, values = cache[:, :, None], cache[:, :, None, : out.shape[2]]
    paged_decode(q, keys, values, page_table, lengths, scale, None, out, lse, 0, None, invariant)


def latent_prefill(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, starts: Tensor, scale: float, out: Tensor,
    lse: Tensor | None, invariant: bool = False,
) -> None:  # fmt: skip
    keys, values = cache[:, :, None], cache[:, :, None, : out.shape[2]]
    paged_prefill(q, keys, values, page_table, lengths, starts, scale, None, out, lse, 0, None, invariant)


def latent_rotary_and_cache(
    positions: Tensor, q: Tensor, kv: Tensor, cos_sin: Tensor, cache: Tensor, locations: Tensor, weight: Tensor,
    eps: float, neox: bool, out: Tensor,
) -> None:  # fmt: skip
    check_indices("positions", positions, cos_sin.shape[0])
    check_locations(locations, cache)
    sizes = [len(weight), q.shape[2]]
    (latent, key), (latents, keys) = kv[:, None].split(sizes, -1), cache[:, :, None].split(sizes, -1)
    norm_and_rotate(positions, q, cos_sin, neox, None, 0.0, 0.0, out)
    norm_and_rotate(positions, latent, cos_sin[:, :0], neox, weight, eps, 0.0, latents, locations)
    norm_and_rotate(positions, key, cos_sin, neox, None, 0.0, 0.0, keys, locations)
