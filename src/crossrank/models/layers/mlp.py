"""The layers that follow attention: experts, in either parallel mode, or one dense SwiGLU."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from crossrank import kernels
from crossrank.ep import ExpertParallel, ExpertParallelMoE
from crossrank.ep.placement import Placement
from crossrank.models.batch import DECODE_PADDING, Batch, Capacity
from crossrank.models.loading.config import Config
from crossrank.models.loading.swiglu import keep_stacked, stored_experts, stored_mlp
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard

Mlp = Callable[[Tensor, Batch], Tensor]


@dataclass(frozen=True)
class SplitExperts:
    """Tensor mode: each rank has some columns of every expert, so the load is even whichever experts are chosen."""

    gate: Tensor
    w13: Tensor
    w2: Tensor
    top_k: int
    num_shared: int
    renormalize: bool

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.route(x, self.gate, self.top_k, renormalize=self.renormalize, num_shared=self.num_shared)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        scores, ids = self.route(x)
        return kernels.routed_experts(x, self.w13, self.w2, ids, scores)


@dataclass
class DispatchedExperts:
    """Data mode: each rank has some whole experts, and tokens travel to them. Every rank has the shared expert."""

    gate: Tensor
    w13: Tensor
    w2: Tensor
    top_k: int
    num_experts: int
    renormalize: bool
    shared: tuple[Tensor, Tensor] | None

    def connect(self, decode: ExpertParallel, prefill: ExpertParallel) -> None:
        self._decode, self._prefill = (
            ExpertParallelMoE(ep, self.gate, self.w13, self.w2, renormalize=self.renormalize, shared=self.shared)
            for ep in (decode, prefill)
        )

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return (self._decode if batch.starts is None else self._prefill)(x)


def connect_experts(mlps: list[Mlp], shard: Shard, capacity: Capacity) -> list[ExpertParallel]:
    """Collective: all layers share one low-latency exchange for decode, and one high-throughput one for prefill."""
    if layers := [mlp for mlp in mlps if isinstance(mlp, DispatchedExperts)]:
        gate, num_experts, top_k = layers[0].gate, layers[0].num_experts, layers[0].top_k
        exchange = functools.partial(
            ExpertParallel,
            num_experts=num_experts,
            hidden=gate.shape[1],
            top_k=top_k,
            dtype=gate.dtype,
            layout="packed",
        )
        max_batch = capacity.num_seats + -capacity.num_seats % DECODE_PADDING
        decode = exchange(shard.peers, max_tokens=max_batch, mode="low_latency")
        prefill = exchange(shard.peers, max_tokens=capacity.step_tokens, mode="high_throughput", reserve_views=False)
        for layer in layers:
            layer.connect(decode, prefill)
        return [decode, prefill]
    return []


def load_dense(config: Config, weights: Weights, shard: Shard, name: str) -> Mlp:
    hidden, width = config.count("hidden_size"), config.count("intermediate_size")
    w13, w2 = keep_stacked(weights, [stored_mlp(weights, name, hidden, width)], hidden, shard.columns(width))
    return lambda x, batch: kernels.linear(kernels.act_and_mul(kernels.linear(x, w13[0])), w2[0])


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
) -> Mlp:
    """A softmax router and its experts. A shared expert becomes as many further experts as its width fills."""
    hidden, top_k = config.count("hidden_size"), config.count("num_experts_per_tok")
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    if top_k > count:
        raise ValueError(f"config.json routes each token to {top_k} of only {count} experts")
    gate_rows, shared = [weights.stored(f"{name}.{router}.weight", count, hidden)], []
    if shared_width:
        shared = stored_mlp(weights, f"{name}.shared_expert", hidden, shared_width).split(width)
        gate_rows += [weights.stored(f"{name}.shared_expert_gate.weight", 1, hidden)] * len(shared)
    gate, columns = weights.keep(*gate_rows), shard.columns(width)
    own = Placement(count, shard.size).experts_of(shard.rank) if shard.parallel == "data" else range(count)
    experts = stored_experts(weights, name, hidden, width, count, own)
    if shard.parallel == "tensor":
        w13, w2 = keep_stacked(weights, experts + shared, hidden, columns)
        return SplitExperts(gate, w13, w2, top_k, len(shared), renormalize)
    w13, w2 = keep_stacked(weights, experts, hidden, columns)
    whole_shared = keep_stacked(weights, shared, hidden, columns) if shared else None
    return DispatchedExperts(gate, w13, w2, top_k, count, renormalize, whole_shared)
