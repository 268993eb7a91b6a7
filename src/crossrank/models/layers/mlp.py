"""Loads the layer that follows attention: experts, one dense SwiGLU, or both."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from crossrank import kernels
from crossrank.ep import ExpertParallel
from crossrank.kernels import Activation, Weight
from crossrank.models.batch import Batch, Capacity
from crossrank.models.layers.experts import DispatchedExperts, Experts, Router, SplitExperts, connect
from crossrank.models.loading.config import Config
from crossrank.models.loading.swiglu import Cut, interleaved_experts, keep_stacked, stored_experts, stored_mlp
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

Mlp = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class Dense:
    w13: Tensor | Weight
    w2: Tensor | Weight
    shard: Shard

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        inner = kernels.act_and_mul(kernels.linear(x, self.w13, invariant=self.shard.invariant))
        if not self.shard.invariant:
            return kernels.linear(inner, self.w2)
        own = kernels.linear(self.shard.join(inner, self.w2.shape[1]), self.w2, invariant=True)
        return self.shard.join(own, x.shape[1])


@dataclass(frozen=True)
class BesideDense:
    """Experts, and a shared one that has no gate."""

    routed: Mlp
    dense: Mlp

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.dense(x, batch).add_(self.routed(x, batch))


def routed_part(mlp: Mlp) -> Mlp:
    return mlp.routed if isinstance(mlp, BesideDense) else mlp


def dispatched(mlps: list[Mlp]) -> list[DispatchedExperts]:
    return [mlp for mlp in map(routed_part, mlps) if isinstance(mlp, DispatchedExperts)]


def connect_experts(mlps: list[Mlp], shard: Shard, capacity: Capacity) -> list[ExpertParallel]:
    """Collective: data mode's exchanges."""
    return connect(layers, shard, capacity) if (layers := dispatched(mlps)) else []


def load_dense(config: Config, weights: Weights, shard: Shard, name: str, width: int | None = None) -> Mlp:
    hidden, width = config.count("hidden_size"), width or config.count("intermediate_size")
    stored = stored_mlp(weights, name, hidden, width)
    w13, w2 = keep_stacked(weights, [stored], Cut.of(shard, hidden, width, stored.is_quantized))
    return Dense(w13[0], w2[0], shard)


def load_experts(
    config: Config,
    weights: Weights,
    shard: Shard,
    name: str,
    *,
    router: str,
    width: int,
    renormalize: bool = True,
    shared_width: int = 0,
    count: int | None = None,
    clamped: Activation | None = None,
    **routing: Any,
) -> Mlp:
    """A router, with the further options of `kernels.route` in `routing`, and its `count` experts.

    A gated shared expert of `shared_width` becomes as many further experts as it fills; one without a gate goes
    in `BesideDense`. With a `clamped` activation the experts are gpt-oss's: interleaved, and with biases.
    """
    hidden, top_k = config.count("hidden_size"), config.count("num_experts_per_tok")
    count = count or config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    if top_k > count:
        raise ValueError(f"config.json routes each token to {top_k} of only {count} experts")
    gate_rows, shared = [weights.matrix(f"{name}.{router}.weight", count, hidden, role="gate").plain()], []
    if shared_width:
        shared = stored_mlp(weights, f"{name}.shared_expert", hidden, shared_width).split(width)
        gate_rows += [weights.matrix(f"{name}.shared_expert_gate.weight", 1, hidden, role="gate").plain()] * len(shared)
    routing |= {"renormalize": renormalize, "invariant": shard.invariant}
    chooser = Router(weights.keep(*gate_rows), top_k, len(shared), routing)
    is_split = shard.parallel == "tensor"
    own = shard.experts(count)
    routed = (interleaved_experts if clamped else stored_experts)(weights, name, hidden, width, count, own)
    cut = Cut.of(shard, hidden, width, any(layer.is_quantized for layer in routed + shared))
    if is_split and shared and shared[0].stacks_with(routed[0]) and not shard.invariant:
        routed, shared = routed + shared, []
    experts = Experts(shard, *keep_stacked(weights, routed, cut))
    if clamped:
        up = weights.stored(f"{name}.experts.gate_up_proj_bias", count, 2 * width)[own.start : own.stop]
        down = weights.stored(f"{name}.experts.down_proj_bias", count, hidden)[own.start : own.stop]
        up_bias = weights.keep_padded(up.unflatten(1, (width, 2))[:, cut.inner].mT, cut.inner_size).flatten(1)
        adds_bias = shard.invariant or not shard.part
        down_bias = weights.keep_padded(down[:, cut.down[0]], cut.down_shape[0]) if adds_bias else None
        experts = replace(experts, up_bias=up_bias, down_bias=down_bias, activation=clamped)
    apart = Experts(shard, *keep_stacked(weights, shared, cut)) if shared else None
    return (SplitExperts if is_split else DispatchedExperts)(chooser, experts, apart)
