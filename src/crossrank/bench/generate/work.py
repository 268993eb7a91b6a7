"""The least work that a step must do, counted from a model's shapes."""

import torch

from crossrank.engine.setup import Setup
from crossrank.models.families import build_model
from crossrank.models.layers.attention import Attention, head_size
from crossrank.models.layers.mlp import SplitExperts
from crossrank.models.loading.tensors import RandomTensors
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


class Work:
    def __init__(self, setup: Setup) -> None:
        config, meta = setup.checkpoint.config, torch.device("meta")
        weights = Weights(RandomTensors(meta), meta, setup.dtype)
        model = build_model(config, weights, Shard("tensor", 0, 1))
        routed = [layer.mlp for layer in model.layers if isinstance(layer.mlp, SplitExperts)]
        if not routed:
            raise ValueError("this benchmark's floors are for models with experts; --only serving takes a dense one")
        experts = routed[-1]
        self.weight_bytes, self._itemsize = weights.num_bytes, setup.dtype.itemsize
        self.num_experts, self.top_k = len(experts.w2) - experts.num_shared, experts.top_k
        self._head_bytes = model.vocabulary.size * model.vocabulary.hidden * self._itemsize
        self._expert_bytes = len(routed) * (experts.w13[0].nbytes + experts.w2[0].nbytes)  # one in every layer
        num_tables = 1 if config.flag("tie_word_embeddings") else 2
        self._dense_bytes = self.weight_bytes - num_tables * self._head_bytes - self.num_experts * self._expert_bytes
        # Only a prompt's last token goes through what follows the last layer's attention.
        self._skipped_bytes = model.layers[-1].mixer.output.weight.nbytes
        self._skipped_bytes += (self.top_k + experts.num_shared) * self._expert_bytes // len(routed)
        self._token_bytes = sum(spec.token_bytes for spec in model.cache_specs)
        self._seat_bytes = sum(spec.sequence_bytes for spec in model.cache_specs)
        num_attention_layers = sum(isinstance(layer.mixer, Attention) for layer in model.layers)
        self._pair_flops = 4 * num_attention_layers * config.count("num_attention_heads") * head_size(config)

    def decode_bytes(self, batch_size: int, context: int, experts_used: float) -> float:
        """The weights that a step reads, its sequences' caches, and their states, which it also writes."""
        weights = self._dense_bytes + self._head_bytes + experts_used * self._expert_bytes
        return weights + batch_size * (context * self._token_bytes + 2 * self._seat_bytes)

    def prefill_flops(self, length: int) -> float:
        """In the products with weights and in causal attention. The delta rule's own, under 2%, are left out."""
        weights = (self._dense_bytes + self.top_k * self._expert_bytes - self._skipped_bytes) / self._itemsize
        return 2 * weights * length + self._pair_flops * length * (length + 1) / 2
