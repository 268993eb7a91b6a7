"""The definitions. w13 is [E, 2I, H], gate rows first; w2 is [E, H, I]; ids are int32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.kernels.gating import apply_gating
from crossrank.kernels.weight.storage import Storage


def routed_experts(
    x: Tensor, w13: Tensor | Storage, w2: Tensor | Storage, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    """An implementation that groups the slots by expert may round each slot's row to x's dtype before the sum."""
    rows = x.new_zeros(*ids.shape, x.shape[1], dtype=torch.float32)
    for expert in range(w13.shape[0]):
        tokens, slots = torch.where(ids == first_expert + expert)
        inner = apply_gating(_product(x[tokens], w13, b13, expert), gating).to(x.dtype)
        rows[tokens, slots] = _product(inner, w2, b2, expert) * weights[tokens, slots, None]
    out.copy_(rows.sum(1))


def _product(x: Tensor, weight: Tensor | Storage, bias: Tensor | None, expert: int) -> Tensor:
    matrix = (
        weight.part(range(expert, expert + 1)).float()[0] if isinstance(weight, Storage) else weight[expert].float()
    )
    return x.float() @ matrix.T + (0 if bias is None else bias[expert].float())


def gather_weights(weight: Tensor, ids: Tensor, out: Tensor) -> None:
    """weight is [E, N, K], ids [n] and out [n, N, K]."""
    known = (ids >= 0) & (ids < len(weight))
    out[known] = weight[ids[known]]
    out[~known] = 0
