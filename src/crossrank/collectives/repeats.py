"""Repeats a call without checking its arguments again, when its tensors are just like those of an earlier one.

Reading a tensor's attributes from Python costs more than a small collective does between cores. So the comparison is
left to the guard that PyTorch's compiler uses: one native call for class, dtype, device, shape, strides and flags.
Repeats are kept among the group's plans, and are dropped with them. The latest all-reduce in place that can start from
addresses alone is also the turn's `shortcut`: its guard, a start for each known address, and its options.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from crossrank.checks import Addresses, all_have_strides
from crossrank.collectives import tensors
from crossrank.collectives.calls import Plan
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private

Options = tuple[Any, ...]  # a call's name, and all its arguments but the tensors and the group

_MOST_PAIRS = 64  # of addresses for which a call from one tensor to another is kept ready


def ran(group: Group, options: Options, x: Any, out: Any) -> bool:
    """Run the call if it is a repeat. No argument has been checked yet."""
    if is_dynamo_compiling():
        return False
    try:
        repeat, alike, starts = group.internals.plans[options, (x if out is None else out).nbytes]
        # Of the tensors that have no strides, only a nested one has an address.
        start = starts and starts.get((x.data_ptr(), out.data_ptr()))
        if (x.is_nested or out.is_nested or not alike(x, out)) if start else not all_have_strides(x, out):
            return False
    except (KeyError, AttributeError, TypeError, RuntimeError):
        return False
    return bool(start and group.internals.turn.run_if_free(start) or repeat(x, out))


def run(
    group: Group, options: Options, plan: Plan, x: Tensor | None, out: Tensor | None, in_place_at: int | None = None
) -> None:
    """`tensors.run` on checked arguments, noted for `ran`. None stands for a tensor that this rank doesn't use."""
    internals = group.internals
    nothing = internals.nothing
    src, dst = nothing if x is None else x, nothing if out is None else out
    # A guard also compares the thread's dispatch modes. Made under none, it turns away a call that a tape is recording.
    if not tensors.run(plan, src, dst, in_place_at) or torch_private.num_dispatch_modes():
        return
    if src.requires_grad or dst.requires_grad:  # whether that calls for a warning depends on the thread's mode
        return
    used = [dst] if x is None else [src] if out is None or out is x else [src, dst]
    alike = torch_private.guard_like(*used)
    before, after = -dst.nbytes, src.nbytes
    sources, targets = Addresses(), Addresses()
    start, bind = getattr(plan, "at_addresses", None), getattr(plan, "bind_out_of_turn", None)
    starts: dict[int, Callable[[], None]] = {}
    starts_of_pairs: dict[tuple[int, int], Callable[[], None]] = {}
    shortcut = (alike, starts, *options[1:]) if start and options[0] == "all_reduce" else None

    def in_place(x: Any, out: Any) -> bool:
        if not (x is out and alike(x) and (x.data_ptr() in sources or sources.admit(x))):
            return False
        if shortcut and bind and not internals.turn.queue:
            if (address := x.data_ptr()) not in starts:
                if len(starts) >= len(sources):  # which has been cleared
                    starts.clear()
                starts[address] = bind(address, address)
            internals.turn.shortcut = shortcut
        plan(x, x)
        return True

    def reading(x: Any, out: Any) -> bool:
        if not (alike(x) and (x.data_ptr() in sources or sources.admit(x))):
            return False
        plan(x, nothing)
        return True

    def writing(x: Any, out: Any) -> bool:
        if not (alike(out) and (out.data_ptr() in targets or targets.admit(out))):
            return False
        plan(nothing, out)
        return True

    def both(x: Any, out: Any) -> bool:
        if not alike(x, out):
            return False
        source, target = x.data_ptr(), out.data_ptr()
        if not ((source in sources or sources.admit(x)) and (target in targets or targets.admit(out))):
            return False
        if before < target - source < after and target - source != in_place_at:
            return False
        if bind and len(starts_of_pairs) < _MOST_PAIRS:
            starts_of_pairs[source, target] = bind(source, target)
        start(source, target) if start else plan(x, out)
        return True

    repeat = writing if x is None else reading if out is None else in_place if x is out else both
    internals.plans[options, (src if out is None else dst).nbytes] = repeat, alike, starts_of_pairs
