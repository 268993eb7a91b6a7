"""The embedding and the output head, with the vocabulary split across ranks."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.models.loading.config import Config
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


class Vocabulary:
    def __init__(
        self, config: Config, weights: Weights, shard: Shard, root: str, *, scale: float = 1.0, logit_scale: float = 1.0
    ) -> None:
        self.size, self.hidden = config.count("vocab_size"), config.count("hidden_size")
        self.logit_scale = logit_scale
        part_size = -(-self.size // (8 * shard.num_parts)) * 8  # equal and aligned, so the last may end in zeros
        self._shard, self._first = shard, shard.part * part_size

        def stored(name: str, typical: float | None = None) -> Tensor:
            return weights.stored(name, self.size, self.hidden, typical=typical)[self._first :][:part_size]

        def own_rows(name: str, typical: float | None) -> Tensor:
            weights.fill(rows := weights.empty((part_size, self.hidden)), stored(name, typical))
            return rows

        # As in transformers: tied weights may be stored under either name, and two that differ are both used.
        table, head, tied = f"{root}.embed_tokens.weight", "lm_head.weight", config.flag("tie_word_embeddings")
        if tied and weights.has(head):
            if weights.has(table):
                tied = weights.device.type != "meta" and torch.equal(stored(table), stored(head))
            else:
                table = head
        self._table = own_rows(table, 0.0)
        self._head = self._table if tied else own_rows(head, None)
        self._scale = weights.keep(torch.tensor([scale]), dtype=torch.float32)

    def embed(self, tokens: Tensor) -> Tensor:
        """Each rank gives zeros for the tokens that others hold."""
        rows = tokens - self._first if self._first else tokens
        return self._shard.sum(kernels.combine_rows(self._table, rows[:, None], self._scale.expand(len(rows), 1)))

    def logits(self, x: Tensor) -> Tensor:
        """float32 [T, size] on every rank, still to be multiplied by `logit_scale`."""
        parts = self._shard.stack(kernels.linear(x, self._head, out_dtype=torch.float32))
        return parts.transpose(0, 1).flatten(1)[:, : self.size]
