"""The product that ends a mixer, whose input is split across the ranks by heads."""

from torch import Tensor

from crossrank.kernels.projection import can_project, project
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.layers.plain import Linear
from crossrank.models.loading.weights import Weights
from crossrank.models.shard import Shard


class Output:
    """It gives this rank's term of the result, or for an invariant shard the whole."""

    def __init__(self, weights: Weights, shard: Shard, matrix: Matrix, own: slice, bias: Tensor | None = None) -> None:
        self._shard, (self._height, self._depth) = shard, matrix.shape
        if not shard.invariant:
            kept = None if bias is None or shard.part else weights.keep(bias)
            self.linear = Linear.load(weights, matrix[:, own], bias=kept)
            return
        rows, size = shard.equal_part(self._height)
        kept = None if bias is None else weights.keep_padded(bias[rows], size)
        self.linear = Linear((weights.join((size, self._depth), [(0, 0, matrix[rows])]),), kept, invariant=True)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._shard.invariant:
            return self.linear(x)
        x, [weight] = self._shard.join(x, self._depth), self.linear.weights
        if can_project(x, weight, invariant=True):  # the weight then arrives while the mixer's small kernels run
            return self._shard.join(project(x, weight, self.linear.bias, invariant=True), self._height)
        return self._shard.join(self.linear(x), self._height)
