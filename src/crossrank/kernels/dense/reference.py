"""The definition, for x [tokens, K], weight [N, K] and out [tokens, N], which has x's dtype or is float32."""

from torch import Tensor

from crossrank.kernels.weight.storage import Storage


def linear(x: Tensor, weight: Tensor | Storage, bias: Tensor | None, invariant: bool, out: Tensor) -> None:
    product = x.float() @ weight.float().T
    out.copy_(product if bias is None else product + bias.float())
