"""Repeats a waiting dispatch or combine on one island's GPUs, when its tensors are just like those of an earlier one.

Checking the arguments and choosing the launches takes several times as long as a small batch does on the GPU. So the
first call's launches are noted, and a repeat only puts its own tensors' addresses into them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.checks import Addresses, all_have_strides
from crossrank.ep.batch import Batch
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.routing import Routing
from crossrank.ep.traffic import Traffic
from crossrank.toolchain import torch_private

Inputs = tuple[Tensor | None, ...]

_MOST_KEPT = 256


class _Repeat(NamedTuple):
    alike: Callable[..., bool]
    known: list[Addresses]  # of each input
    makers: list[Callable[[], Tensor] | None]  # of each output
    launch: Callable[[list[int]], None]  # takes the addresses of the inputs, the outputs and the routing's parts
    routing: Routing | None
    limit: int

    def addresses_of(self, inputs: list[Tensor]) -> list[int] | None:
        if not (all_have_strides(*inputs) and self.alike(*inputs)):
            return None
        addresses = [tensor.data_ptr() for tensor in inputs]
        for address, tensor, known in zip(addresses, inputs, self.known):  # noqa: B905 (the guard has counted them)
            if address not in known and (address & 15 or not known.admit(tensor)):
                return None
        return addresses


class Repeats:
    """Its methods are called in the group's turn. They return None, having done nothing, if the call is no repeat."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._exchange: Any = traffic.exchange
        self._repeats: dict[Hashable, _Repeat] = {}

    def dispatch(self, inputs: Inputs, zero_copy: bool, fp8: bool, round_scales: bool) -> Batch | None:
        """`inputs` are x, scales, ids and weights."""
        if not (found := self._find(self.key_of_dispatch, inputs, zero_copy, fp8, round_scales)):
            return None
        (repeat, addresses, key), traffic = found, self._traffic
        assert repeat.routing is not None
        routing, outputs = repeat.routing.anew(), [make and make() for make in repeat.makers]
        addresses += [output.data_ptr() for output in outputs if output is not None]
        job = Dispatch(routing, *inputs, False, False, repeat.limit, *outputs, False, zero_copy, True, key[0])  # type: ignore[arg-type]
        traffic.step(repeat.launch, [*addresses, *routing.addresses()], "dispatch")
        batch = Batch(traffic, self._exchange, job)
        batch._take(job, None, None, job.weights)
        if zero_copy:
            traffic.hold_view(job.lane, batch.release)
        return batch

    def combine(self, y: Tensor, batch: Batch, out: Tensor | None) -> Tensor | None:
        if type(batch) is not Batch or batch._traffic is not self._traffic or batch._finish is not None:
            return None
        inputs = self.inputs_of_combine(y, batch, out)
        if not (found := self._find(self.key_of_combine, inputs, batch)):
            return None
        repeat, addresses, key = found
        if make := repeat.makers[0]:
            addresses.append((out := make()).data_ptr())
        self._traffic.step(repeat.launch, [*addresses, *batch._routing.addresses()], "combine")
        self._traffic.release(key[0])
        batch._exchange = None
        return out

    def note_dispatch(self, key: Hashable, inputs: Inputs, job: Dispatch, launches: list[Any]) -> None:
        outputs = job.tokens, job.token_scales, job.token_weights, job.kept_weights
        makers = [None if output is None else _maker(torch.empty, output) for output in outputs]
        if job.zero_copy:
            makers[:2] = [None if view is None else view.detach().detach for view in outputs[:2]]
        if job.token_weights is not None and self._traffic.settings.by_expert and torch.is_grad_enabled():
            makers[2] = _maker(torch.zeros, job.token_weights)
        self._note(key, inputs, outputs, makers, job, launches)

    def note_combine(self, key: Hashable, inputs: Inputs, job: Combine, launches: list[Any]) -> None:
        made = job.out if inputs[2] is None else None
        self._note(key, inputs, (made,), [None if made is None else _maker(torch.empty, made)], job, launches)

    def key_of_dispatch(self, inputs: Any, *options: bool) -> tuple[Any, ...]:
        x, scales, ids, weights = inputs
        kind = scales is None, weights is None, torch.is_grad_enabled(), self._exchange.batch_limit
        return self._traffic.free_lane(), x.shape[0], ids.shape[1], *kind, *options

    def key_of_combine(self, inputs: Any, batch: Batch) -> tuple[Any, ...]:
        routing, holds_view = batch._routing, batch._exchange is not None
        lane = batch._lane if holds_view else self._traffic.free_lane()
        is_view = holds_view and inputs[0].data_ptr() == batch._tokens.data_ptr()
        sizes = routing.num_sent, routing.num_slots, routing.max_entries, batch._rows
        return lane, *sizes, holds_view, is_view, inputs[1] is None, inputs[2] is None

    def inputs_of_combine(self, y: Tensor, batch: Batch, out: Tensor | None) -> Inputs:
        settings = self._traffic.settings
        return y, batch._own_weights if settings.low_latency else batch._weights if settings.by_expert else None, out

    def _find(self, key_of: Callable[..., Any], inputs: Inputs, *options: Any) -> tuple[_Repeat, list[int], Any] | None:
        """No argument has been checked yet, and whatever is wrong with one is left for the checks to name."""
        try:
            repeat = self._repeats[key := key_of(inputs, *options)]
            addresses = repeat.addresses_of([tensor for tensor in inputs if tensor is not None])
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return None
        self._traffic.group.check()
        return None if addresses is None else (repeat, addresses, key)

    def _note(
        self,
        key: Hashable,
        inputs: Inputs,
        outputs: Inputs,
        makers: list[Any],
        job: Dispatch | Combine,
        launches: list[Any],
    ) -> None:
        given, made = ([tensor for tensor in tensors if tensor is not None] for tensors in (inputs, outputs))
        addresses, parts = [tensor.data_ptr() for tensor in (*given, *made)], job.routing.addresses()
        # An argument is taken for a tensor's address if it equals that, so no two may be equal.
        if len({0, *addresses, *parts}) < 1 + len(addresses) + len(set(parts)) or torch_private.num_dispatch_modes():
            return
        if any(tensor.requires_grad or not tensor.is_contiguous() or tensor.data_ptr() & 15 for tensor in given):
            return
        if len(self._repeats) >= _MOST_KEPT:
            self._repeats.clear()
        launch = self._traffic.group.internals.island.link.bind(launches, [*addresses, *parts])  # type: ignore[union-attr]
        routing = job.routing.anew(allocate=False) if isinstance(job, Dispatch) else None
        known = [Addresses() for _ in given]
        self._repeats[key] = _Repeat(torch_private.guard_like(*given), known, makers, launch, routing, job.limit)


def _maker(new: Callable[..., Tensor], like: Tensor) -> Callable[[], Tensor]:
    return functools.partial(new, like.shape, dtype=like.dtype, device=like.device)
