"""The definition, for int32 ids [T], table [N, K] and out [T, K]."""

from torch import Tensor

from crossrank.kernels.weight.storage import Storage


def look_up(ids: Tensor, table: Storage, scale: float, out: Tensor) -> None:
    known = (ids >= 0) & (ids < table.shape[0])
    out[known] = (table.float()[ids[known]] * scale).to(out.dtype)
    out[~known] = 0
