"""Mixtral: attention, then experts whose weights add up to 1."""

from crossrank.models.layers.attention import stated_window
from crossrank.models.layers.decoder import Decoder
from crossrank.models.layers.mlp import Mlp, load_experts
from crossrank.models.layers.standard import standard_decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    def mlp(name: str, index: int) -> Mlp:
        names = f"{name}.block_sparse_moe", f"{name}.mlp"
        experts = names[weights.choose(*(f"{each}.gate.weight" for each in names))]
        return load_experts(config, weights, shard, experts, router="gate", width=config.count("intermediate_size"))

    return standard_decoder(config, weights, shard, mlp, window=lambda index: stated_window(config))
