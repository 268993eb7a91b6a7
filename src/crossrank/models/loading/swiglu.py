"""SwiGLU weights, from any published layout into the one that the kernels take."""

from typing import NamedTuple

from torch import Tensor

from crossrank.models.loading.weights import Weights

_STACKED = ("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")
_SEPARATE = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class Swiglu(NamedTuple):
    """The stored weights of n layers of width I."""

    gate: Tensor  # [n, I, H]
    up: Tensor  # [n, I, H]
    down: Tensor  # [n, H, I]

    def split(self, width: int) -> list["Swiglu"]:
        """Narrower layers whose results add up to this one's."""
        parts = self.gate.split(width, 1), self.up.split(width, 1), self.down.split(width, 2)
        return [Swiglu(*part) for part in zip(*parts, strict=True)]


def stored_mlp(weights: Weights, name: str, hidden: int, width: int, parts: tuple[str, ...] = _SEPARATE[0]) -> Swiglu:
    shapes = (width, hidden), (width, hidden), (hidden, width)
    pairs = zip(parts, shapes, strict=True)
    return Swiglu(*(weights.stored(f"{name}.{part}.weight", *shape)[None] for part, shape in pairs))


def stored_experts(weights: Weights, name: str, hidden: int, width: int, count: int, own: range) -> list[Swiglu]:
    """The experts in `own`, whether all `count` are stacked in two tensors or each has three of its own."""
    firsts = *(gate_up for gate_up, _ in _STACKED), *(f"experts.0.{gate}.weight" for gate, _, _ in _SEPARATE)
    if (layout := weights.choose(*(f"{name}.{first}" for first in firsts))) >= len(_STACKED):
        parts = _SEPARATE[layout - len(_STACKED)]
        return [stored_mlp(weights, f"{name}.experts.{expert}", hidden, width, parts) for expert in own]
    rows = weights.stored(f"{name}.{_STACKED[layout][0]}", count, 2 * width, hidden)[own.start : own.stop]
    columns = weights.stored(f"{name}.{_STACKED[layout][1]}", count, hidden, width)[own.start : own.stop]
    return [Swiglu(rows[:, :width], rows[:, width:], columns)]


def keep_stacked(weights: Weights, layers: list[Swiglu], hidden: int, columns: slice) -> tuple[Tensor, Tensor]:
    """w13 [n, 2I, H] and w2 [n, H, I] of these columns. A layer that lacks some of them gets zeros."""
    counts, width = [len(layer.gate) for layer in layers], columns.stop - columns.start
    w13, w2 = weights.empty((sum(counts), 2 * width, hidden)), weights.empty((sum(counts), hidden, width))
    for layer, rows, down in zip(layers, w13.split(counts), w2.split(counts), strict=False):
        weights.fill(rows[:, :width], layer.gate[:, columns])
        weights.fill(rows[:, width:], layer.up[:, columns])
        weights.fill(down, layer.down[:, :, columns])
    return w13, w2
