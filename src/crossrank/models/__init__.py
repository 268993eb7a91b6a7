"""Model families, built from layers that each load their own shard."""

from collections.abc import Callable

from crossrank.models.families import granite_moe, qwen3_5_moe, qwen3_moe
from crossrank.models.layers.decoder import Decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

_FAMILIES: dict[str, Callable[[Config, Weights, Shard], Decoder]] = {
    "granitemoe": granite_moe.build,
    "qwen3_moe": qwen3_moe.build,
    "qwen3_5_moe": qwen3_5_moe.build,
}


def build_model(config: Config, weights: Weights, shard: Shard) -> Decoder:
    family = config.text("model_type").removesuffix("_text")
    if family not in _FAMILIES:
        raise ValueError(f"the model family {family!r} is unknown; crossrank runs {', '.join(_FAMILIES)}")
    config.require("hidden_act", "silu")
    return _FAMILIES[family](config, weights, shard)
