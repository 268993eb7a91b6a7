"""An embedding from a quantised table, which can then be the output head too."""

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, as_int32, check
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.lookup import reference
from crossrank.kernels.weight import Weight, check_weight

_look_up = kernel(reference.look_up, "out")


def look_up(ids: Tensor, table: Weight, scale: float, dtype: torch.dtype) -> Tensor:
    """The rows `ids` [T] of table [N, K], times `scale`. An id outside them gives zeros."""
    (count,), (_, width) = check("ids", ids, (None,), INTEGERS), check_weight("table", table, (None, None))
    out = torch.empty(count, width, dtype=dtype, device=ids.device)
    if out.numel():
        _look_up(as_int32(ids), table.internals, float(scale), out)
    return out
