"""The dense layer on the CPU."""

from torch import Tensor

from crossrank.kernels.cpu.groups import Groups
from crossrank.kernels.cpu.products import multiply
from crossrank.kernels.cpu.rows import Rows
from crossrank.kernels.weight.storage import Storage


def linear(x: Tensor, weight: Tensor | Storage, bias: Tensor | None, invariant: bool, out: Tensor) -> None:
    multiply(Rows.of(x), weight, Rows.of(out), Groups(x.shape[0]), bias=bias, invariant=invariant)
