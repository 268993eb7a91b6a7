"""The router and the experts in differentiable PyTorch operations. Reading the counts waits for the host."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.ep.batch import Batch
from crossrank.kernels.router.reference import renormalized


def route(logits: Tensor, top_k: int, scoring: str, renormalize: bool, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The kernel chooses, so that training and inference break ties alike."""
    ids = kernels.router_topk(logits.detach(), top_k, scoring=scoring, bias=bias)[1].long()
    weights = (logits.softmax(-1) if scoring == "softmax" else logits.sigmoid()).gather(1, ids)
    return renormalized(weights, logits.gather(1, ids)) if renormalize else weights, ids


def swiglu(x: Tensor, w13: Tensor, w2: Tensor) -> Tensor:
    gate, up = (x @ w13.T).chunk(2, -1)
    return (torch.nn.functional.silu(gate) * up) @ w2.T


def run_experts(batch: Batch, w13: Tensor, w2: Tensor) -> Tensor:
    """The result depends on the batch even where no row came, since every rank must take part in the backward pass."""
    tokens, ids, weights, offsets = batch.tokens, batch.topk_ids, batch.topk_weights, batch.offsets
    flat, counts = tokens.flatten(0, -2), batch.counts.tolist()
    if ids is not None:
        slots = ids.flatten().argsort(stable=True)[ids.numel() - sum(counts) :]
        rows = slots // ids.shape[1]
    else:
        starts = [expert * tokens.shape[1] for expert in range(len(counts))] if offsets is None else offsets.tolist()
        runs = [torch.arange(start, start + count) for start, count in zip(starts, counts, strict=False)]
        rows = torch.cat([torch.arange(0), *runs]).to(tokens.device)
    inputs = flat[rows]
    outputs = torch.cat([inputs[:0], *map(swiglu, inputs.split(counts), w13, w2)]).float()
    if ids is not None and weights is not None:
        outputs = outputs * weights.flatten()[slots, None]
    return outputs.new_zeros(flat.shape).index_add(0, rows, outputs).to(tokens.dtype).view(tokens.shape)
