"""The stack of layers that every family fills in."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from crossrank.models.batch import Batch, Capacity
from crossrank.models.layers.mlp import Mlp, connect_experts
from crossrank.models.layers.plain import Linear, Norm
from crossrank.models.layers.vocabulary import Vocabulary
from crossrank.models.shard import Shard


class Mixer(Protocol):
    """Attention or the delta rule. It owns its cache, of `token_bytes` a token and `seat_bytes` a sequence."""

    token_bytes: int
    seat_bytes: int
    output: Linear  # applied by the caller, to the tokens that it still needs

    def allocate(self, capacity: Capacity) -> None: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...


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

    def allocate(self, capacity: Capacity) -> None:
        """Collective: make the caches, and in data mode the buffers for dispatch."""
        for layer in self.layers:
            layer.mixer.allocate(capacity)
        connect_experts([layer.mlp for layer in self.layers], self.shard, capacity)

    def __call__(self, tokens: Tensor, batch: Batch) -> Tensor:
        """`vocabulary.logits` of the batch's outputs."""
        residual = self.vocabulary.embed(tokens)
        x = self.layers[0].mixer_norm(residual)
        next_norms = [layer.mixer_norm for layer in self.layers[1:]] + [self.final_norm]
        for layer, next_norm in zip(self.layers, next_norms, strict=True):
            x = layer.mixer(x, batch)
            if layer is self.layers[-1] and batch.outputs is not None:
                # The other tokens have now left in the caches all that later steps need of them.
                x, residual = x[batch.outputs], residual[batch.outputs]
            x, residual = self.shard.add_and_norm(layer.mixer.output(x), residual, layer.mlp_norm)
            x, residual = self.shard.add_and_norm(layer.mlp(x, batch), residual, next_norm)
        return self.vocabulary.logits(x)
