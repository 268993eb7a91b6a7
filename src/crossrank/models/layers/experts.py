"""A router and its experts, in either parallel mode."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from crossrank import kernels
from crossrank.ep import ExpertParallel
from crossrank.ep.replicas import Directory
from crossrank.kernels import Activation, Weight
from crossrank.kernels.router import checked_groups
from crossrank.models.batch import DECODE_PADDING, Batch, Capacity
from crossrank.models.layers.plain import Linear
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

    @property
    def num_groups(self) -> int:
        """The equal runs of experts, of which a token may use only some. 1 if it may use all."""
        return checked_groups(self.options.get("groups"), self.num_experts, self.top_k)[0]

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.route(x, self.gate, self.top_k, num_shared=self.num_shared, **self.options)

    @functools.cached_property
    def linear(self) -> Linear:
        """The first half of a call, with float32 results. `choose` is the second."""
        return Linear((self.gate,), self.options.get("logit_bias"), self.options.get("invariant", False))

    def choose(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return kernels.router_topk(logits, self.top_k, num_shared=self.num_shared, **self._choosing)

    @functools.cached_property
    def _choosing(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name not in ("logit_bias", "invariant")}


@dataclass(frozen=True)
class Experts:
    shard: Shard
    w13: Tensor | Weight
    w2: Tensor | Weight
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    activation: Activation = field(default_factory=Activation)

    @property
    def stacks(self) -> list[Tensor | Weight]:
        """All that has a part for each expert."""
        return [each for each in (self.w13, self.w2, self.up_bias, self.down_bias) if each is not None]

    def __call__(self, x: Tensor, ids: Tensor, scores: Tensor, first_expert: int = 0) -> Tensor:
        if self.shard.invariant and self.shard.num_parts > 1:
            slot_to_row, row_to_slot, sizes = kernels.expert_index(
                ids - first_expert if first_expert else ids, len(self.w2)
            )
            rows = self._multiply(kernels.expand_rows(x, row_to_slot, ids.shape[1]), sizes)
            return self.shard.join(kernels.combine_rows(rows, slot_to_row, scores), x.shape[1])
        return kernels.routed_experts(
            x, self.w13, self.w2, ids, scores, first_expert=first_expert,
            up_bias=self.up_bias, down_bias=self.down_bias, activation=self.activation, invariant=self.shard.invariant,
        )  # fmt: skip

    def across(
        self, ep: ExpertParallel, x: Tensor, ids: Tensor, scores: Tensor, shared: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """Collective: the result of all ranks' whole experts."""
        return ep.run_experts(
            x, ids, scores, self.w13, self.w2, up_bias=self.up_bias, down_bias=self.down_bias,
            activation=self.activation, invariant=self.shard.invariant, shared=shared,
        )  # fmt: skip

    def _multiply(self, rows: Tensor, sizes: Tensor) -> Tensor:
        multiply = functools.partial(kernels.grouped_matmul, sizes=sizes, invariant=True)
        inner = multiply(rows, self.w13, bias=self.up_bias, activation=self.activation)
        return multiply(self.shard.join(inner, self.w2.shape[2]), self.w2, bias=self.down_bias)


@dataclass(frozen=True)
class SplitExperts:
    """Tensor mode: each rank has some columns of every expert, so the load is even whichever experts are chosen."""

    router: Router
    experts: Experts
    shared: Experts | None  # apart only where their format is another, or data mode's sum must be matched

    @functools.cached_property
    def shared_weight(self) -> Tensor | Weight | None:
        """A shared expert's gate and up rows."""
        return (self.shared or self.experts).w13[-1] if self.router.num_shared else None

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        return self.apply(x, *self.router(x))

    def apply(self, x: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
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
    directory: Directory | None = None  # if the experts can move

    def connect(self, decode: ExpertParallel, prefill: ExpertParallel, directory: Directory | None) -> None:
        self._decode, self._prefill, self.directory = decode, prefill, directory

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        (scores, ids), k, is_decode = self.router(x), self.router.top_k, batch.starts is None
        ep = self._decode if is_decode else self._prefill
        chosen = ids if self.shared is None else ids[:, :k]
        if self.directory is not None:
            chosen = self.directory.choose(chosen)
        if self.experts.shard.invariant:
            routed = self._slot_by_slot(ep, x, chosen, scores[:, :k])
            return routed if self.shared is None else self._shared(x, ids, scores).add_(routed)
        if self.shared is None:
            return self.experts.across(ep, x, chosen, scores)
        return self.experts.across(ep, x, chosen, scores[:, :k], functools.partial(self._shared, x, ids, scores))

    def _shared(self, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        assert self.shared is not None
        return self.shared(x, ids[:, self.router.top_k :], scores[:, self.router.top_k :], self.router.num_experts)

    def _slot_by_slot(self, ep: ExpertParallel, x: Tensor, ids: Tensor, scores: Tensor) -> Tensor:
        """Combine's order follows the experts' ranks and hosts. So each slot travels as a token, and is added here."""
        slots = x.repeat_interleave(ids.shape[1], 0)
        rows = self.experts.across(ep, slots, ids.reshape(-1, 1), scores.new_ones(len(slots), 1))
        return kernels.combine_rows(rows, None, scores)


def connect(layers: list[DispatchedExperts], shard: Shard, capacity: Capacity) -> list[ExpertParallel]:
    """Collective: all layers share one low-latency exchange for decode, and one high-throughput one for prefill.

    The exchanges take physical ids, since each layer has a placement of its own.
    """
    router, group = layers[0].router, shard.peers
    placement = shard.placement(router.num_experts)
    copies = router.top_k if shard.invariant else 1
    exchange = functools.partial(
        ExpertParallel,
        num_experts=router.num_experts + placement.num_redundant,
        hidden=router.gate.shape[1],
        top_k=router.top_k // copies,
        dtype=router.gate.dtype,
        layout="packed",
    )
    max_batch = capacity.num_seats + -capacity.num_seats % DECODE_PADDING
    decode = exchange(group, max_tokens=copies * max_batch, mode="low_latency")
    prefill = exchange(group, max_tokens=copies * capacity.step_tokens, mode="high_throughput", reserve_views=False)
    for layer in layers:
        directory = None if shard.redundant_experts is None else Directory(placement, group.rank, group.device)
        layer.connect(decode, prefill, directory)
    return [decode, prefill]
