"""The plain layers."""

import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.kernels import Weight
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.weights import Weights, are_alike


@dataclass(frozen=True)
class Linear:
    """Several projections of one input, side by side. Neighbours in one format share a weight, and so a launch."""

    weights: tuple[Tensor | Weight, ...]
    bias: Tensor | None
    invariant: bool
    lead: int = 0  # columns of another rank, with which a quantised weight's first chunk begins; they meet zeros

    @classmethod
    def load(cls, weights: Weights, *pieces: Matrix, bias: Tensor | None = None, multiple: int = 1) -> "Linear":
        """Rows of zeros bring the result's width to a `multiple`."""
        lead, runs = max(piece.lead for piece in pieces), list[list[Matrix]]()
        for piece in pieces:
            if not (runs and are_alike(runs[-1][0], piece)):
                runs.append([])
            runs[-1].append(piece.with_lead(lead))
        kept = []
        for run in runs:
            *rows, height = itertools.accumulate(map(len, run), initial=0)
            height += -sum(map(len, pieces)) % multiple if run is runs[-1] else 0
            placed = [(0, row, piece) for row, piece in zip(rows, run, strict=True)]
            kept.append(weights.join((height, run[0].shape[1]), placed))
        return cls(tuple(kept), bias, weights.invariant, lead)

    @property
    def is_one_product(self) -> bool:
        return len(self.weights) == 1 and not self.lead

    def __call__(self, x: Tensor) -> Tensor:
        if self.lead:
            x = torch.nn.functional.pad(x, (self.lead, 0))
        if len(self.weights) == 1:
            return kernels.linear(x, self.weights[0], self.bias, invariant=self.invariant)
        widths = [len(weight) for weight in self.weights]
        out = x.new_empty(*x.shape[:-1], sum(widths))
        biases = [None] * len(widths) if self.bias is None else self.bias.split(widths)
        for weight, bias, columns in zip(self.weights, biases, out.split(widths, -1), strict=True):
            kernels.linear(x, weight, bias, out=columns, invariant=self.invariant)
        return out


@dataclass(frozen=True)
class Norm:
    """x / sqrt(mean(x²) + eps) · (weight + offset)"""

    weight: Tensor
    eps: float
    offset: float

    @classmethod
    def load(cls, weights: Weights, name: str, size: int, eps: float, offset: float = 0.0) -> "Norm":
        return cls(weights.keep(weights.stored(f"{name}.weight", size, typical=1 - offset)), eps, offset)

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps, offset=self.offset)
