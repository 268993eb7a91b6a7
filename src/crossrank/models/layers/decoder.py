"""The stack of layers that every family fills in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from crossrank.ep import ExpertParallel
from crossrank.models.batch import Batch, CacheSpec, Capacity
from crossrank.models.layers.attention import Attention
from crossrank.models.layers.experts import DispatchedExperts, SplitExperts
from crossrank.models.layers.latent import LatentAttention
from crossrank.models.layers.mlp import Mlp, connect_experts, dispatched
from crossrank.models.layers.output import Output
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.layers.residual import Residual
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.shard import Shard


class Mixer(Protocol):
    """Attention or the delta rule."""

    cache_spec: CacheSpec
    input: Linear  # its first product
    output: Output  # applied by the caller, to the tokens that it still needs

    def __call__(self, x: Residual, batch: Batch, cache: tuple[Tensor, ...]) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: Mlp


@dataclass(frozen=True)
class Decoder:
    shard: Shard
    vocabulary: Vocabulary
    layers: list[Layer]
    final_norm: Norm

    @property
    def cache_specs(self) -> list[CacheSpec]:
        return [layer.mixer.cache_spec for layer in self.layers]

    @property
    def dispatched_experts(self) -> list[DispatchedExperts]:
        return dispatched([layer.mlp for layer in self.layers])

    def prepare(self, capacity: Capacity, device: torch.device) -> list[ExpertParallel]:
        """Collective: make the rotary table, and in data mode the exchanges for dispatch, which it returns."""
        for layer in self.layers:
            if isinstance(layer.mixer, Attention | LatentAttention):
                layer.mixer.rotary.extend(capacity.context, device)
        return connect_experts([layer.mlp for layer in self.layers], self.shard, capacity)

    def __call__(self, tokens: Tensor, batch: Batch, caches: Sequence[tuple[Tensor, ...]]) -> Tensor:
        """The hidden states of the batch's outputs, for `vocabulary.logits`."""
        x = Residual(self.shard, self.vocabulary.embed(tokens), self.layers[0].mixer_norm)
        for layer, cache, following in zip(self.layers, caches, [*self.layers[1:], None], strict=True):
            mixed = layer.mixer(x, batch, cache)
            if following is None and batch.outputs is not None:
                # The other tokens have now left in the caches all that later steps need of them.
                mixed = mixed[batch.outputs]
                x.keep(batch.outputs)
            x.add(layer.mixer.output(mixed), layer.mlp_norm)
            x.add(_run_mlp(layer.mlp, x, batch, following), following.mixer_norm if following else self.final_norm)
        return x.normed()


def _run_mlp(mlp: Mlp, x: Residual, batch: Batch, following: Layer | None) -> Tensor:
    """The memory is idle until a token's experts are known, so the router asks for a weight that is sure to be read."""
    if batch.starts is None and isinstance(mlp, SplitExperts) and x.can_project(gate := mlp.router.linear):
        upcoming = mlp.shared_weight
        if upcoming is None and following is not None:
            upcoming = following.mixer.input.weights[0]
        logits = x.project(gate, upcoming=upcoming, out_dtype=torch.float32)
        return mlp.apply(x.normed(), *mlp.router.choose(logits))
    return mlp(x.normed(), batch)
