"""The definition of dispatch and combine, in plain PyTorch. Each function takes the tensors of all ranks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.ep.runs import Runs
from crossrank.kernels.grouped.reference import SCALE_GROUP


class Received(NamedTuple):
    """A rank's batch, without the rows that hold no token."""

    tokens: Tensor
    counts: Tensor
    topk_ids: Tensor | None
    topk_weights: Tensor


def quantize(x: Tensor, round_scales: bool = False) -> tuple[Tensor, Tensor]:
    """float8_e4m3fn tokens and their scales."""
    hidden = x.shape[-1]
    groups = torch.nn.functional.pad(x.float(), (0, -hidden % SCALE_GROUP)).unflatten(-1, (-1, SCALE_GROUP))
    largest = groups.abs().amax(-1).clamp(min=1e-4)
    scales = largest / torch.full_like(largest, 448)  # PyTorch may multiply by a scalar's reciprocal
    if round_scales:
        powers = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = torch.where(scales.isnan(), scales, powers)
    codes = (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.flatten(-2)[..., :hidden], scales


def dispatch(
    xs: Sequence[Tensor], ids: Sequence[Tensor], weights: Sequence[Tensor], num_experts: int, rank: int, by_expert: bool
) -> Received:
    """Rows are in the order of source rank, then token: `by_expert` within each expert, with a row for each slot."""
    x, weight, local = torch.cat(list(xs)), torch.cat(list(weights)), _local_ids(ids, num_experts, rank)
    num_local = len(Runs.even(num_experts, len(xs)).experts_of(rank))
    counts = local[local >= 0].bincount(minlength=num_local).int()
    if by_expert:
        slots = _sorted_slots(local)
        return Received(x[slots // local.shape[1]], counts, None, weight.flatten()[slots])
    here = (local >= 0).any(1)
    order = local.where(local >= 0, num_local).argsort(dim=1, stable=True)
    weight = weight.where(local >= 0, 0).gather(1, order)
    return Received(x[here], counts, local.gather(1, order)[here].int(), weight[here])


def combine(
    ys: Sequence[Tensor],
    ids: Sequence[Tensor],
    weights: Sequence[Tensor],
    num_experts: int,
    mode: str,
    by_expert: bool,
    hosts: Sequence[Sequence[int]] | None = None,
) -> list[Tensor]:
    """Every rank's result, from `ys` that are laid out as `dispatch` gives them. `hosts` lists each host's ranks."""
    weight, dtype = torch.cat(list(weights)), ys[0].dtype
    locals_ = [_local_ids(ids, num_experts, rank) for rank in range(len(ys))]
    zeros = torch.zeros(len(weight), ys[0].shape[1], device=weight.device)

    def weighted_sum(ranks: Sequence[int]) -> Tensor:
        total = zeros.clone()
        for slot in range(weight.shape[1]):
            for rank in ranks:
                slots = _sorted_slots(locals_[rank])
                rows = slots % weight.shape[1] == slot
                total[slots[rows] // weight.shape[1]] += weight.flatten()[slots[rows], None] * ys[rank][rows].float()
        return total

    def term(rank: int) -> Tensor:
        if by_expert:
            return weighted_sum([rank]).to(dtype).float()
        return zeros.index_put(((locals_[rank] >= 0).any(1),), ys[rank].float())

    if mode == "low_latency":
        total = weighted_sum(range(len(ys)))
    else:
        total = sum((sum(map(term, ranks), zeros) for ranks in hosts or [range(len(ys))]), zeros)
    return list(total.to(dtype).split([len(each) for each in ids]))


def _local_ids(ids: Sequence[Tensor], num_experts: int, rank: int) -> Tensor:
    """For all tokens in order, each slot's expert among those of `rank`, or -1."""
    experts, chosen = Runs.even(num_experts, len(ids)).experts_of(rank), torch.cat([each.long() for each in ids])
    return (chosen - experts.start).where((chosen >= experts.start) & (chosen < experts.stop), -1)


def _sorted_slots(local: Tensor) -> Tensor:
    return local.flatten().argsort(stable=True)[int((local < 0).sum()) :]
