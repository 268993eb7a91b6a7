"""gpt-oss: attention with sinks, in every other layer over a window, then experts with biases and a clamped SwiGLU."""

from functools import partial

from crossrank.kernels import Activation
from crossrank.models.layers.attention import window_by_type
from crossrank.models.layers.decoder import Decoder
from crossrank.models.layers.mlp import Mlp, load_experts
from crossrank.models.layers.standard import standard_decoder
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


def build(config: Config, weights: Weights, shard: Shard) -> Decoder:
    count, width = config.count("num_local_experts"), config.count("intermediate_size")
    alpha, limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)
    clamped = Activation(alpha=alpha, limit=limit, up_offset=1.0)

    def mlp(name: str, index: int) -> Mlp:
        bias = weights.keep(weights.stored(f"{name}.mlp.router.bias", count))
        return load_experts(
            config, weights, shard, f"{name}.mlp", router="router", width=width, clamped=clamped, logit_bias=bias
        )

    return standard_decoder(config, weights, shard, mlp, window=partial(window_by_type, config), has_sinks=True)
