"""Latent attention (DeepSeek's MLA) in its absorbed form, over a paged cache [pages, page size, L + R].

A token's row is its latent of L and then its rotary key of R. For every head the whole row is the key, and the latent
the value. Pages, lengths and their errors are as in `kernels.attention`.
"""

import torch
from torch import Tensor

from crossrank.checks import FLOATS, INTEGERS, as_int32, check, check_count, check_writable, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.latent import reference

MAX_LATENT_SIZE, MAX_ROTARY_SIZE = 512, 64

_latent_decode = kernel(reference.latent_decode, "out", "lse")
_latent_prefill = kernel(reference.latent_prefill, "out", "lse")
_latent_rotary_and_cache = kernel(reference.latent_rotary_and_cache, "cache", "out")


def latent_decode(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    latent_size: int,
    scale: float,
    invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention of one token a sequence: q [B, heads, L + R] gives each head's weighted sum of latents, [B, heads, L].

    `scale` has no default, since a model's follows from its heads' size before absorption. `invariant` and `lse` are
    `paged_decode`'s.
    """
    out = _check_call(q, cache, page_table, lengths, latent_size, out, lse)
    check("lengths", lengths, (len(q),), INTEGERS)
    if out.numel():
        table = as_int32(page_table).contiguous()
        _latent_decode(q, cache, table, as_int32(lengths), float(scale), out, lse, bool(invariant))
    return out


def latent_prefill(
    q: Tensor,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    *,
    latent_size: int,
    scale: float,
    invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [T, heads, L + R], with rows as in `paged_prefill` and the options of `latent_decode`."""
    out = _check_call(q, cache, page_table, lengths, latent_size, out, lse)
    check("starts", starts, (len(lengths) + 1,), INTEGERS)
    if out.numel() and len(lengths):
        table = as_int32(page_table).contiguous()
        _latent_prefill(q, cache, table, as_int32(lengths), as_int32(starts), float(scale), out, lse, bool(invariant))
    return out


def latent_rotary_and_cache(
    positions: Tensor,
    q: Tensor,
    kv: Tensor,
    cos_sin: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    weight: Tensor,
    eps: float = 1e-6,
    neox: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """Put kv [T, L + R] in its locations, with the latent normed by `weight` [L] and the key rotated.

    Returns the queries' rotary parts, q [T, heads, R], rotated. The rest is as in `rotary_and_cache`.
    """
    shape = num_tokens, _, size = check("q", q, (None, None, None))
    width = check("weight", weight, (None,))[0] + size
    if size % 2:
        raise ValueError(f"a rotary key's size must be even, not {size}")
    _check_cache(check_writable("cache", cache, (None, None, width), FLOATS), q, width - size)
    check("kv", kv, (num_tokens, width), (q.dtype,))
    check("cos_sin", cos_sin, (None, size))
    check("positions", positions, (num_tokens,), INTEGERS)
    check("slots", slots, (num_tokens,), INTEGERS)
    out = output(out, q, shape, q.dtype)
    if num_tokens:
        _latent_rotary_and_cache(
            positions.long(), q, kv, cos_sin, cache, slots.long(), weight, float(eps), bool(neox), out
        )
    return out


def _check_call(
    q: Tensor, cache: Tensor, page_table: Tensor, lengths: Tensor, latent_size: int, out: Tensor | None,
    lse: Tensor | None,
) -> Tensor:  # fmt: skip
    num_tokens, num_heads, width = check("q", q, (None, None, None))
    check("cache", cache, (None, None, width))
    _check_cache(cache, q, latent_size)
    check("page_table", page_table, (check("lengths", lengths, (None,), INTEGERS)[0], None), INTEGERS)
    if lse is not None:
        output(lse, q, (num_tokens, num_heads), torch.float32, "lse")
    return output(out, q, (num_tokens, num_heads, latent_size), q.dtype)


def _check_cache(cache: Tensor, q: Tensor, latent_size: int) -> None:
    if cache.dtype != q.dtype:
        raise TypeError(f"cache must be {q.dtype}, not {cache.dtype}")
    if not cache.shape[1]:
        raise ValueError(f"a page of the cache can't be empty, but cache has shape {list(cache.shape)}")
    check_count("latent_size", latent_size, 1)
    check_sizes(latent_size, cache.shape[2] - latent_size)


def check_sizes(latent_size: int, rotary_size: int) -> None:
    if latent_size > MAX_LATENT_SIZE or not 0 < rotary_size <= MAX_ROTARY_SIZE:
        raise ValueError(
            f"latent attention takes a latent of at most {MAX_LATENT_SIZE} and a rotary key of 1 to {MAX_ROTARY_SIZE}, "
            f"not {latent_size} and {rotary_size}"
        )
