"""The dense and expert layers in one module."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory
from crossrank.compat.ex_engine.xllm_norm import fused_add_rms_norm, rms_norm
from crossrank.compat.ex_engine.xllm_rope import rotary_embedding

__all__ = [
    "fused_add_rms_norm",
    "fused_moe_forward",
    "group_gemm",
    "linear",
    "reshape_and_cache",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "topk_softmax",
]


@checking_memory
def silu_and_mul(x: Tensor) -> Tensor:
    return kernels.act_and_mul(x)


@checking_memory
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return kernels.linear(x, weight, bias)


@checking_memory
def reshape_and_cache(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    kernels.cache_write(k, v, k_cache, v_cache, slots)


@checking_memory
def topk_softmax(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Weights, ids, and each slot's number t · top_k + j."""
    weights, ids = kernels.router_topk(logits, top_k, renormalize=renormalize)
    return weights, ids, torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(ids.shape)


@checking_memory
def group_gemm(x: Tensor, weight: Tensor, sizes: Tensor, width: int) -> Tensor:
    """Rows in expert order times weight [E, width, K]."""
    return kernels.grouped_matmul(x, weight, sizes, out=x.new_zeros(len(x), width))


@checking_memory
def fused_moe_forward(
    x: Tensor, logits: Tensor, w13: Tensor, w2: Tensor, top_k: int, num_experts: int, renormalize: bool
) -> Tensor:
    if not num_experts == logits.shape[-1] == len(w13):
        raise ValueError(f"num_experts is {num_experts}, but logits has {logits.shape[-1]} and w13 has {len(w13)}")
    weights, ids = kernels.router_topk(logits, top_k, renormalize=renormalize)
    return kernels.routed_experts(x, w13, w2, ids, weights)
