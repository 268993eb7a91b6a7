"""Repeats a call without checking its arguments again, when its tensors are just like those of an earlier one.

Reading a tensor's attributes from Python costs more than a small collective does between cores. So the comparison is
left to the guard that PyTorch's compiler uses: one native call for class, dtype, device, shape, strides and flags.
Repeats are kept among the group's plans, and are dropped with them.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from crossrank.collectives import tensors
from crossrank.collectives.calls import Plan
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private

Options = tuple[Any, ...]  # a call's name, and all its arguments but the tensors and the group
Repeat = Callable[[Any, Any], bool]

# The key of the latest all-reduce in place that can start from addresses alone: (guard, start, plan, its options).
LATEST = "latest all_reduce"


def ran(group: Group, options: Options, x: Any, out: Any) -> bool:
    """Run the call if it is a repeat. No argument has been checked yet."""
    if is_dynamo_compiling():
        return False
    try:
        repeat: Repeat = group.internals.plans[options, (x if out is None else out).nbytes]
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return False
    return repeat(x, out)


def run(
    group: Group, options: Options, plan: Plan, x: Tensor | None, out: Tensor | None, in_place_at: int | None = None
) -> None:
    """`tensors.run` on checked arguments, noted for `ran`. None stands for a tensor that this rank doesn't use."""
    nothing, plans = group.internals.nothing, group.internals.plans
    src, dst = nothing if x is None else x, nothing if out is None else out
    # A guard also compares the thread's dispatch modes. Made under none, it turns away a call that a tape is recording.
    if not tensors.run(plan, src, dst, in_place_at) or torch_private.num_dispatch_modes():
        return
    used = [dst] if x is None else [src] if out is None or out is x else [src, dst]
    alike = torch_private.guard_like(*used)
    before, after, empty = -dst.nbytes, src.nbytes, not (src.nbytes or dst.nbytes)
    start = getattr(plan, "at_addresses", None)
    latest = (alike, start, plan, *options[1:]) if start and options[0] == "all_reduce" else None

    # A tensor whose storage has been freed looks the same to the guard, but has no address.

    def in_place(x: Any, out: Any) -> bool:
        if not (x is out and alike(x) and (x.data_ptr() or empty)):
            return False
        if latest:
            plans[LATEST] = latest
        plan(x, x)
        return True

    def reading(x: Any, out: Any) -> bool:
        if not (alike(x) and (x.data_ptr() or empty)):
            return False
        plan(x, nothing)
        return True

    def writing(x: Any, out: Any) -> bool:
        if not (alike(out) and (out.data_ptr() or empty)):
            return False
        plan(nothing, out)
        return True

    def both(x: Any, out: Any) -> bool:
        if not (alike(x, out) and (source := x.data_ptr()) and (target := out.data_ptr())):
            return False
        if before < target - source < after and target - source != in_place_at:
            return False
        start(source, target) if start else plan(x, out)
        return True

    repeat = writing if x is None else reading if out is None else in_place if x is out else both
    plans[options, (src if out is None else dst).nbytes] = repeat
