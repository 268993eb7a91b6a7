"""Collectives that only move data, of any dtype. Gathers and scatters go along dimension 0."""

import itertools
import math
import operator as builtin_operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crossrank.checks import check_memory
from crossrank.collectives import plans, repeats, tensors
from crossrank.collectives.calls import NOTHING, Exchange, Piece, Plan
from crossrank.runtime import devices
from crossrank.runtime.group import Group, open_groups
from crossrank.toolchain.operators import operator

Counts = Sequence[int] | Tensor | None


def all_gather(x: Tensor, group: Group, *, out: Tensor | None = None) -> Tensor:
    """Every rank's `x`, joined in rank order. `x` may be this rank's part of `out`."""
    if out is not None and repeats.ran(group, ("all_gather", None), x, out):
        return out
    out = tensors.output(out, _joined(tensors.check_tensor("x", x, group), group), x, group)
    _move("all_gather", x, out, group, None)
    return out


def gather(x: Tensor, group: Group, root: int, *, out: Tensor | None = None) -> Tensor | None:
    """Every rank's `x`, joined in rank order, on the root. The other ranks get None, and their `out` is ignored."""
    shape, root = _joined(tensors.check_tensor("x", x, group), group), group.internals.check_rank("root", root)
    out = tensors.output(out, shape, x, group) if group.rank == root else None
    _move("gather", x, out, group, root)
    return out


def scatter(x: Tensor | None, group: Group, root: int, *, out: Tensor) -> Tensor:
    """This rank's share of the rows of the root's `x`. Off the root, `x` is ignored and may be None."""
    tensors.check_tensor("out", out, group)
    root = group.internals.check_rank("root", root)
    if group.rank == root:
        x = tensors.check_tensor("x", x, group)
        if x.dtype != out.dtype:
            raise TypeError(f"out must be {x.dtype}, not {out.dtype}")
        if x.shape != _joined(out, group):
            raise ValueError(f"x must have shape {list(_joined(out, group))} to fill out, not {list(x.shape)}")
    _move("scatter", x if group.rank == root else None, out, group, root)
    return out


def broadcast(x: Tensor, group: Group, root: int) -> Tensor:
    """Copy the root's `x` into every other rank's."""
    if repeats.ran(group, ("broadcast", root), x, x):
        return x
    tensors.check_tensor("x", x, group)
    root = group.internals.check_rank("root", root)
    _move("broadcast", x if group.rank == root else None, None if group.rank == root else x, group, root)
    return x


def barrier(group: Group) -> None:
    """Wait for all ranks. On CUDA it is the stream that waits; add `group.synchronize()` for the host."""
    tensors.check_group(group)
    _move("barrier", None, None, group, None)


def all_to_all(
    x: Tensor, group: Group, send_counts: Counts = None, recv_counts: Counts = None, *, out: Tensor | None = None
) -> Tensor:
    """Send the next `send_counts[r]` rows to each rank r, and return the rows received, in rank order.

    Without counts the rows are split evenly. With `send_counts` alone, the ranks first exchange their counts, which
    waits for the host.
    """
    even = send_counts is None and recv_counts is None
    if even and out is not None and repeats.ran(group, ("all_to_all",), x, out):
        return out
    tensors.check_tensor("x", x, group)
    if x.dim() == 0:
        raise ValueError("x must have rows, but it has no dimension")
    if send_counts is None:
        sends = [tensors.rows_each("x", x, group)] * group.size
    elif sum(sends := _as_counts("send_counts", send_counts, group)) != x.shape[0]:
        raise ValueError(f"send_counts add up to {sum(sends)}, but x has {x.shape[0]} rows")
    if recv_counts is not None:
        receives = _as_counts("recv_counts", recv_counts, group)
    elif send_counts is None:
        receives = sends
    else:
        if out is not None:
            tensors.output(out, (*tensors.check_tensor("out", out, group).shape[:1], *x.shape[1:]), x, group)
        receives = _exchange_counts(sends, out, group)
    out = tensors.output(out, (sum(receives), *x.shape[1:]), x, group)
    if is_compiling():
        _all_to_all_op(x, out, group.internals.order, group.internals.handle, sends, receives)
    elif not even:
        tensors.run(_plan_all_to_all(x, group, tuple(sends), tuple(receives)), x, out, 0 if sends == receives else None)
    elif not repeats.ran(group, ("all_to_all",), x, out):
        repeats.run(group, ("all_to_all",), _plan_all_to_all(x, group, tuple(sends), tuple(sends)), x, out, 0)
    return out


