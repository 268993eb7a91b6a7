"""Attention over a paged cache that already holds the new tokens. Query head h reads KV head h // (heads / KV heads).

Sequence b has `lengths[b]` tokens, new ones included, on the pages that begin `page_table[b]`. Nothing past that is
read. A token that sees no key gets zeros, and a log-sum-exp of -inf. A length or a page number out of range is a
ValueError on the CPU, and gives NaN on CUDA in the tokens that need it. With a window, nothing before the
first new token's window is read either, and the table may hold anything for the pages that lie wholly there.
"""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check, check_count, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.attention import reference
from crossrank.kernels.cache import check_caches

MAX_HEAD_SIZE = 256
_WIDEST_WINDOW = 1 << 30  # so that a position less the window is an int32

_paged_decode = kernel(reference.paged_decode, "out", "lse")
_paged_prefill = kernel(reference.paged_prefill, "out", "lse")


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    gate: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Attention of one token a sequence: q [B, heads, D], page_table [B, pages], lengths [B].

    `scale` defaults to 1 / √D. With `gate`, shaped like q, the result is multiplied by sigmoid(gate). `lse`, a float32
    [B, heads], receives the natural log-sum-exp of the scaled scores.

    With `window`, a token sees only that many tokens, itself the last of them. `sinks` [heads] holds one further score
    for each head, which isn't scaled and has no value: it only adds to the softmax's sum, and so to `lse`.

    With `invariant`, on one kind of device, a head's bits depend only on its query, its position, the keys and values
    that it sees, and the options. They are the same from `paged_prefill`, in any batch and beside any other heads,
    provided that the sequence's values are finite.
    """
    scale, out = _check_call(q, k_cache, v_cache, page_table, lengths, scale, gate, out, lse)
    check("lengths", lengths, (len(q),), INTEGERS)
    options = *_checked_sight(q, window, sinks), bool(invariant)
    if out.numel():
        table = as_int32(page_table).contiguous()
        _paged_decode(q, k_cache, v_cache, table, as_int32(lengths), scale, gate, out, lse, *options)
    return out


def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    *,
    scale: float | None = None,
    gate: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
    lse: Tensor | None = None,
) -> Tensor:
    """Causal attention of q [T, heads, D], whose rows `starts[b]` up to `starts[b + 1]` are sequence b's last tokens.

    Rows outside every sequence aren't written. The options are those of `paged_decode`.
    """
    scale, out = _check_call(q, k_cache, v_cache, page_table, lengths, scale, gate, out, lse)
    check("starts", starts, (len(lengths) + 1,), INTEGERS)
    options = *_checked_sight(q, window, sinks), bool(invariant)
    if out.numel() and len(lengths):
        table = as_int32(page_table).contiguous()
        _paged_prefill(q, k_cache, v_cache, table, as_int32(lengths), as_int32(starts), scale, gate, out, lse, *options)
    return out


def _checked_sight(q: Tensor, window: int | None, sinks: Tensor | None) -> tuple[int, Tensor | None]:
    """A window of 0 stands for none."""
    if window is not None:
        check_count("window", window, 1)
    if sinks is not None:
        check("sinks", sinks, (q.shape[1],))
    return min(window or 0, _WIDEST_WINDOW), sinks


def _check_call(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float | None,
    gate: Tensor | None,
    out: Tensor | None,
    lse: Tensor | None,
) -> tuple[float, Tensor]:
    shape = num_tokens, num_heads, size = check("q", q, (None, None, None))
    _, _, num_kv_heads, key_size = check_caches(k_cache, v_cache, (q.dtype,))
    if key_size != size or size > MAX_HEAD_SIZE:
        raise ValueError(
            f"q and the caches must have one head size of at most {MAX_HEAD_SIZE}, not {size} and {key_size}"
        )
    if num_heads % num_kv_heads:
        raise ValueError(f"{num_heads} query heads can't be shared out among {num_kv_heads} KV heads")
    check("page_table", page_table, (check("lengths", lengths, (None,), INTEGERS)[0], None), INTEGERS)
    if gate is not None:
        check("gate", gate, shape, (q.dtype,))
    if lse is not None:
        output(lse, q, (num_tokens, num_heads), torch.float32, "lse")
    return size**-0.5 if scale is None else float(scale), output(out, q, shape, q.dtype)
