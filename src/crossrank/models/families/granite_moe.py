"""Granite MoE: attention and experts in every layer, with four multipliers."""

from crossrank.models.layers.attention import Attention, head_size
from crossrank.models.layers.decoder import Decoder, Layer
from crossrank.models.layers.mlp import load_experts
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.rotary import Rotary
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    # The model adds m times each branch to the residual. Ours holds the residual divided by m instead, which the norms
    # don't notice once eps is divided by m², so the branches need no multiplication.
    multiplier = config.number("residual_multiplier", 1.0)
    eps = config.number("rms_norm_eps", 1e-6) / multiplier**2
    scale, logit_scale = (
        config.number("embedding_multiplier", 1.0) / multiplier,
        1 / config.number("logits_scaling", 1.0),
    )
    attention_scale, width = config.number("attention_multiplier", 1.0), config.count("intermediate_size")
    rotary = Rotary(config, head_size(config))

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, config.count("hidden_size"), eps)

    def layer(name: str) -> Layer:
        experts = f"{name}.block_sparse_moe"
        routers = "router.layer", "router"
        router = routers[weights.choose(*(f"{experts}.{each}.weight" for each in routers))]
        return Layer(
            norm(f"{name}.input_layernorm"),
            Attention(config, weights, shard, f"{name}.self_attn", rotary, scale=attention_scale),
            norm(f"{name}.post_attention_layernorm"),
            load_experts(config, weights, shard, experts, router=router, width=width),
        )

    vocabulary = Vocabulary(config, weights, shard, "model", scale=scale, logit_scale=logit_scale)
    layers = [layer(f"model.layers.{index}") for index in range(config.count("num_hidden_layers"))]
    return Decoder(shard, vocabulary, layers, norm("model.norm"))
