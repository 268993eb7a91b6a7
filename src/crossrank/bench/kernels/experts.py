"""The expert layer: top 8 of 256 experts of width 512 (on the CPU, of 32), with the routing given.

Qwen3-30B-A3B's has 128 experts of width 768.
"""

import dataclasses
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.case import Case, normal, sizes
from crossrank.kernels.experts import reference as experts_reference
from crossrank.kernels.gating import SWIGLU
from crossrank.toolchain import torch_private

HIDDEN, TOP_K = 2048, 8


def routed(options: Options) -> Iterator[Case]:
    """Liger waits for the host, so it can't be captured: its rows time eager calls, ours too."""
    w13, w2 = _weights(options, *sizes(options, (256, 512), (32, 512), (8, 16)))
    # Liger tunes its tiles once, at its first call, so the largest size comes first.
    for num_tokens in sizes(options, (8192, 1024, 128, 16, 1), (512, 8, 1), (3,)):
        case = _routed(options, num_tokens, w13, w2)
        liger = case.library("Liger")
        yield case
        if liger:
            peer = partial(_liger_layer, liger.LigerFusedMoEFunction, w13, w2)
            yield dataclasses.replace(case, name=f"{case.name}, eager", peers={"Liger": peer}, graph=False)


def beside_vllm(options: Options) -> Iterator[Case]:
    """Our whole layer against two products alone."""
    num_experts, width = sizes(options, (128, 768), (32, 768), (8, 16))
    w13, w2 = _weights(options, num_experts, width)
    for num_tokens in sizes(options, (1, 4, 16, 128, 512, 2048, 8192), (1, 128), (3,)):
        case = _routed(options, num_tokens, w13, w2)
        if vllm := case.library("vLLM"):
            from crossrank.bench.kernels.vllm_experts import Products  # which loads Triton

            calls = [Products(vllm, w13, w2, *inputs) for inputs in case.inputs]
            case.prepared["vLLM's two products"] = calls, calls[0].result
        yield case


def _weights(options: Options, num_experts: int, width: int) -> tuple[Tensor, Tensor]:
    w13 = normal(options, num_experts, 2 * width, HIDDEN).mul_(HIDDEN**-0.5)
    return w13, normal(options, num_experts, HIDDEN, width).mul_(width**-0.5)


def _routed(options: Options, num_tokens: int, w13: Tensor, w2: Tensor) -> Case:
    def make() -> list[Tensor]:
        weights, ids = normal(options, num_tokens, len(w2), dtype=torch.float32).topk(TOP_K)
        return [normal(options, num_tokens, HIDDEN), ids.int(), weights.softmax(1)]

    def reference(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        out = torch.empty_like(x[:4])
        experts_reference.routed_experts(x[:4], w13, w2, ids[:4], weights[:4], 0, None, None, SWIGLU, False, out)
        return out

    def ours(x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return kernels.routed_experts(x, w13, w2, ids, weights)

    # One token's experts would stay in the cache, so small batches rotate among routings.
    inputs = [make() for _ in range(max(1, 16 // num_tokens))]
    expert_bytes = w13[0].nbytes + w2[0].nbytes
    num_bytes = expert_bytes * len(inputs[0][1].unique()) + 2 * inputs[0][0].nbytes
    case = Case(f"{num_tokens} tokens", inputs, ours, reference, num_bytes, num_tokens * TOP_K * expert_bytes)
    case.peers["sort and torch._grouped_mm"] = partial(_grouped_mm_layer, w13, w2)
    return case


def _grouped_mm_layer(w13: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    experts, slots = ids.flatten().sort()
    every_expert = torch.arange(len(w2), dtype=torch.int32, device=x.device)
    ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
    gate, up = torch_private.grouped_mm(x[slots // TOP_K], w13.mT, ends).chunk(2, 1)
    rows = torch_private.grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, ends)
    by_slot = torch.empty_like(rows).index_copy_(0, slots, rows).view(len(x), TOP_K, HIDDEN)
    return torch.bmm(weights.to(x.dtype)[:, None], by_slot)[:, 0]


def _liger_layer(
    function: type[torch.autograd.Function], w13: Tensor, w2: Tensor, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    return function.apply(x, w13, w2, ids, weights)
