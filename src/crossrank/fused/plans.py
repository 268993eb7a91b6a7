"""Prepares a call: as one of the device's fused kernels, or else as a product or a norm beside a collective."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from crossrank.checks import FLOATS
from crossrank.collectives import tensors
from crossrank.fused import local, separate
from crossrank.fused.calls import Gathering, Norm, Reduction
from crossrank.runtime.group import Group
from crossrank.toolchain import target

_PREPARERS = {Reduction: "prepare_reduction", Gathering: "prepare_gathering", Norm: "prepare_norm"}


def check_operand(name: str, tensor: Tensor, group: Group, like: Tensor | None = None) -> None:
    dtypes = FLOATS if like is None else (like.dtype,)
    if tensors.check_tensor(name, tensor, group).dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, not {tensor.dtype}")


def check_algorithm(algorithm: str | None) -> None:
    if algorithm not in (None, "fused", "separate"):
        raise ValueError(f"algorithm must be None, 'fused' or 'separate', not {algorithm!r}")


def plain(tensor: Tensor, strides_suit: bool) -> Tensor:
    """The tensor if a kernel can read it as it is, else a contiguous copy."""
    return tensor if strides_suit and not tensor.is_neg() else tensor.new_empty(tensor.shape).copy_(tensor.detach())


def find(group: Group, *key: Any) -> Callable[..., None]:
    """The plan for a call, given as its class and its fields."""
    plan: Callable[..., None] | None = group.internals.plans.get(key)
    if plan is None:
        in_turn = group.internals.turn.run
        plan = functools.partial(in_turn, in_turn(_prepare, group, key[0](*key[1:])))
        group.internals.keep_plan(key, plan)
    return plan


def _prepare(group: Group, call: Reduction | Gathering | Norm) -> Any:
    group.check()
    plan, name, island = None, _PREPARERS[type(call)], group.internals.island
    if group.size == 1 and call.algorithm is None and not isinstance(call, Norm):
        plan = local.multiply
    elif call.algorithm != "separate" and group.internals.network is None and not call.is_empty:
        plan = getattr(target.implementation(__package__, group.device), name)(
            island.link, island.sign(call.text), call
        )
    group.internals.log_use(range(group.size), 0)
    return plan or getattr(separate, name)(group, call)
