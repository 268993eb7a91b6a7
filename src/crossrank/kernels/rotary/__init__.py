"""Rotary position embedding. A row of `cos_sin` is R/2 cosines, then R/2 sines, for the first R dimensions of a head.

With `neox`, dimension i pairs with i + R/2; otherwise 2i pairs with 2i + 1. A position that `cos_sin` doesn't have is a
ValueError on the CPU, and gives NaN in the rotated dimensions on CUDA.
"""

from torch import Tensor

from crossrank.checks import FLOATS, INTEGERS, check, check_writable
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.cache import check_write
from crossrank.kernels.rotary import reference

_rotary_embedding = kernel(reference.rotary_embedding, "q", "k")
_rotary_and_cache = kernel(reference.rotary_and_cache, "q", "k_cache", "v_cache")


def rotary_embedding(
    positions: Tensor, q: Tensor, k: Tensor, cos_sin: Tensor, *, neox: bool = True
) -> tuple[Tensor, Tensor]:
    """Rotate q [T, heads, D] and k [T, KV heads, D] in place, by positions [T], and return them."""
    num_tokens, _, size = _check_queries(positions, q, cos_sin)
    check_writable("k", k, (num_tokens, None, size), (q.dtype,))
    if q.numel() or k.numel():
        _rotary_embedding(positions.long(), q, k, cos_sin, bool(neox))
    return q, k


def rotary_and_cache(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    neox: bool = True,
) -> Tensor:
    """`rms_norm` of each head where a weight [D] is given, `rotary_embedding` and `cache_write`, in one pass.

    q changes in place and is returned. k and v are only read: the rotated keys go to the cache.
    """
    num_tokens, _, size = _check_queries(positions, q, cos_sin)
    check("k", k, (num_tokens, None, size), (q.dtype,))
    check_write(k, v, k_cache, v_cache, slots)
    if q_weight is not None:
        check("q_weight", q_weight, (size,))
    if k_weight is not None:
        check("k_weight", k_weight, (size,))
    if num_tokens:
        _rotary_and_cache(
            positions.long(), q, k, v, cos_sin, k_cache, v_cache, slots.long(),
            q_weight, k_weight, float(eps), float(offset), bool(neox),
        )  # fmt: skip
    return q


def _check_queries(positions: Tensor, q: Tensor, cos_sin: Tensor) -> tuple[int, ...]:
    shape = check_writable("q", q, (None, None, None), FLOATS).shape
    check("positions", positions, (shape[0],), INTEGERS)
    width = check("cos_sin", cos_sin, (None, None))[1]
    if width % 2 or not 0 < width <= shape[2]:
        raise ValueError(f"a row of cos_sin must have an even length from 2 to the head size {shape[2]}, not {width}")
    return shape
