"""Which kernel serves a dense product with a quantised weight."""

from torch import Tensor

from crossrank.kernels.weight.cuda import library, matrices, tiles, vectors
from crossrank.kernels.weight.storage import Storage


def linear(x: Tensor, weight: Storage, bias: Tensor | None, invariant: bool, out: Tensor) -> None:
    if invariant:
        return matrices.multiply(x, matrices.decoded(weight), None, out, bias)
    if len(x) <= tiles.MOST_VECTORS:
        return vectors.linear(x, weight, bias, out)
    if count := library.num_rows(x, weight, out) if bias is None else 0:
        library.multiply(x[:count], weight, out[:count])
        x, out = x[count:], out[count:]
    if len(x):
        matrices.multiply(x, weight, None, out, bias)
