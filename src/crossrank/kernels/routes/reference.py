"""The definitions. The outputs are contiguous, and `counts` starts as zeros."""

import torch
from torch import Tensor


def count_routes(ids: Tensor, num_experts: int, keys: Tensor, in_rank: Tensor, counts: Tensor) -> None:
    top_k, num_ranks = ids.shape[1], in_rank.shape[1]
    places, ranks = (torch.arange(count, device=ids.device) for count in (top_k, num_ranks))
    keys.copy_((ids * top_k + places).masked_fill(ids < 0, -1).masked_fill(ids >= num_experts, num_experts * top_k))
    in_rank.copy_((ids[:, :, None] // (num_experts // num_ranks) == ranks).any(1))
    slots = torch.bincount(ids[ids >= 0].clamp(max=num_experts), minlength=num_experts + 1)
    counts.copy_(torch.cat([in_rank.sum(0), slots, slots.new_full((1,), len(ids))]))


def restore_slots(
    keys: Tensor, weights: Tensor | None, num_rows: Tensor, ids: Tensor, slot_weights: Tensor | None
) -> None:
    used = torch.where(keys[: int(num_rows)] >= 0)
    places = used[0], keys[used] % keys.shape[1]
    ids.fill_(-1)[places] = keys[used].long() // keys.shape[1]
    if weights is not None and slot_weights is not None:
        slot_weights.zero_()[places] = weights[used]
