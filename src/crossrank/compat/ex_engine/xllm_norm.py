"""RMS norms."""

from typing import Any

from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["fused_add_rms_norm", "rms_norm"]


@checking_memory
def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    kernels.rms_norm(x, weight, eps, out=out)


@checking_memory
def fused_add_rms_norm(*args: Any) -> None:
    """(x, residual, weight, eps), in place on both; or (out, x, residual, weight, eps), which changes neither."""
    if len(args) == 4:
        x, residual, weight, eps = args
        kernels.add_rms_norm(x, residual, weight, eps, out=x)
    elif len(args) == 5:
        out, x, residual, weight, eps = args
        kernels.add_rms_norm(x, residual.clone(), weight, eps, out=out)
    else:
        raise TypeError(f"fused_add_rms_norm takes 4 or 5 arguments, not {len(args)}")
