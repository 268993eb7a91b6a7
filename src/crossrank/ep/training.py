"""The differentiable parts of ExpertParallelMoE."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.collectives import all_reduce
from crossrank.ep.batch import Batch
from crossrank.kernels.router.reference import renormalized
from crossrank.runtime.group import Group


class Averaging(NamedTuple):
    """An expert's gradient is a sum over its group's tokens. Data parallelism wants the mean over all ranks."""

    num_ranks: int
    replicas: Group | None


class Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, averaging: Averaging) -> Tensor:
        ctx.averaging = averaging
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        """In place, since the gradient comes straight from the experts' kernel."""
        num_ranks, replicas = ctx.averaging
        grad.div_(num_ranks)
        return grad if replicas is None else all_reduce(grad, replicas), None


def route(logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The kernel chooses, so that training and inference break ties alike."""
    ids = kernels.router_topk(logits.detach(), top_k, scoring=scoring, bias=bias)[1].long()
    weights = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids)
    return renormalized(weights, logits.gather(1, ids)) if renormalize else weights, ids


def run_experts(batch: Batch, w13: Tensor, w2: Tensor) -> Tensor:
    """The result depends on the batch even where no row came, since every rank must take part in the backward pass."""
    tokens, ids, weights = batch.tokens, batch.topk_ids, batch.topk_weights
    if ids is None or weights is None:
        ids = _expert_of_each_row(batch)[:, None]
        weights = torch.ones_like(ids, dtype=torch.float32)
    return kernels.expert_mlp(tokens.flatten(0, -2), w13, w2, ids, weights, compact=True).view(tokens.shape)


def _expert_of_each_row(batch: Batch) -> Tensor:
    """-1 for a row that holds no token."""
    tokens, counts, offsets = batch.tokens, batch.counts, batch.offsets
    rows = torch.arange(tokens.shape[:-1].numel(), dtype=torch.int32, device=tokens.device)
    if not len(counts):
        return rows.fill_(-1)
    starts = rows[:: tokens.shape[1]].contiguous() if offsets is None else offsets[:-1]
    experts = torch.searchsorted(starts, rows, right=True) - 1
    return experts.masked_fill_(rows >= (starts + counts)[experts], -1)
