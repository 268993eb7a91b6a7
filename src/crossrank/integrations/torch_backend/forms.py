"""torch.distributed's forms of the collectives, which take lists and ignore shapes, as calls of ours."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from crossrank import collectives
from crossrank.collectives.tensors import describe
from crossrank.errors import MismatchError
from crossrank.integrations.torch_backend.arguments import Options
from crossrank.runtime.group import Group


def all_reduce(group: Group, x: Tensor, options: Options) -> None:
    if not x.is_sparse:
        collectives.all_reduce(options.scaled(x, in_place=True), group, options.op)
    elif options.op == "sum" and options.factor is None:
        with torch.inference_mode(x.is_inference()), torch.no_grad():
            x.copy_(_sparse_sum(group, x.coalesce()))
        group.synchronize()
    else:
        raise ValueError("sparse tensors can only be reduced by SUM")


def _sparse_sum(group: Group, x: Tensor) -> Tensor:
    """Every rank adds up all ranks' entries."""
    indices, values = x.indices().T, x.values()
    table = collectives.all_gather(torch.tensor([[len(values), x.sparse_dim(), *x.shape]], device=x.device), group)
    counts, forms = table[:, 0].tolist(), table[:, 1:].tolist()
    group.check()
    if any(form != forms[0] for form in forms):
        calls = (
            f"all_reduce({describe(x, shape)} with {num_sparse} sparse dimensions)" for num_sparse, *shape in forms
        )
        group.internals.health.fail(MismatchError(dict(enumerate(calls))))
    indices, values = (
        collectives.all_to_all(torch.cat([part] * group.size), group, [len(part)] * group.size, counts)
        for part in (indices, values)
    )
    group.synchronize()
    return torch.sparse_coo_tensor(indices.T, values, x.shape, check_invariants=False).coalesce()


def reduce(group: Group, x: Tensor, options: Options) -> None:
    collectives.reduce(options.scaled(x, in_place=group.rank == options.root), group, options.root, options.op)


def all_gather_single(group: Group, out: Tensor, x: Tensor) -> None:
    _fill(out, lambda flat: collectives.all_gather(x.reshape(-1), group, out=flat))


def all_gather(group: Group, outs: list[Tensor], x: Tensor) -> None:
    _check_list("tensor_list", outs, group, x)
    if _are_alike(outs):
        return _unpack(collectives.all_gather(x.reshape(-1), group), outs)
    outs[group.rank].copy_(x.view_as(outs[group.rank]))
    for root, out in enumerate(outs):
        collectives.broadcast(out, group, root)


def reduce_scatter_single(group: Group, out: Tensor, x: Tensor, options: Options) -> None:
    _fill(out, lambda flat: collectives.reduce_scatter(options.scaled(x).reshape(-1), group, options.op, out=flat))


def reduce_scatter(group: Group, out: Tensor, xs: list[Tensor], options: Options) -> None:
    _check_list("input_list", xs, group, out)
    if _are_alike(xs):
        return reduce_scatter_single(group, out, _pack(xs), options)
    out.copy_(xs[group.rank].view_as(out))
    for root, x in enumerate(xs):
        reduce(group, out if root == group.rank else x, replace(options, root=root))


def gather(group: Group, outs: list[Tensor], x: Tensor, root: int) -> None:
    if group.rank == root:
        _check_list("gather_list", outs, group, x, alike=True)
    if (gathered := collectives.gather(x.reshape(-1), group, root)) is not None:
        _unpack(gathered, outs)


def scatter(group: Group, out: Tensor, xs: list[Tensor], root: int) -> None:
    if group.rank == root:
        _check_list("scatter_list", xs, group, out, alike=True)
    _fill(out, lambda flat: collectives.scatter(_pack(xs) if group.rank == root else None, group, root, out=flat))


def all_to_all_single(group: Group, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int]) -> None:
    sends, receives = _elements("input", x, x_rows, group), _elements("output", out, out_rows, group)
    _fill(out, lambda flat: collectives.all_to_all(x.reshape(-1), group, sends, receives, out=flat))


def all_to_all(group: Group, outs: list[Tensor], xs: list[Tensor]) -> None:
    if len(outs) != group.size or len(xs) != group.size:
        raise ValueError(f"all_to_all takes {group.size} inputs and outputs, not {len(xs)} and {len(outs)}")
    _check_types([*xs, *outs])
    sends, receives = [x.numel() for x in xs], [out.numel() for out in outs]
    _unpack(collectives.all_to_all(_pack(xs), group, sends, receives), outs)


def _elements(name: str, tensor: Tensor, rows: list[int], group: Group) -> list[int]:
    """The elements in each rank's share of the rows."""
    length = len(tensor) if tensor.dim() else 1
    rows = list(rows) or [length // group.size] * group.size
    if sum(rows) != length:
        raise ValueError(f"the {name}'s {length} rows can't be split as {rows}")
    return [count * (tensor.numel() // length) if count else 0 for count in rows]


def _fill(out: Tensor, write: Callable[[Tensor], object]) -> None:
    if out.is_contiguous():
        write(out.view(-1))
    else:
        write(flat := out.new_empty(out.numel()))
        out.copy_(flat.view(out.shape))


def _pack(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unpack(flat: Tensor, outs: list[Tensor]) -> None:
    for out, part in zip(outs, flat.split([out.numel() for out in outs]), strict=True):
        out.copy_(part.view(out.shape))


def _are_alike(tensors: list[Tensor]) -> bool:
    return len({tensor.numel() for tensor in tensors}) == 1


def _check_types(tensors: list[Tensor]) -> None:
    if len(kinds := {f"{tensor.dtype} on {tensor.device}" for tensor in tensors}) > 1:
        raise TypeError(f"a call's tensors must have one dtype and device, not {' and '.join(sorted(kinds))}")


def _check_list(name: str, tensors: list[Tensor], group: Group, own: Tensor, *, alike: bool = False) -> None:
    if len(tensors) != group.size:
        raise ValueError(f"{name} must hold {group.size} tensors, not {len(tensors)}")
    _check_types([own, *tensors])
    if not _are_alike([own, *tensors] if alike else [own, tensors[group.rank]]):
        raise ValueError(f"{name} has sizes {[tensor.numel() for tensor in tensors]}, but this rank's is {own.numel()}")