def _joined(part: Tensor, group: Group) -> tuple[int, ...]:
    return (group.size * part.shape[0], *part.shape[1:]) if part.dim() else (group.size,)


def _move(name: str, x: Tensor | None, out: Tensor | None, group: Group, root: int | None) -> None:
    if is_compiling():
        return _move_op(x, out, group.internals.order, group.internals.handle, name, root)
    if x is None and out is None:
        x = out = group.internals.nothing
    if repeats.ran(group, (name, root), x, out):
        return
    part = out if name == "scatter" or x is None else x
    assert part is not None
    if (plan := group.internals.plans.get(key := (name, part.shape, part.dtype, root))) is None:
        plan = plans.prepare(group, key, _route(name, part, group, root))
    repeats.run(group, (name, root), plan, x, out, group.rank * (part.nbytes if name == "scatter" else -part.nbytes))


def _route(name: str, part: Tensor, group: Group, root: int | None) -> Exchange:
    """`part` is what one rank sends to one rank."""
    peers, is_root, whole = range(group.size), group.rank == root, Piece(0, part.nbytes)
    nothing, shares = (NOTHING,) * group.size, tuple(Piece(peer * part.nbytes, part.nbytes) for peer in peers)
    the_root = tuple(whole if peer == root else NOTHING for peer in peers)
    the_others = tuple(NOTHING if peer == root else whole for peer in peers)
    sends, receives = {
        "barrier": (nothing, nothing),
        "all_gather": ((whole,) * group.size, shares),
        "gather": (the_root, shares if is_root else nothing),
        "scatter": (shares if is_root else nothing, the_root),
        "broadcast": (the_others, nothing) if is_root else (nothing, the_root),
    }[name]
    arguments = "" if name == "barrier" else tensors.describe(part) + ("" if root is None else f", root={root}")
    return Exchange(name, f"{name}({arguments})", part.dtype, sends, receives, part.nbytes, root=root)


def _as_counts(name: str, counts: Sequence[int] | Tensor, group: Group) -> list[int]:
    if isinstance(counts, Tensor):
        check_memory(name, counts)
    try:
        numbers = [builtin_operator.index(n) for n in (counts.tolist() if isinstance(counts, Tensor) else counts)]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of whole numbers, not {counts!r}") from None
    if len(numbers) != group.size or min(numbers) < 0:
        raise ValueError(f"{name} must hold {group.size} counts, none of them negative, not {numbers}")
    return numbers


def _exchange_counts(sends: list[int], out: Tensor | None, group: Group) -> list[int]:
    """All ranks see all counts, so that an `out` of the wrong length is refused on all and the group stays usable."""
    if devices.is_capturing(group.device):
        raise ValueError("all_to_all needs recv_counts to be captured in a CUDA graph")
    table = all_gather(torch.tensor([[*sends, -1 if out is None else len(out)]], device=group.device), group)
    group.synchronize()
    *columns, lengths = table.T.tolist()
    for rank, (column, length) in enumerate(zip(columns, lengths, strict=True)):
        if length not in (-1, sum(column)):
            raise ValueError(f"rank {rank} receives {sum(column)} rows, but its out has {length}")
    return list(columns[group.rank])


def _plan_all_to_all(x: Tensor, group: Group, sends: tuple[int, ...], receives: tuple[int, ...]) -> Plan:
    if (plan := group.internals.plans.get(key := ("all_to_all", x.shape, x.dtype, sends, receives))) is not None:
        return plan
    row_bytes = math.prod(x.shape[1:]) * x.itemsize

    def pieces(counts: tuple[int, ...]) -> tuple[Piece, ...]:
        starts = itertools.accumulate(counts, initial=0)
        return tuple(Piece(start * row_bytes, count * row_bytes) for start, count in zip(starts, counts, strict=False))

    text = f"all_to_all(rows of {tensors.describe(x, list(x.shape[1:]))})"
    detail = f"all_to_all({tensors.describe(x)}, send_counts={list(sends)}, recv_counts={list(receives)})"
    call = Exchange("all_to_all", text, x.dtype, pieces(sends), pieces(receives), None, detail=detail)
    return plans.prepare(group, key, call)


def _compiled_move(
    x: Tensor | None, out: Tensor | None, order: Tensor, group: int, name: str, root: int | None
) -> None:
    _move(name, x, out, open_groups[group], root)


def _all_to_all(x: Tensor, out: Tensor, order: Tensor, group: int, sends: list[int], receives: list[int]) -> None:
    all_to_all(x, open_groups[group], sends, receives, out=out)


_move_op = operator(_compiled_move, ("out", "order"))
_all_to_all_op = operator(_all_to_all, ("out", "order"))
