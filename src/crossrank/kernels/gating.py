"""What lies between an expert's two products."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crossrank.checks import check_choice

FUNCTIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2")
GATES = ("halves", "interleaved", "none")


@dataclass(frozen=True)
class Activation:
    """function(gate) · (up + up_offset). The default is SwiGLU.

    `gate` says where the first product puts gate and up: in its "halves", or "interleaved" with the gate first. With
    "none" the result is function(product). "silu" is g · sigmoid(alpha · g). `limit` clamps up on both sides and the
    gate from above: before the function, or with `clamp_after` after it.
    """

    function: str = "silu"
    gate: str = "halves"
    alpha: float = 1.0
    limit: float = math.inf
    clamp_after: bool = False
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        check_choice("function", self.function, FUNCTIONS)
        check_choice("gate", self.gate, GATES)
        if not self.limit > 0:
            raise ValueError(f"limit must be positive, not {self.limit}")
        if self.alpha != 1 and self.function != "silu":
            raise ValueError(f"alpha goes with 'silu', not with {self.function!r}")
        if self.up_offset != 0 and self.gate == "none":
            raise ValueError("up_offset goes with a gate")

    @property
    def is_swiglu(self) -> bool:
        plain = self.alpha == 1 and self.limit == math.inf and self.up_offset == 0
        return plain and self.function == "silu" and self.gate == "halves"

    @property
    def arguments(self) -> tuple[str, str, float, float, bool, float]:
        """As the kernels take them."""
        return self.function, self.gate, float(self.alpha), float(self.limit), self.clamp_after, float(self.up_offset)


SWIGLU = 1.0, math.inf, 0.0


def gating_of(activation: Activation | None) -> tuple[float, float, float]:
    """(alpha, limit, up_offset), for the products that apply SwiGLU to their own results."""
    if activation is None:
        return SWIGLU
    if not isinstance(activation, Activation):
        raise TypeError(f"activation must be an Activation, not {activation!r}")
    if activation.function != "silu" or activation.gate != "halves" or activation.clamp_after or not activation.alpha:
        raise ValueError(f"only alpha (not 0), limit and up_offset may be set here; expert_mlp takes {activation}")
    return float(activation.alpha), float(activation.limit), float(activation.up_offset)


def apply_gating(product: Tensor, gating: Sequence[float]) -> Tensor:
    """The definition."""
    (gate, up), (alpha, limit, up_offset) = product.chunk(2, -1), gating
    gate, up = gate.clamp(max=limit), up.clamp(-limit, limit) + up_offset
    return (torch.nn.functional.silu(gate) if alpha == 1 else gate * (alpha * gate).sigmoid()) * up
