"""Qwen3.5 and 3.6 MoE, text only: the gated delta rule or gated attention, then experts beside a shared one."""

from crossrank.models.layers.attention import Attention, head_size
from crossrank.models.layers.decoder import Decoder, Layer, Mixer
from crossrank.models.layers.delta import GatedDelta
from crossrank.models.layers.mlp import load_experts
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.rotary import Rotary
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    roots = "model.language_model", "model"
    root = roots[weights.choose(*(f"{each}.embed_tokens.weight" for each in roots))]
    rotated = config.section("rope_parameters").number("partial_rotary_factor", 0.25)
    rotary = Rotary(config, int(head_size(config) * min(1.0, rotated)))
    width, shared_width = config.count("moe_intermediate_size"), config.count("shared_expert_intermediate_size")

    def norm(name: str) -> Norm:
        return Norm.load(weights, name, config.count("hidden_size"), config.number("rms_norm_eps", 1e-6), offset=1.0)

    def mixer(name: str, kind: str) -> Mixer:
        if kind == "linear_attention":
            return GatedDelta(config, weights, shard, f"{name}.linear_attn")
        return Attention(config, weights, shard, f"{name}.self_attn", rotary, norm_offset=1.0, gated=True)

    def layer(name: str, kind: str) -> Layer:
        return Layer(
            norm(f"{name}.input_layernorm"),
            mixer(name, kind),
            norm(f"{name}.post_attention_layernorm"),
            load_experts(config, weights, shard, f"{name}.mlp", router="gate", width=width, shared_width=shared_width),
        )

    vocabulary = Vocabulary(config, weights, shard, root)
    layers = [layer(f"{root}.layers.{index}", kind) for index, kind in enumerate(_layer_kinds(config))]
    return Decoder(shard, vocabulary, layers, norm(f"{root}.norm"))


def _layer_kinds(config: Config) -> list[str]:
    count, interval = config.count("num_hidden_layers"), config.count("full_attention_interval", 4)
    pattern = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(count)]
    kinds = config.items("layer_types", str) or pattern
    if len(kinds) < count or not set(kinds) <= {"linear_attention", "full_attention"}:
        raise ValueError(f"layer_types in config.json should name {count} linear_attention or full_attention layers")
    return kinds[:count]
