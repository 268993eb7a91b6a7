"""The definitions. Everything is float32 until the output is rounded. A window of 0 is none.

`invariant` only fixes the order of a kernel's sums, so it means nothing here.
"""

import torch
from torch import Tensor


def paged_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float,
    gate: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    window: int,
    sinks: Tensor | None,
    invariant: bool = False,
) -> None:
    starts = torch.arange(len(q) + 1)
    paged_prefill(q, k_cache, v_cache, page_table, lengths, starts, scale, gate, out, lse, window, sinks)


def paged_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    starts: Tensor,
    scale: float,
    gate: Tensor | None,
    out: Tensor,
    lse: Tensor | None,
    window: int,
    sinks: Tensor | None,
    invariant: bool = False,
) -> None:
    page_size, group_size = k_cache.shape[1], q.shape[1] // k_cache.shape[2]
    for pages, length, start, end in zip(
        page_table, lengths.tolist(), starts.tolist(), starts[1:].tolist(), strict=False
    ):
        context, reach = length - (end - start), window or length + 1
        places = torch.arange(min(max(context + 1 - reach, 0), length), length, device=q.device)
        k, v = (
            cache[pages[places // page_size], places % page_size].float().repeat_interleave(group_size, 1)
            for cache in (k_cache, v_cache)
        )
        positions = torch.arange(context, length, device=q.device)[:, None, None]
        hidden = (places > positions) | (places <= positions - reach)
        scores = (torch.einsum("thd,shd->ths", q[start:end].float(), k) * scale).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None].expand(end - start, -1, 1)], -1)
        rows = torch.einsum("ths,shd->thd", scores.softmax(-1)[..., : len(places)].masked_fill(hidden, 0.0), v)
        out[start:end] = rows if gate is None else rows * gate[start:end].float().sigmoid()
        if lse is not None:
            lse[start:end] = scores.logsumexp(-1)
