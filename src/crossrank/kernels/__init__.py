"""Single-device operations for inference, on the CPU and on CUDA. docs/kernels.md is their reference."""

from crossrank.kernels.activation import act_and_mul
from crossrank.kernels.attention import paged_decode, paged_prefill
from crossrank.kernels.cache import block_copy, cache_write, pack_pages, paged_gather, unpack_pages
from crossrank.kernels.conv import causal_conv, causal_conv_step
from crossrank.kernels.delta import delta_gates, delta_rule, delta_rule_step, qk_map
from crossrank.kernels.dense import linear
from crossrank.kernels.experts import gather_weights, routed_experts
from crossrank.kernels.grouped import grouped_matmul
from crossrank.kernels.latent import latent_decode, latent_prefill, latent_rotary_and_cache
from crossrank.kernels.mlp import Activation, expert_mlp
from crossrank.kernels.norm import add_rms_norm, gated_rms_norm, rms_norm
from crossrank.kernels.permute import combine_rows, expand_rows, expert_index
from crossrank.kernels.rotary import rotary_and_cache, rotary_embedding
from crossrank.kernels.router import route, router_topk
from crossrank.kernels.weight import Weight

__all__ = [
    "Activation",
    "Weight",
    "act_and_mul",
    "add_rms_norm",
    "block_copy",
    "cache_write",
    "causal_conv",
    "causal_conv_step",
    "combine_rows",
    "delta_gates",
    "delta_rule",
    "delta_rule_step",
    "expand_rows",
    "expert_index",
    "expert_mlp",
    "gated_rms_norm",
    "gather_weights",
    "grouped_matmul",
    "latent_decode",
    "latent_prefill",
    "latent_rotary_and_cache",
    "linear",
    "pack_pages",
    "paged_decode",
    "paged_gather",
    "paged_prefill",
    "qk_map",
    "rms_norm",
    "rotary_and_cache",
    "rotary_embedding",
    "route",
    "routed_experts",
    "router_topk",
    "unpack_pages",
]
