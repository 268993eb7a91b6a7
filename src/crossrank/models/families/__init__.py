"""One file for each model family, which puts its layers together."""

from collections.abc import Callable

from crossrank.models.families import deepseek_v3, gpt_oss, granite_moe, llama, mixtral, qwen3, qwen3_5_moe, qwen3_moe
from crossrank.models.layers.decoder import Decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

FAMILIES: dict[str, Callable[[Config, Weights, Shard], Decoder]] = {
    "deepseek_v3": deepseek_v3.build,
    "gpt_oss": gpt_oss.build,
    "granitemoe": granite_moe.build,
    "llama": llama.build,
    "mixtral": mixtral.build,
    "qwen3": qwen3.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_5_moe": qwen3_5_moe.build,
}


def build_model(config: Config, weights: Weights, shard: Shard) -> Decoder:
    config.require("hidden_act", "silu")
    return FAMILIES[config.text("model_type")](config, weights, shard)
