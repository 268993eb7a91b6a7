"""What both kinds of buffer do alike."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.checks import INTEGERS, check
from crossrank.compat.deep_ep.utils import EventHandle, EventOverlap
from crossrank.ep.on_demand import Exchanges
from crossrank.ep.slot_order import Route, check_experts, check_rows
from crossrank.runtime.group import Group

Tokens = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor, Tensor] | None
Event = EventHandle | EventOverlap | None


def exchanges_over(group: "dist.ProcessGroup", timeout: float = 600.0) -> Exchanges:
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a torch.distributed process group, not {type(group).__name__}")
    return Exchanges(lambda device: Group.from_process_group(group, device=device, timeout=timeout))


def after(*events: Event) -> None:
    for event in events:
        if (handle := event.event if isinstance(event, EventOverlap) else event) is not None:
            handle.current_stream_wait()


def finished(is_async: bool) -> EventOverlap:
    return EventOverlap(EventHandle() if is_async else None)


def unpacked(x: Tokens) -> tuple[Tensor, Tensor | None]:
    rows, scales = x if isinstance(x, tuple) else (x, None)
    check_rows(rows, scales, None)
    return rows, scales


def check_routing(x: Tensor, ids: Any, weights: Tensor | None, num_experts: int, num_ranks: int) -> None:
    """Before anything is sent."""
    check_experts(num_experts, num_ranks)
    shape = check("topk_idx", ids, (len(x), None), INTEGERS)
    if weights is not None:
        check("topk_weights", weights, shape, (torch.float32,))
    for name, tensor in ("topk_idx", ids), ("topk_weights", weights):
        if tensor is not None and tensor.device != x.device:
            raise ValueError(f"{name} is on {tensor.device}, but x is on {x.device}")


def check_statistics(totals: Tensor | None, num_local: int) -> None:
    if totals is not None:
        check("cumulative_local_expert_recv_stats", totals, (num_local,), INTEGERS)


def aligned(count: Any, alignment: int) -> Any:
    return (count + alignment - 1) // alignment * alignment


def summed(route: Route, rows: Tensor, bias: Bias, dtype: torch.dtype) -> Tensor:
    """With a bias the sum travels in float32, so that it is rounded once."""
    biases = [each for each in (bias if isinstance(bias, tuple) else (bias,)) if each is not None]
    for each in biases:
        check("bias", each, (route.num_tokens, rows.shape[1]))
    return functools.reduce(torch.add, biases, route.bring_back(rows.float() if biases else rows)).to(dtype)
