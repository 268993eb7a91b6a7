"""The stack that most families share: in every layer a norm and attention, then a norm and the family's own MLP."""

from collections.abc import Callable

from crossrank.models.layers.attention import Attention, head_size
from crossrank.models.layers.decoder import Decoder, Layer
from crossrank.models.layers.mlp import Mlp
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.rotary import Rotary
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def standard_decoder(
    config: Config, weights: Weights, shard: Shard, mlp: Callable[[str, int], Mlp], *, norms_heads: bool = False
) -> Decoder:
    """`mlp` gets a layer's name and index. With `norms_heads`, queries and keys are normed head by head."""
    rotary = Rotary(config, head_size(config))

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, config.count("hidden_size"), config.number("rms_norm_eps", 1e-6))

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        return Layer(
            norm(f"{name}.input_layernorm"),
            Attention(config, weights, shard, f"{name}.self_attn", rotary, norm_offset=0.0 if norms_heads else None),
            norm(f"{name}.post_attention_layernorm"),
            mlp(name, index),
        )

    vocabulary = Vocabulary(config, weights, shard, "model")
    layers = [layer(index) for index in range(config.count("num_hidden_layers"))]
    return Decoder(shard, vocabulary, layers, norm("model.norm"))
