"""The embedding and the output head, with the vocabulary split across ranks."""

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.kernels import Weight
from crossrank.kernels.lookup import look_up
from crossrank.kernels.weight.matrix import Matrix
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

        def stored(name: str, typical: float | None = None) -> Matrix:
            whole = weights.matrix(name, self.size, self.hidden, role="vocabulary", typical=typical)
            return whole[self._first :][:part_size]

        def own_rows(name: str, typical: float | None) -> Tensor | Weight:
            return weights.join((part_size, self.hidden), [(0, 0, stored(name, typical))])

        # As in transformers: tied weights may be stored under either name, and two that differ are both used.
        table, head, tied = f"{root}.embed_tokens.weight", "lm_head.weight", config.flag("tie_word_embeddings")
        if tied and weights.has(head):
            if weights.has(table):
                may_match = weights.device.type != "meta" and not weights.is_quantized(head)
                tied = may_match and torch.equal(stored(table).plain(), stored(head).plain())
            else:
                table = head
        self._table = own_rows(table, 0.0)
        self.head = self._table if tied else own_rows(head, None)
        self._scale, self._scales = scale, weights.keep(torch.tensor([scale]), dtype=torch.float32)
        self._dtype = weights.dtype

    def embed(self, tokens: Tensor) -> Tensor:
        """Each rank gives zeros for the tokens that others hold."""
        rows = tokens - self._first if self._first else tokens
        if isinstance(self._table, Weight):
            return self._shard.sum(look_up(rows, self._table, self._scale, self._dtype))
        return self._shard.sum(kernels.combine_rows(self._table, rows[:, None], self._scales.expand(len(rows), 1)))

    def logits(self, x: Tensor) -> Tensor:
        """float32 [T, size] on every rank, still to be multiplied by `logit_scale`."""
        parts = self._shard.stack(
            kernels.linear(x, self.head, out_dtype=torch.float32, invariant=self._shard.invariant)
        )
        return parts.transpose(0, 1).flatten(1)[:, : self.size]
