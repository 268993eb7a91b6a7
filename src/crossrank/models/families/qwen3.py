"""Qwen3, dense: attention with normed queries and keys, then one SwiGLU."""

from functools import partial

from crossrank.models.layers.attention import window_by_type
from crossrank.models.layers.decoder import Decoder
from crossrank.models.layers.mlp import Mlp, load_dense
from crossrank.models.layers.standard import standard_decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    def mlp(name: str, index: int) -> Mlp:
        return load_dense(config, weights, shard, f"{name}.mlp")

    return standard_decoder(config, weights, shard, mlp, window=partial(window_by_type, config), norms_heads=True)
