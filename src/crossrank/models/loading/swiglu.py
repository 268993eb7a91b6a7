"""SwiGLU weights, from any published layout into the one that the kernels take."""

import itertools
from typing import NamedTuple

from torch import Tensor

from crossrank.kernels import Weight
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.policy import Role
from crossrank.models.loading.weights import Weights, are_alike
from crossrank.models.shard import Shard
from crossrank.numerics.quantized import CHUNK

_STACKED = ("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")
_SEPARATE = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Swiglu(NamedTuple):
    """The stored weights of n layers of width I."""

    gate: Matrix  # [n, I, H]
    up: Matrix  # [n, I, H]
    down: Matrix  # [n, H, I]

    @property
    def is_quantized(self) -> bool:
        return any(matrix.whole_scheme for matrix in self)

    def stacks_with(self, other: "Swiglu") -> bool:
        return all(map(are_alike, self, other))

    def split(self, width: int) -> list["Swiglu"]:
        """Layers of at most this width, whose results add up to this one's."""
        if self.is_quantized and self.gate.shape[1] > width:
            width = width // CHUNK * CHUNK or width
        parts = self.gate.split(width, 1), self.up.split(width, 1), self.down.split(width, 2)
        return [Swiglu(*part) for part in zip(*parts, strict=True)]


def stored_mlp(
    weights: Weights, name: str, hidden: int, width: int, parts: tuple[str, ...] = _SEPARATE[0], role: Role = "layer"
) -> Swiglu:
    shapes = (width, hidden), (width, hidden), (hidden, width)
    pairs = zip(parts, shapes, strict=True)
    return Swiglu(*(weights.matrix(f"{name}.{part}.weight", *shape, role=role)[None] for part, shape in pairs))


def stored_experts(weights: Weights, name: str, hidden: int, width: int, count: int, own: range) -> list[Swiglu]:
    """The experts in `own`, whether all `count` are stacked in two tensors or each has three of its own."""
    firsts = *(gate_up for gate_up, _ in _STACKED), *(f"experts.0.{gate}.weight" for gate, _, _ in _SEPARATE)
    if (layout := weights.choose(*(f"{name}.{first}" for first in firsts))) >= len(_STACKED):
        parts = _SEPARATE[layout - len(_STACKED)]
        # A rank without experts still needs to know their format.
        layers = [stored_mlp(weights, f"{name}.experts.{e}", hidden, width, parts, "expert") for e in own or [0]]
        return layers if own else [Swiglu(*(matrix[:0] for matrix in layers[0]))]
    rows = weights.matrix(f"{name}.{_STACKED[layout][0]}", count, 2 * width, hidden, role="expert")[
        own.start : own.stop
    ]
    columns = weights.matrix(f"{name}.{_STACKED[layout][1]}", count, hidden, width, role="expert")[own.start : own.stop]
    return [Swiglu(rows[:, :width], rows[:, width:], columns)]


def interleaved_experts(weights: Weights, name: str, hidden: int, width: int, count: int, own: range) -> list[Swiglu]:
    """As gpt-oss has them: each gate row is followed by its up row, and plain matrices are stored transposed."""
    rows, columns = (
        weights.matrix(f"{name}.experts.{part}", count, *shape, role="expert", transposed=True)[own.start : own.stop]
        for part, shape in (("gate_up_proj", (2 * width, hidden)), ("down_proj", (hidden, width)))
    )
    return [Swiglu(rows[:, 0::2], rows[:, 1::2], columns)]


class Cut(NamedTuple):
    """A rank's part of a SwiGLU: some inner columns, and of the down projection some rows and columns."""

    inner: slice
    inner_size: int  # with padding
    down: tuple[slice, slice]
    down_shape: tuple[int, int]

    @staticmethod
    def of(shard: Shard, hidden: int, width: int, quantized: bool) -> "Cut":
        if shard.invariant:
            (inner, size), (rows, height) = shard.equal_part(width), shard.equal_part(hidden)
            return Cut(inner, size, (rows, slice(None)), (height, width))
        inner = shard.columns(width, quantized)
        return Cut(inner, size := inner.stop - inner.start, (slice(None), inner), (hidden, size))


def keep_stacked(weights: Weights, layers: list[Swiglu], cut: Cut) -> tuple[Tensor | Weight, Tensor | Weight]:
    """w13 [n, 2I, H] and w2 [n, H, I] of this cut. A layer that is narrower gets zeros."""
    *firsts, count = itertools.accumulate((len(layer.gate) for layer in layers), initial=0)
    hidden, size, placed = layers[0].down.shape[1], cut.inner_size, list(zip(firsts, layers, strict=True))
    rows = [(first, 0, layer.gate[:, cut.inner]) for first, layer in placed]
    rows += [(first, size, layer.up[:, cut.inner]) for first, layer in placed]
    down = [(first, 0, layer.down[:, *cut.down]) for first, layer in placed]
    return weights.join((count, 2 * size, hidden), rows), weights.join((count, *cut.down_shape), down)
