"""Qwen3 MoE: attention with normed queries and keys, then experts, or a dense layer where the config says so."""

from crossrank.models.layers.attention import stated_window
from crossrank.models.layers.decoder import Decoder
from crossrank.models.layers.mlp import Mlp, load_dense, load_experts
from crossrank.models.layers.standard import standard_decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    def mlp(name: str, index: int) -> Mlp:
        if index in config.items("mlp_only_layers", int) or (index + 1) % config.count("decoder_sparse_step", 1):
            return load_dense(config, weights, shard, f"{name}.mlp")
        width, renormalize = config.count("moe_intermediate_size"), config.flag("norm_topk_prob")
        return load_experts(config, weights, shard, f"{name}.mlp", router="gate", width=width, renormalize=renormalize)

    return standard_decoder(config, weights, shard, mlp, window=lambda index: stated_window(config), norms_heads=True)
