"""The least work that a step must do, counted from a model's shapes."""

import math

from crossrank.engine.setup import Setup
from crossrank.models.layers.attention import head_size
from crossrank.models.layers.experts import SplitExperts
from crossrank.models.layers.mlp import routed_part


class Work:
    def __init__(self, setup: Setup) -> None:
        config, (model, loaded) = setup.checkpoint.config, setup.outline()
        self.weight_bytes = loaded.num_bytes
        routed = [mlp for layer in model.layers if isinstance(mlp := routed_part(layer.mlp), SplitExperts)]
        self.num_experts, self.top_k = (routed[-1].router.num_experts, routed[-1].router.top_k) if routed else (0, 0)
        stacks = [weight for mlp in routed for weight in (mlp.experts.w13, mlp.experts.w2)]
        self._expert_bytes = sum(weight.nbytes // len(weight) for weight in stacks)  # one in every layer
        self._head_bytes, num_tables = model.vocabulary.head.nbytes, 1 if config.flag("tie_word_embeddings") else 2
        self._dense_bytes = self.weight_bytes - num_tables * self._head_bytes - self.num_experts * self._expert_bytes
        expert_size = sum(math.prod(weight.shape[1:]) for weight in stacks)
        dense_size = (
            loaded.num_elements - num_tables * math.prod(model.vocabulary.head.shape) - self.num_experts * expert_size
        )
        # Only a prompt's last token goes through what follows the last layer's attention.
        skipped = sum(math.prod(weight.shape) for weight in model.layers[-1].mixer.output.linear.weights)
        if routed:
            skipped += (self.top_k + routed[-1].router.num_shared) * expert_size // len(routed)
        self._token_flops = 2 * (dense_size + self.top_k * expert_size - skipped)
        self._specs = model.cache_specs
        # For each query and key. A latent's count is that of the cheaper form, which expands keys and values first.
        if "kv_lora_rank" in config:
            width = sum(map(config.count, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")))
        else:
            width = 2 * head_size(config)
        self._pair_flops = 2 * config.count("num_attention_heads") * width

    def decode_bytes(self, batch_size: int, context: int, experts_used: float) -> float:
        """The weights that a step reads, its sequences' caches, and their states, which it also writes."""
        weights = self._dense_bytes + self._head_bytes + experts_used * self._expert_bytes
        caches = (
            min(context, spec.window or context) * spec.token_bytes + 2 * spec.sequence_bytes for spec in self._specs
        )
        return weights + batch_size * sum(caches)

    def prefill_flops(self, length: int) -> float:
        """In the products with weights and in causal attention. The delta rule's own, under 2%, are left out."""
        windows = [min(spec.window or length, length) for spec in self._specs if spec.token]
        return self._token_flops * length + self._pair_flops * sum(each * (length - (each - 1) / 2) for each in windows)
