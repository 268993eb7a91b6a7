"""SwiGLU weights, from any published layout into the one that the kernels take."""

from typing import NamedTuple

from torch import Tensor

from crossrank.models.loading.weights import Weights


class Swiglu(NamedTuple):
    """The stored weights of n layers of width I."""

    gate: Tensor  # [n, I, H]
    up: Tensor  # [n, I, H]
    down: Tensor  # [n, H, I]

    def split(self, width: int) -> list["Swiglu"]:
        """Narrower layers whose results add up to this one's."""
        parts = self.gate.split(width, 1), self.up.split(width, 1), self.down.split(width, 2)
        return [Swiglu(*part) for part in zip(*parts, strict=True)]


def stored_mlp(weights: Weights, name: str, hidden: int, width: int) -> Swiglu:
    gate, up = (weights.stored(f"{name}.{part}_proj.weight", width, hidden) for part in ("gate", "up"))
    return Swiglu(gate[None], up[None], weights.stored(f"{name}.down_proj.weight", hidden, width)[None])


def stored_experts(weights: Weights, name: str, hidden: int, width: int, count: int, own: range) -> list[Swiglu]:
    """The experts in `own`, whether all `count` are stacked in two tensors or each has three of its own."""
    stacked = ("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight")
    layout = weights.choose(*(f"{name}.{gate_up}" for gate_up, _ in stacked), f"{name}.experts.0.gate_proj.weight")
    if layout == len(stacked):
        return [stored_mlp(weights, f"{name}.experts.{expert}", hidden, width) for expert in own]
    rows = weights.stored(f"{name}.{stacked[layout][0]}", count, 2 * width, hidden)[own.start : own.stop]
    columns = weights.stored(f"{name}.{stacked[layout][1]}", count, hidden, width)[own.start : own.stop]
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
