"""The fused matrix products. `a` is [m, k] and `b` is [k, n], of one floating dtype and with any strides.

`b` may be a quantised `Weight.T`, whose product runs beside the collective.
"""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crossrank.collectives import tensors
from crossrank.fused import plans
from crossrank.fused.calls import Gathering, Reduction, share_of_rows
from crossrank.kernels.weight import Transposed, Weight
from crossrank.kernels.weight.operators import operator
from crossrank.kernels.weight.storage import Storage
from crossrank.runtime.group import Group, open_groups


def matmul_all_reduce(
    a: Tensor,
    b: Tensor | Transposed,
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
    return _reduce(a, _operand(b), out, group, partials or torch.float32, algorithm, False)


def matmul_reduce_scatter(
    a: Tensor,
    b: Tensor | Transposed,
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
    return _reduce(a, _operand(b), out, group, partials or torch.float32, algorithm, True)


def all_gather_matmul(
    a: Tensor, b: Tensor | Transposed, group: Group, *, algorithm: str | None = None, out: Tensor | None = None
) -> Tensor:
    """Every rank's `a`, joined in rank order, times this rank's `b`. n may differ between ranks."""
    _check(a, b, group, None, algorithm)
    return _gather(a, _operand(b), _output(out, group.size * a.shape[0], a, b, group), group, algorithm)


def _check(
    a: Tensor, b: Tensor | Transposed, group: Group, partials: torch.dtype | None, algorithm: str | None
) -> None:
    plans.check_operand("a", a, group)
    if isinstance(b, Weight):
        raise TypeError("b is [k, n] and a Weight is [n, k], so pass its .T")
    if not isinstance(b, Transposed):
        plans.check_operand("b", b, group, a)
    elif b.weight.device != a.device:
        raise ValueError(f"b is on {b.weight.device}, but a is on {a.device}")
    elif algorithm == "fused":
        raise ValueError("no fused kernel takes a quantised b; leave algorithm out, or pass 'separate'")
    if a.dim() != 2 or len(b.shape) != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"a must be [m, k] and b [k, n], not {list(a.shape)} and {list(b.shape)}")
    if partials is not None and partials not in (a.dtype, torch.float32):
        raise TypeError(f"partials must be a's dtype or torch.float32, not {partials!r}")
    plans.check_algorithm(algorithm)


def _output(out: Tensor | None, num_rows: int, a: Tensor, b: Tensor | Transposed, group: Group) -> Tensor:
    if out is None:
        return a.new_empty(num_rows, b.shape[1])
    tensors.output(out, (num_rows, b.shape[1]), a, group)
    if not out.is_contiguous() or not is_compiling() and (out.is_neg() or _meets(out, a) or _meets(out, b)):
        raise ValueError("out must be contiguous, and lie apart from a and b")
    return out


def _operand(b: Tensor | Transposed) -> Tensor | Storage:
    return b.weight.internals if isinstance(b, Transposed) else b


def _meets(out: Tensor, matrix: Tensor | Transposed) -> bool:
    if isinstance(matrix, Transposed):
        return False
    last = sum((size - 1) * stride for size, stride in zip(matrix.shape, matrix.stride(), strict=True))
    distance = out.data_ptr() - matrix.data_ptr()
    return bool(out.numel() and matrix.numel()) and -out.nbytes < distance <= last * matrix.itemsize


def _reduce(
    a: Tensor,
    b: Tensor | Storage,
    out: Tensor,
    group: Group,
    partials: torch.dtype,
    algorithm: str | None,
    scatter: bool,
) -> Tensor:
    if is_compiling():
        _reduce_op(a, b, out, group.internals.order, group.internals.handle, partials, algorithm, scatter)
    else:
        out_shape = a.shape[0], out.shape[1]
        plan = plans.find(group, Reduction, a.dtype, *out_shape, _choice(b, algorithm), partials, scatter)
        plan(*_readable(a, b), out)
    return out


def _gather(a: Tensor, b: Tensor | Storage, out: Tensor, group: Group, algorithm: str | None) -> Tensor:
    if is_compiling():
        _gather_op(a, b, out, group.internals.order, group.internals.handle, algorithm)
    else:
        plans.find(group, Gathering, a.dtype, *a.shape, _choice(b, algorithm))(*_readable(a, b), out)
    return out


def _choice(b: Tensor | Storage, algorithm: str | None) -> str | None:
    return "separate" if isinstance(b, Storage) else algorithm


def _readable(a: Tensor, b: Tensor | Storage) -> tuple[Tensor, Tensor | Storage]:
    """The operands as a `ProductPlan` takes them. A column-major b, as a layer's `weight.T` is, isn't copied."""
    return plans.plain(a, a.stride(1) == 1), b if isinstance(b, Storage) else plans.plain(b, 1 in b.stride())


# What compiled code calls. Each claims to write the group's `order`, so none is dropped or moved past another.


def _reduced_matmul(
    a: Tensor,
    b: Tensor | Storage,
    out: Tensor,
    order: Tensor,
    group: int,
    partials: torch.dtype,
    algorithm: str | None,
    scatter: bool,
) -> None:
    _reduce(a, b, out, open_groups[group], partials, algorithm, scatter)


def _gathered_matmul(
    a: Tensor, b: Tensor | Storage, out: Tensor, order: Tensor, group: int, algorithm: str | None
) -> None:
    _gather(a, b, out, open_groups[group], algorithm)


_reduce_op = operator(_reduced_matmul, ("out", "order"))
_gather_op = operator(_gathered_matmul, ("out", "order"))
