"""A router and its experts, in either parallel mode."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from crossrank import kernels
from crossrank.ep import ExpertParallel
from crossrank.ep.batch import Batch as Arrivals
from crossrank.kernels import Activation, Weight
from crossrank.models.batch import DECODE_PADDING, Batch, Capacity
from crossrank.models.shard import Shard


@dataclass(frozen=True)
class Router:
    """Shared experts with a gate of their own have its last rows, and every token's last slots."""

    gate: Tensor
    top_k: int
    num_shared: int
    options: Mapping[str, Any]  # of `kernels.route`

    @property
    def num_experts(self) -> int:
        return len(self.gate) - self.num_shared

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.route(x, self.gate, self.top_k, num_shared=self.num_shared, **self.options)


@dataclass(frozen=True)
class Experts:
    w13: Tensor | Weight
    w2: Tensor | Weight
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation = field(default_factory=Activation)

    def __call__(self, x: Tensor, ids: Tensor, scores: Tensor, first_expert: int = 0) -> Tensor:
        return kernels.routed_experts(
            x, self.w13, self.w2, ids, scores, first_expert=first_expert,
            up_bias=self.up_bias, down_bias=self.down_bias, activation=self.activation,
        )  # fmt: skip

    def serve(self, arrivals: Arrivals) -> Tensor:
        """The rows that combine takes."""
        tokens, counts, offsets = arrivals.tokens, arrivals.counts, arrivals.offsets
        if arrivals.topk_ids is not None and arrivals.topk_weights is not None:
            return self(tokens, arrivals.topk_ids, arrivals.topk_weights)
        inner = kernels.grouped_matmul(
            tokens, self.w13, counts, offsets=offsets, bias=self.up_bias, activation=self.activation
        )
        return kernels.grouped_matmul(inner, self.w2, counts, offsets=offsets, bias=self.down_bias, out=tokens)


@dataclass(frozen=True)
class SplitExperts:
    """Tensor mode: each rank has some columns of every expert, so the load is even whichever experts are chosen."""

    router: Router
    experts: Experts
    shared: Experts | None  # apart only where their format is another

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        scores, ids = self.router(x)
        if self.shared is None:
            return self.experts(x, ids, scores)
        k = self.router.top_k
        shared = self.shared(x, ids[:, k:], scores[:, k:], self.router.num_experts)
        return shared.add_(self.experts(x, ids[:, :k], scores[:, :k]))


@dataclass
class DispatchedExperts:
    """Data mode: each rank has some whole experts, and tokens travel to them. Every rank has the shared ones."""

    router: Router
    experts: Experts
    shared: Experts | None

    def connect(self, decode: ExpertParallel, prefill: ExpertParallel) -> None:
        self._decode, self._prefill = decode, prefill

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (scores, ids), k, is_decode = self.router(x), self.router.top_k, batch.starts is None
        ep = self._decode if is_decode else self._prefill
        if self.shared is None:
            arrivals = ep.dispatch(x, ids, scores, zero_copy=is_decode)
            return ep.combine(self.experts.serve(arrivals), arrivals)
        arrivals = ep.dispatch(x, ids[:, :k], scores[:, :k], zero_copy=is_decode, wait=False)
        shared = self.shared(x, ids[:, k:], scores[:, k:], self.router.num_experts)
        return shared.add_(ep.combine(self.experts.serve(arrivals), arrivals))


def connect(layers: list[DispatchedExperts], shard: Shard, capacity: Capacity) -> list[ExpertParallel]:
    """Collective: all layers share one low-latency exchange for decode, and one high-throughput one for prefill."""
    router = layers[0].router
    exchange = functools.partial(
        ExpertParallel,
        num_experts=router.num_experts,
        hidden=router.gate.shape[1],
        top_k=router.top_k,
        dtype=router.gate.dtype,
        layout="packed",
    )
    max_batch = capacity.num_seats + -capacity.num_seats % DECODE_PADDING
    decode = exchange(shard.peers, max_tokens=max_batch, mode="low_latency")
    prefill = exchange(shard.peers, max_tokens=capacity.step_tokens, mode="high_throughput", reserve_views=False)
    for layer in layers:
        layer.connect(decode, prefill)
    return [decode, prefill]
