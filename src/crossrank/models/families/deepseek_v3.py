"""DeepSeek-V3: latent attention, then a dense layer at first, and later experts chosen by groups beside shared ones.

The layer that predicts further tokens follows the last one in the checkpoint, and isn't read.
"""

import torch

from crossrank.kernels.router import checked_groups
from crossrank.models.layers.decoder import Decoder, Mixer
from crossrank.models.layers.latent import LatentAttention
from crossrank.models.layers.mlp import BesideDense, Mlp, load_dense, load_experts
from crossrank.models.layers.rotary import Rotary
from crossrank.models.layers.standard import stack_layers
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    for field, supported in ("scoring_func", "sigmoid"), ("topk_method", "noaux_tc"), ("moe_layer_freq", 1):
        config.require(field, supported)
    count, width = config.count("n_routed_experts"), config.count("moe_intermediate_size")
    num_dense, num_shared = config.count("first_k_dense_replace", least=0), config.count("n_shared_experts", least=0)
    groups = config.count("n_group"), config.count("topk_group")
    checked_groups(groups, count, config.count("num_experts_per_tok"))
    rotary = Rotary(config, config.count("qk_rope_head_dim"))

    def attention(name: str, index: int) -> Mixer:
        return LatentAttention(config, weights, shard, name, rotary)

    def mlp(name: str, index: int) -> Mlp:
        if index < num_dense:
            return load_dense(config, weights, shard, f"{name}.mlp")
        bias = weights.keep(weights.stored(f"{name}.mlp.gate.e_score_correction_bias", count), dtype=torch.float32)
        routed = load_experts(
            config, weights, shard, f"{name}.mlp", router="gate", width=width, count=count,
            scoring="sigmoid", bias=bias, groups=groups,
            renormalize=config.flag("norm_topk_prob"), scale=config.number("routed_scaling_factor"),
        )  # fmt: skip
        if not num_shared:
            return routed
        return BesideDense(routed, load_dense(config, weights, shard, f"{name}.mlp.shared_experts", num_shared * width))

    return stack_layers(config, weights, shard, attention, mlp)
