"""One rank's product, accumulated in float32."""

from torch import Tensor

from crossrank import kernels
from crossrank.kernels.weight import weight_of
from crossrank.kernels.weight.storage import Storage

_MOST_STREAMED_ROWS = 2  # up to here `kernels.linear` beats cuBLAS


def multiply(a: Tensor, b: Tensor | Storage, out: Tensor) -> None:
    """The last strides of `a` and `out`, and one of `b`'s, are 1. `out` has their dtype or is float32."""
    if not out.numel() or not a.shape[1]:
        out.zero_()
    elif isinstance(b, Storage):
        kernels.linear(a, weight_of(b), out_dtype=out.dtype, out=out)
    elif a.is_cpu:
        from crossrank.fused.cpu import panels
        from crossrank.kernels.cpu.rows import Rows

        panels.multiply(Rows.of(a), len(a), b, Rows.of(out))
    else:
        from crossrank.kernels.dense.cuda import library

        if b.stride(0) == 1 and len(a) <= _MOST_STREAMED_ROWS or not library.can_reach(a, b, out):
            kernels.linear(a, b.T, out_dtype=out.dtype, out=out)
        else:
            library.multiply(a, b, out)
