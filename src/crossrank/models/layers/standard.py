"""The stack that most families share: in every layer a norm and attention, then a norm and the family's own MLP."""

from collections.abc import Callable

from crossrank.models.layers.attention import Attention, head_size
from crossrank.models.layers.decoder import Decoder, Layer, Mixer
from crossrank.models.layers.mlp import Mlp
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.rotary import Rotary
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def standard_decoder(
    config: Config,
    weights: Weights,
    shard: Shard,
    mlp: Callable[[str, int], Mlp],
    *,
    window: Callable[[int], int | None] = lambda index: None,
    norms_heads: bool = False,
    has_sinks: bool = False,
) -> Decoder:
    """With grouped-query attention. If it `norms_heads`, queries and keys are normed head by head."""
    rotary, offset = Rotary(config, head_size(config)), 0.0 if norms_heads else None

    def attention(name: str, index: int) -> Mixer:
        return Attention(
            config, weights, shard, name, rotary, norm_offset=offset, window=window(index), has_sinks=has_sinks
        )

    return stack_layers(config, weights, shard, attention, mlp)


def stack_layers(
    config: Config,
    weights: Weights,
    shard: Shard,
    attention: Callable[[str, int], Mixer],
    mlp: Callable[[str, int], Mlp],
) -> Decoder:
    """`attention` gets its own name and `mlp` its layer's, and both the layer's index."""

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, config.count("hidden_size"), config.number("rms_norm_eps", 1e-6))

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        return Layer(
            norm(f"{name}.input_layernorm"),
            attention(f"{name}.self_attn", index),
            norm(f"{name}.post_attention_layernorm"),
            mlp(name, index),
        )

    vocabulary = Vocabulary(config, weights, shard, "model")
    layers = [layer(index) for index in range(config.count("num_hidden_layers"))]
    return Decoder(shard, vocabulary, layers, norm("model.norm"))
