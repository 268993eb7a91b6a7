"""The all-reduce that ends a tensor-parallel layer, with the residual sum and the norm that start the next."""

from torch import Tensor
from torch.compiler import is_compiling

from crossrank.fused import plans
from crossrank.fused.calls import Norm
from crossrank.runtime.group import Group, open_groups
from crossrank.toolchain.operators import operator


def all_reduce_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    group: Group,
    *,
    offset: float = 0.0,
    algorithm: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(rms_norm(total, weight, eps, offset=offset), total)` for `total = all_reduce(x) + residual`.

    x and residual are [..., H], and are left alone. Both sums are rounded, as they are by the separate operations.
    `algorithm` is "fused" or "separate"; None leaves the choice to crossrank.
    """
    plans.check_operand("x", x, group)
    plans.check_operand("residual", residual, group, x)
    plans.check_operand("weight", weight, group)
    shape = x.shape
    if not shape or residual.shape != shape or weight.shape != (shape[-1],):
        shapes = f"{list(shape)}, {list(residual.shape)} and {list(weight.shape)}"
        raise ValueError(f"x and residual must be [..., H] and weight [H], not {shapes}")
    plans.check_algorithm(algorithm)
    eps, offset, normed, total = float(eps), float(offset), x.new_empty(shape), x.new_empty(shape)
    if is_compiling():
        _norm_op(
            x, residual, weight, eps, offset, normed, total, group.internals.order, group.internals.handle, algorithm
        )
    else:
        _run(group, algorithm, (x, residual, weight), eps, offset, normed, total)
    return normed, total


def _run(group: Group, algorithm: str | None, inputs: tuple[Tensor, ...], *rest: float | Tensor) -> None:
    x, residual, weight = inputs
    plans.find(group, Norm, x.dtype, x.shape, algorithm)(
        plans.plain(x, x.is_contiguous()),
        plans.plain(residual, residual.is_contiguous()),
        plans.plain(weight, weight.is_contiguous()),
        *rest,
    )


def _reduced_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
    normed: Tensor,
    total: Tensor,
    order: Tensor,
    group: int,
    algorithm: str | None,
) -> None:
    _run(open_groups[group], algorithm, (x, residual, weight), eps, offset, normed, total)


_norm_op = operator(_reduced_rms_norm, ("normed", "total", "order"))
