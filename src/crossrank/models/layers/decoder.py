"""The stack of layers that every family fills in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from crossrank.ep import ExpertParallel
from crossrank.models.batch import Batch, CacheSpec, Capacity
from crossrank.models.layers.attention import Attention
from crossrank.models.layers.experts import DispatchedExperts
from crossrank.models.layers.latent import LatentAttention
from crossrank.models.layers.mlp import Mlp, connect_experts, dispatched
from crossrank.models.layers.output import Output
from crossrank.models.layers.plain import Norm
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.shard import Shard


class Mixer(Protocol):
    """Attention or the delta rule."""

    cache_spec: CacheSpec
    output: Output  # applied by the caller, to the tokens that it still needs

    def __call__(self, x: Tensor, batch: Batch, cache: tuple[Tensor, ...]) -> Tensor: ...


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
        residual = self.vocabulary.embed(tokens)
        x = self.layers[0].mixer_norm(residual)
        next_norms = [layer.mixer_norm for layer in self.layers[1:]] + [self.final_norm]
        for layer, cache, next_norm in zip(self.layers, caches, next_norms, strict=True):
            x = layer.mixer(x, batch, cache)
            if layer is self.layers[-1] and batch.outputs is not None:
                # The other tokens have now left in the caches all that later steps need of them.
                x, residual = x[batch.outputs], residual[batch.outputs]
            x, residual = self.shard.add_and_norm(layer.mixer.output(x), residual, layer.mlp_norm)
            x, residual = self.shard.add_and_norm(layer.mlp(x, batch), residual, next_norm)
        return x
