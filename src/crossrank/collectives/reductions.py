"""Collectives that reduce. Every result follows the rule in `numerics.reference.fold`, bit for bit."""

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from crossrank.collectives import plans, repeats, tensors
from crossrank.collectives.calls import NOTHING, AllReduce, Exchange, Piece
from crossrank.collectives.choice import ALGORITHMS
from crossrank.numerics.formats import Rule, rule_for
from crossrank.runtime.group import Group, open_groups
from crossrank.toolchain.operators import operator


def all_reduce(
    x: Tensor,
    group: Group,
    op: str = "sum",
    *,
    out: Tensor | None = None,
    accum: torch.dtype | None = None,
    format: str | None = None,
    algorithm: str | None = None,
) -> Tensor:
    """Reduce `x` over the ranks, in place unless `out` is given.

    `op` is sum, prod, min, max, avg, or for integers band, bor or bxor. `accum` names the accumulator's type, and
    `format` the FP8 format of a uint8 tensor. Every `algorithm` gives the same bits.
    """
    if out is None and not is_dynamo_compiling():
        # `repeats.ran` and `Turn.run` without their Python calls, which would be a third of a short all-reduce.
        try:
            turn = group.internals.turn
            alike, starts, same_op, same_accum, same_format, same_algorithm = turn.shortcut
            start = starts[x.data_ptr()]
            if op is same_op and accum is same_accum and format is same_format and algorithm is same_algorithm:
                if not x.is_nested and alike(x):
                    del turn.free
                    held_turn = turn
                    try:
                        start()
                        return x
                    finally:
                        held_turn.free = True
        except (AttributeError, KeyError, RuntimeError, TypeError):
            if "held_turn" in locals():
                raise
    options, out = ("all_reduce", op, accum, format, algorithm), x if out is None else out
    if repeats.ran(group, options, x, out):
        return out
    tensors.check_tensor("x", x, group)
    tensors.output(out, x.shape, x, group)
    if is_compiling():
        _all_reduce_op(
            None if out is x else x, out, group.internals.order, group.internals.handle, op, accum, format, algorithm
        )
        return out
    rule = rule_for(x.dtype, op, accum, format)
    if algorithm is not None and algorithm not in ALGORITHMS:
        raise ValueError(f"algorithm must be None or one of {', '.join(ALGORITHMS)}, not {algorithm!r}")
    if (plan := group.internals.plans.get(key := ("all_reduce", x.shape, x.dtype, rule, algorithm))) is None:
        text = f"all_reduce({_describe(x, rule)}{f', algorithm={algorithm}' if algorithm else ''})"
        plan = plans.prepare(group, key, AllReduce(text, x.dtype, rule, x.nbytes, algorithm))
    repeats.run(group, options, plan, x, out, 0)
    return out


def reduce_scatter(
    x: Tensor,
    group: Group,
    op: str = "sum",
    *,
    out: Tensor | None = None,
    accum: torch.dtype | None = None,
    format: str | None = None,
) -> Tensor:
    """Reduce `x` over the ranks, and return this rank's share of the rows."""
    options = "reduce_scatter", op, accum, format
    if out is not None and repeats.ran(group, options, x, out):
        return out
    rows = tensors.rows_each("x", tensors.check_tensor("x", x, group), group)
    out = tensors.output(out, (rows, *x.shape[1:]), x, group)
    if is_compiling():
        _reduce_scatter_op(x, out, group.internals.order, group.internals.handle, op, accum, format)
        return out
    if repeats.ran(group, options, x, out):
        return out
    rule = rule_for(x.dtype, op, accum, format)
    if (plan := group.internals.plans.get(key := ("reduce_scatter", x.shape, x.dtype, rule))) is None:
        sends = tuple(Piece(peer * out.nbytes, out.nbytes) for peer in range(group.size))
        text, receives = f"reduce_scatter({_describe(x, rule)})", (Piece(0, out.nbytes),) * group.size
        plan = plans.prepare(group, key, Exchange("reduce_scatter", text, x.dtype, sends, receives, out.nbytes, rule))
    repeats.run(group, options, plan, x, out, group.rank * out.nbytes)
    return out


def reduce(
    x: Tensor, group: Group, root: int, op: str = "sum", *, accum: torch.dtype | None = None, format: str | None = None
) -> Tensor:
    """Reduce into the root's `x`. The other ranks' tensors stay as they are."""
    if repeats.ran(group, ("reduce", root, op, accum, format), x, x):
        return x
    tensors.check_tensor("x", x, group)
    root = group.internals.check_rank("root", root)
    if is_compiling():
        _reduce_op(x, group.internals.order, group.internals.handle, root, op, accum, format)
        return x
    rule = rule_for(x.dtype, op, accum, format)
    if (plan := group.internals.plans.get(key := ("reduce", x.shape, x.dtype, rule, root))) is None:
        whole, text = Piece(0, x.nbytes), f"reduce({_describe(x, rule)}, root={root})"
        sends = tuple(whole if peer == root else NOTHING for peer in range(group.size))
        receives = (whole if group.rank == root else NOTHING,) * group.size
        plan = plans.prepare(group, key, Exchange("reduce", text, x.dtype, sends, receives, x.nbytes, rule, root))
    repeats.run(group, ("reduce", root, op, accum, format), plan, x, x if group.rank == root else None, 0)
    return x


def _describe(x: Tensor, rule: Rule) -> str:
    return f"{rule.src}{list(x.shape)}, op={rule.op}" + (f", accum={rule.accum}" if rule.src.is_float else "")


# What compiled code calls. Each claims to write the group's `order`, so none is dropped or moved past another.


def _all_reduce(
    x: Tensor | None,
    out: Tensor,
    order: Tensor,
    group: int,
    op: str,
    accum: torch.dtype | None,
    format: str | None,
    algorithm: str | None,
) -> None:
    src, dst = (out, None) if x is None else (x, out)
    all_reduce(src, open_groups[group], op, out=dst, accum=accum, format=format, algorithm=algorithm)


def _reduce_scatter(
    x: Tensor, out: Tensor, order: Tensor, group: int, op: str, accum: torch.dtype | None, format: str | None
) -> None:
    reduce_scatter(x, open_groups[group], op, out=out, accum=accum, format=format)


def _reduce(
    x: Tensor, order: Tensor, group: int, root: int, op: str, accum: torch.dtype | None, format: str | None
) -> None:
    reduce(x, open_groups[group], root, op, accum=accum, format=format)


_all_reduce_op = operator(_all_reduce, ("out", "order"))
_reduce_scatter_op = operator(_reduce_scatter, ("out", "order"))
_reduce_op = operator(_reduce, ("x", "order"))
