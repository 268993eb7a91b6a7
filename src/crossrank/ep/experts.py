"""A rank's experts, as `ExpertParallel.run_experts` takes them, and their step between a dispatch and a combine."""

from typing import NamedTuple

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import check
from crossrank.ep.settings import Settings
from crossrank.kernels import Activation, Weight
from crossrank.kernels.gating import gating_of
from crossrank.kernels.weight import check_weight


class Experts(NamedTuple):
    w13: Tensor | Weight  # [L, 2I, H]
    w2: Tensor | Weight  # [L, H, I]
    up_bias: Tensor | None
    down_bias: Tensor | None
    activation: Activation | None
    invariant: bool

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self[:4] if isinstance(each, Tensor)]

    def check(self, settings: Settings, device: torch.device) -> None:
        """All that the products would refuse, since by then the tokens have been sent."""
        count, hidden, dtypes = settings.num_local, settings.hidden, (settings.dtype,)
        width = check_weight("w2", self.w2, (count, hidden, None), dtypes)[2]
        check_weight("w13", self.w13, (count, 2 * width, hidden), dtypes)
        for name, bias, size in ("up_bias", self.up_bias, 2 * width), ("down_bias", self.down_bias, hidden):
            if bias is not None:
                check(name, bias, (count, size), dtypes)
        for name, part in ("w13", self.w13), ("w2", self.w2), ("up_bias", self.up_bias), ("down_bias", self.down_bias):
            if part is not None and part.device != device:
                raise ValueError(f"{name} is on {part.device}, but the group is on {device}")
        gating_of(self.activation)

    def on_sorted(self, rows: Tensor, counts: Tensor, offsets: Tensor | None) -> Tensor:
        """Overwrite rows that are sorted by expert with their results."""
        inner = kernels.grouped_matmul(
            rows, self.w13, counts, offsets=offsets, swiglu=True, bias=self.up_bias, activation=self.activation,
            invariant=self.invariant,
        )  # fmt: skip
        return kernels.grouped_matmul(
            inner, self.w2, counts, offsets=offsets, out=rows, bias=self.down_bias, invariant=self.invariant
        )

    def on_tokens(self, tokens: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its slots here."""
        return kernels.routed_experts(
            tokens, self.w13, self.w2, ids, weights, up_bias=self.up_bias, down_bias=self.down_bias,
            activation=self.activation, invariant=self.invariant,
        )  # fmt: skip
