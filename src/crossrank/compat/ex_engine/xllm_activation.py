"""Gated activations."""

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["act_and_mul", "gelu_and_mul", "silu_and_mul"]


@checking_memory
def silu_and_mul(out: Tensor, x: Tensor) -> None:
    kernels.act_and_mul(x, "silu", out=out)


@checking_memory
def gelu_and_mul(out: Tensor, x: Tensor) -> None:
    kernels.act_and_mul(x, "gelu", out=out)


@checking_memory
def act_and_mul(out: Tensor, x: Tensor, mode: str) -> None:
    """The mode is "silu", "gelu" or "gelu_tanh", which transformers calls "gelu_pytorch_tanh"."""
    kernels.act_and_mul(x, "gelu_tanh" if mode == "gelu_pytorch_tanh" else mode, out=out)
