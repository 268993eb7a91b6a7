"""RMS norms over the last dimension. The weight may have any floating dtype, and `out` may be `x`."""

from torch import Tensor

from crossrank.checks import check, check_writable, output, row_views
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.norm import reference

_rms_norm = kernel(reference.rms_norm, "out")
_add_rms_norm = kernel(reference.add_rms_norm, "residual", "out")
_gated_rms_norm = kernel(reference.gated_rms_norm, "out")


def rms_norm(x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, out: Tensor | None = None) -> Tensor:
    """x / sqrt(mean(x²) + eps) · (weight + offset), for x [..., H] and weight [H]."""
    shape = check("x", x, None)
    check("weight", weight, (shape[-1],))
    out = output(out, x, shape, x.dtype)
    for rows, out_rows in row_views(3, x, out):
        _rms_norm(rows, weight, float(eps), float(offset), out_rows)
    return out


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, out: Tensor | None = None
) -> Tensor:
    """Add x to `residual` in place, and return the RMS norm of that rounded sum."""
    shape = check("x", x, None)
    check_writable("residual", residual, shape, (x.dtype,))
    check("weight", weight, (shape[-1],))
    out = output(out, x, shape, x.dtype)
    for rows, residual_rows, out_rows in row_views(2, x, residual, out):
        _add_rms_norm(rows, residual_rows, weight, float(eps), float(offset), out_rows)
    return out


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, out: Tensor | None = None) -> Tensor:
    """x / sqrt(mean(x²) + eps) · weight · silu(gate). The result has the gate's dtype, which may differ from x's."""
    shape = check("x", x, None)
    check("gate", gate, shape)
    check("weight", weight, (shape[-1],))
    out = output(out, x, shape, gate.dtype)
    for rows, gate_rows, out_rows in row_views(3, x, gate, out):
        _gated_rms_norm(rows, gate_rows, weight, float(eps), out_rows)
    return out
