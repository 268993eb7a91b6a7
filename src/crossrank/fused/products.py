"""The fused matrix products. `a` is [m, k] and `b` is [k, n], of one floating dtype and with any strides."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crossrank.collectives import tensors
from crossrank.fused import plans
from crossrank.fused.calls import Gathering, Reduction, share_of_rows
from crossrank.runtime.group import Group, open_groups
from crossrank.toolchain.operators import operator


def matmul_all_reduce(
    a: Tensor,
    b: Tensor,
    group: Group,
    *,
    partials: torch.dtype | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over the ranks of `a @ b`, with the same bits on every rank. k may differ between ranks.

    Each rank's product travels as float32, or with `partials=a.dtype` is rounded first. They are added in rank order.
    `algorithm` is "fused" or "separate". An `out` from `group.empty` spares the separate steps a copy.
    """
    _check(a, b, group, partials, algorithm)
    out = _output(out, a.shape[0], a, b, group)
    return _reduce(a, b, out, group, partials or torch.float32, algorithm, False)


def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor,
    group: Group,
    *,
    partials: torch.dtype | None = None,
    algorithm: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """This rank's rows of `matmul_all_reduce`. Where they don't divide evenly, the first ranks get one more."""
    _check(a, b, group, partials, algorithm)
    first, end = share_of_rows(a.shape[0], group.rank, group.size)
    out = _output(out, end - first, a, b, group)
    return _reduce(a, b, out, group, partials or torch.float32, algorithm, True)


def all_gather_matmul(
    a: Tensor, b: Tensor, group: Group, *, algorithm: str | None = None, out: Tensor | None = None
) -> Tensor:
    """Every rank's `a`, joined in rank order, times this rank's `b`. n may differ between ranks."""
    _check(a, b, group, None, algorithm)
    return _gather(a, b, _output(out, group.size * a.shape[0], a, b, group), group, algorithm)


def _check(a: Tensor, b: Tensor, group: Group, partials: torch.dtype | None, algorithm: str | None) -> None:
    plans.check_operand("a", a, group)
    plans.check_operand("b", b, group, a)
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a must be [m, k] and b [k, n], not {list(a.shape)} and {list(b.shape)}")
    if partials is not None and partials not in (a.dtype, torch.float32):
        raise TypeError(f"partials must be a's dtype or torch.float32, not {partials!r}")
    plans.check_algorithm(algorithm)


def _output(out: Tensor | None, num_rows: int, a: Tensor, b: Tensor, group: Group) -> Tensor:
    if out is None:
        return a.new_empty(num_rows, b.shape[1])
    tensors.output(out, (num_rows, b.shape[1]), a, group)
    if not out.is_contiguous() or not is_compiling() and (out.is_neg() or _meets(out, a) or _meets(out, b)):
        raise ValueError("out must be contiguous, and lie apart from a and b")
    return out


def _meets(out: Tensor, matrix: Tensor) -> bool:
    last = sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    distance = out.data_ptr() - matrix.data_ptr()
    return bool(out.numel() and matrix.numel()) and -out.nbytes < distance <= last * matrix.itemsize


def _reduce(
    a: Tensor, b: Tensor, out: Tensor, group: Group, partials: torch.dtype, algorithm: str | None, scatter: bool
) -> Tensor:
    if is_compiling():
        _reduce_op(a, b, out, group.internals.order, group.internals.handle, partials, algorithm, scatter)
    else:
        plan = plans.find(group, Reduction, a.dtype, a.shape[0], b.shape[1], algorithm, partials, scatter)
        plan(*_readable(a, b), out)
    return out


def _gather(a: Tensor, b: Tensor, out: Tensor, group: Group, algorithm: str | None) -> Tensor:
    if is_compiling():
        _gather_op(a, b, out, group.internals.order, group.internals.handle, algorithm)
    else:
        plans.find(group, Gathering, a.dtype, *a.shape, algorithm)(*_readable(a, b), out)
    return out


def _readable(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands as a `ProductPlan` takes them. A column-major b, as a layer's `weight.T` is, isn't copied."""
    return plans.plain(a, a.stride(1) == 1), plans.plain(b, 1 in b.stride())


# What compiled code calls. Each claims to write the group's `order`, so none is dropped or moved past another.


def _reduced_matmul(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    order: Tensor,
    group: int,
    partials: torch.dtype,
    algorithm: str | None,
    scatter: bool,
) -> None:
    _reduce(a, b, out, open_groups[group], partials, algorithm, scatter)


def _gathered_matmul(a: Tensor, b: Tensor, out: Tensor, order: Tensor, group: int, algorithm: str | None) -> None:
    _gather(a, b, out, open_groups[group], algorithm)


_reduce_op = operator(_reduced_matmul, ("out", "order"))
_gather_op = operator(_gathered_matmul, ("out", "order"))
