"""The plain layers."""

from dataclasses import dataclass

from torch import Tensor

from crossrank import kernels
from crossrank.models.loading.weights import Weights


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.linear(x, self.weight, self.bias)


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
