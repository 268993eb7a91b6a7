"""Qwen3 MoE: attention with normed queries and keys, then experts, or a dense layer where the config says so."""

from crossrank.models.layers.attention import Attention, Rotary, head_size
from crossrank.models.layers.decoder import Decoder, Layer
from crossrank.models.layers.mlp import Mlp, load_dense, load_experts
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    config.require("use_sliding_window", False)
    rotary = Rotary(config, head_size(config))

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, config.count("hidden_size"), config.number("rms_norm_eps", 1e-6))

    def mlp(name: str, index: int) -> Mlp:
        if index in config.items("mlp_only_layers", int) or (index + 1) % config.count("decoder_sparse_step", 1):
            return load_dense(config, weights, shard, name)
        width, renormalize = config.count("moe_intermediate_size"), config.flag("norm_topk_prob")
        return load_experts(config, weights, shard, name, router="gate", width=width, renormalize=renormalize)

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        return Layer(
            norm(f"{name}.input_layernorm"),
            Attention(config, weights, shard, f"{name}.self_attn", rotary, norm_offset=0.0),
            norm(f"{name}.post_attention_layernorm"),
            mlp(f"{name}.mlp", index),
        )

    vocabulary = Vocabulary(config, weights, shard, "model")
    layers = [layer(index) for index in range(config.count("num_hidden_layers"))]
    return Decoder(shard, vocabulary, layers, norm("model.norm"))
