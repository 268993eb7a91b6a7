"""Repeats a waiting dispatch or combine on GPUs, when its tensors are just like those of an earlier one.

Checking the arguments and choosing the launches takes several times as long as a small batch does on the GPU. So the
second call's launches are noted, and a repeat only puts its own tensors' addresses into them.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.checks import Addresses, all_have_strides
from crossrank.ep.batch import Batch
from crossrank.ep.jobs import Dispatch
from crossrank.ep.routing import Routing
from crossrank.ep.traffic import Traffic
from crossrank.runtime import devices
from crossrank.toolchain import torch_private

Inputs = tuple[Tensor | None, ...]

_MOST_KEPT = 256


class _Repeat(NamedTuple):
    alike: Callable[..., bool]
    known: list[Addresses]  # of each input
    makers: list[Callable[[], Tensor] | None]  # of each output
    launches: dict[int, Callable[[list[int]], None]]  # by capacity; they take all those addresses, and the routing's
    routing: Routing
    limit: int
    signature: int

    def addresses_of(self, inputs: list[Tensor]) -> list[int] | None:
        if not (all_have_strides(*inputs) and self.alike(*inputs)):
            return None
        addresses = [tensor.data_ptr() for tensor in inputs]
        for address, tensor, known in zip(addresses, inputs, self.known):  # noqa: B905 (the guard has counted them)
            if address not in known and (address & 15 or not known.admit(tensor)):
                return None
        return addresses


class Repeats:
    """Its methods are called in the group's turn. `dispatch` and `combine` return None if the call is no repeat."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._exchange, self._device = traffic, traffic.exchange, traffic.group.device
        self._link: Any = traffic.group.internals.island.link
        self._repeats: dict[Hashable, _Repeat] = {}
        self._seen: set[Hashable] = set()

    def dispatch(self, inputs: Inputs, zero_copy: bool, fp8: bool, round_scales: bool) -> Batch | None:
        """`inputs` are x, scales, ids and weights."""
        if not (found := self._find(self._key_of_dispatch, inputs, zero_copy, fp8, round_scales)):
            return None
        (repeat, addresses, key), traffic = found, self._traffic
        routing, outputs = repeat.routing.anew(), [make and make() for make in repeat.makers]
        routing.capacity = self._exchange.begin_repeat(repeat.signature, routing.num_sent)
        if (launch := repeat.launches.get(routing.capacity)) is None:
            return None
        self._exchange.end_repeat()
        addresses += [output.data_ptr() for output in outputs if output is not None]
        traffic.step(launch, [*addresses, *routing.addresses(), routing.own_ids_address()], "dispatch")
        fields: tuple[Any, ...] = *inputs, False, False, repeat.limit, *outputs, False, zero_copy, True, key[0]
        job = Dispatch(routing, *fields)
        batch = Batch(traffic, self._exchange, job)
        batch._take(job, None, None, job.weights)
        if zero_copy:
            traffic.hold_view(job.lane, batch.release)
        return batch

    def combine(self, y: Tensor, batch: Batch, out: Tensor | None) -> Tensor | None:
        if type(batch) is not Batch or batch._traffic is not self._traffic or batch._finish is not None:
            return None
        if not (found := self._find(self._key_of_combine, self._inputs_of_combine(y, batch, out), batch)):
            return None
        (repeat, addresses, key), routing = found, batch._routing
        if (launch := repeat.launches.get(routing.capacity)) is None:
            return None
        if make := repeat.makers[0]:
            addresses.append((out := make()).data_ptr())
        self._traffic.step(launch, [*addresses, *routing.addresses(), routing.own_ids_address()], "combine")
        self._traffic.release(key[0])
        batch._exchange = None
        return out

    def note_dispatch(self, call: Callable[[], Batch], inputs: Inputs, *options: bool) -> Batch:
        """Make a checked call, so that it can be repeated."""
        if self._is_new(key := self._key_of_dispatch(inputs, *options)):
            return call()
        batch, job, launches = self._watch(call)
        outputs = job.tokens, job.token_scales, job.token_weights, job.kept_weights
        makers = [None if output is None else _maker(torch.empty, output) for output in outputs]
        if job.zero_copy:
            makers[:2] = [None if view is None else view.detach().detach for view in outputs[:2]]
        if job.token_weights is not None and self._traffic.settings.by_expert and torch.is_grad_enabled():
            makers[2] = _maker(torch.zeros, job.token_weights)
        self._keep(key, inputs, outputs, makers, job, launches)
        return batch

    def note_combine(self, call: Callable[[], Tensor], y: Tensor, batch: Batch, out: Tensor | None) -> Tensor:
        key = self._key_of_combine(inputs := self._inputs_of_combine(y, batch, out), batch)
        if self._is_new(key):
            return call()
        result, job, launches = self._watch(call)
        made = result if out is None else None
        self._keep(key, inputs, (made,), [None if made is None else _maker(torch.empty, made)], job, launches)
        return result

    def _is_new(self, key: Hashable) -> bool:
        """Noting a call costs as much as making it, and sizes that change with every batch would never repay that."""
        if key in self._seen:
            return False
        if len(self._seen) >= _MOST_KEPT:
            self._seen.clear()
        self._seen.add(key)
        return True

    def _watch(self, call: Callable[[], Any]) -> tuple[Any, Any, list[Any]]:
        jobs: list[Any] = []
        try:
            self._traffic.jobs = jobs
            result, launches = self._link.noting(call)
        finally:
            self._traffic.jobs = None
        return result, jobs[0], launches

    def _key_of_dispatch(self, inputs: Any, *options: bool) -> tuple[Any, ...]:
        x, scales, ids, weights = inputs
        kind = scales is None, weights is None, torch.is_grad_enabled(), self._exchange.batch_limit
        return self._traffic.free_lane(), x.shape[0], ids.shape[1], *kind, *options

    def _key_of_combine(self, inputs: Any, batch: Batch) -> tuple[Any, ...]:
        routing, holds_view = batch._routing, batch._exchange is not None
        lane = batch._lane if holds_view else self._traffic.free_lane()
        is_view = holds_view and inputs[0].data_ptr() == batch._tokens.data_ptr()
        sizes = routing.num_sent, routing.num_slots, routing.max_entries, batch._rows
        return lane, *sizes, holds_view, is_view, inputs[1] is None, inputs[2] is None

    def _inputs_of_combine(self, y: Tensor, batch: Batch, out: Tensor | None) -> Inputs:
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
        return None if addresses is None or self._is_captured_across_islands() else (repeat, addresses, key)

    def _is_captured_across_islands(self) -> bool:
        return self._traffic.settings.across_islands and devices.is_capturing(self._device)

    def _keep(
        self, key: Hashable, inputs: Inputs, outputs: Inputs, makers: list[Any], job: Any, launches: list[Any]
    ) -> None:
        given, made = ([tensor for tensor in tensors if tensor is not None] for tensors in (inputs, outputs))
        addresses, routing = [tensor.data_ptr() for tensor in (*given, *made)], job.routing
        parts = *routing.addresses(), routing.own_ids_address()
        # An argument is taken for a tensor's address if it equals that, so no two may be equal.
        if len({0, *addresses, *parts}) < 1 + len(addresses) + len(set(parts)):
            return
        if any(tensor.requires_grad or not tensor.is_contiguous() or tensor.data_ptr() & 15 for tensor in given):
            return
        if torch_private.num_dispatch_modes() or self._is_captured_across_islands():
            return
        if len(self._repeats) >= _MOST_KEPT:
            self._repeats.clear()
        if key not in self._repeats or not self._repeats[key].alike(*given):
            known, blank = [Addresses() for _ in given], routing.anew(allocate=False)
            alike = torch_private.guard_like(*given)
            self._repeats[key] = _Repeat(alike, known, makers, {}, blank, job.limit, job.signature)
        self._repeats[key].launches[routing.capacity] = self._link.bind(launches, [*addresses, *parts])


def _maker(new: Callable[..., Tensor], like: Tensor) -> Callable[[], Tensor]:
    return functools.partial(new, like.shape, dtype=like.dtype, device=like.device)
