"""Dispatch and combine in Triton. Only the kernel that makes an exchange's call waits, so the others take any grid."""

import functools
from typing import Any

import torch
from torch import Tensor

from crossrank.ep.cuda import fused
from crossrank.ep.cuda.launches import Launches
from crossrank.ep.exchange import LANE_TAKEN, IslandExchange, Totals
from crossrank.ep.experts import Experts
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.settings import Settings
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.group import Group
from crossrank.toolchain.cuda.launch import address_of

_NOTHING = (0, 0)


class DeviceExchange(IslandExchange):
    can_repeat = True

    def __init__(self, group: Group, settings: Settings, max_tokens: int, totals: Totals) -> None:
        super().__init__(group, settings, max_tokens, totals)
        self._link: Any = group.internals.island.link
        self._launches = Launches(self._link, settings, max_tokens)
        self._fusion, self.can_fuse = fused.Fusion(self._link, settings, max_tokens), settings.low_latency
        sign = functools.partial(group.internals.island.sign, for_good=True)
        id_range = settings.num_experts, settings.num_redundant, sign(self.bad_id)
        self._constants = self.placement.data_ptr(), self.serial.data_ptr(), *id_range
        self._taken = sign(LANE_TAKEN)
        self._limits: dict[int, tuple[int, int]] = {}

    def send_dispatch(self, job: Dispatch) -> None:
        routing, x = job.routing, job.x.data_ptr()
        stage = "nothing" if self.is_direct(job) else "quantize" if job.quantize else "copy"
        ids = None if job.ids is None else job.ids.dtype
        kind = ids, stage, job.x.dtype, x % 16 == 0
        launch, num_routers = self._launches.announce(routing.num_sent, routing.num_slots, *kind)
        scales = address_of(job.scales) if stage == "copy" else 0
        tensors = x, scales, address_of(job.ids), address_of(job.weights), address_of(job.kept_weights)
        self._run(launch, job, self._constants, *tensors, routing.num_sent, num_routers, int(job.round_scales))
        if not job.wait:
            self._link.run(self._launches.post, job.signature)

    def receive_routing(self, job: Dispatch) -> None:
        routing, settings, linking = job.routing, self.settings, (address_of(job.token_weights), int(job.zero_copy))
        if not job.wait:
            self._link.settle()
        if job.ids is None:
            launch = self._launches.recall(routing.num_sent, routing.num_slots, job.wait)
            self._run(launch, job, *linking, *self._limit(job), self.other_batch, self._taken)
        else:
            sizes = settings.num_local, settings.alignment, routing.max_entries
            launch = self._launches.number(routing.num_sent, routing.num_slots, job.wait)
            self._run(launch, job, self.load.data_ptr(), *linking, *sizes, *self._limit(job), self._taken)

    def receive_tokens(self, job: Dispatch) -> None:
        routing, parts = job.routing, job.routing.addresses()
        counts, ids = (parts.header, parts.origins - parts.header), (parts.ids, parts.sent - parts.ids)
        if job.ids is None:  # a cached routing is another batch's too
            counts = ids = _NOTHING
        outputs = counts, ids, _span(job.tokens), _span(job.token_scales), _span(job.token_weights)
        if self.is_direct(job):
            x = job.x.data_ptr()
            launch = self._launches.deliver(routing.num_sent, routing.num_slots, job.x.dtype, x % 16 == 0, job.quantize)
            self.meet(job.signature)
            self._run(launch, job, x, address_of(job.scales), routing.num_sent, int(job.round_scales))
            self._link.run(self._launches.spoiling_meet, job.signature, outputs)
        else:
            tokens, dtype = address_of(job.tokens), torch.float8_e4m3fn if job.is_fp8 else self.settings.dtype
            launch = self._launches.fetch(routing.num_sent, routing.num_slots, dtype, tokens % 16 == 0)
            self._run(launch, job, tokens, address_of(job.token_scales), int(job.zero_copy), outputs)

    def fuses(self, experts: Experts, num_tokens: int, num_slots: int) -> bool:
        return self._fusion.suits(experts, self._typical(num_tokens), num_slots)

    def _typical(self, num_tokens: int) -> int:
        """An idle rank's batch says nothing of its peers'."""
        return num_tokens or self.batch_limit or self.max_tokens

    def serve(self, experts: Experts, job: Dispatch) -> None:
        plan = self._fusion.plan(experts, self._typical(job.routing.num_sent), job.routing.num_slots)
        _memory, tables = fused.scratch(plan, experts.w2.shape[2], self.group.device)
        w13, w2 = (weight.data_ptr() for weight in experts.tensors[:2])
        counting = self.load.data_ptr(), int(job.zero_copy), self.settings.num_local
        self._run(plan.arrange, job, tables, *counting, *self._limit(job))
        self._link.run(plan.gate_and_up, job.signature, tables, w13, address_of(experts.up_bias))
        self._link.run(plan.down, job.signature, tables, w2, address_of(experts.down_bias))

    def send_combine(self, job: Combine) -> None:
        routing, in_place = job.routing, self.is_in_place(job)
        if not (in_place or job.is_sent) or job.values is not None:
            y = 0 if in_place else address_of(job.y)
            launch = self._launches.send(routing.num_sent, routing.num_slots, y % 16 == 0)
            tensors = y, address_of(job.row_weights), address_of(job.values)
            self._run(launch, job, *tensors, int(job.holds_view), *self._limit(job))
        if not job.wait:
            self._link.run(self._launches.post, job.signature)

    def receive_combine(self, job: Combine) -> None:
        routing, out = job.routing, address_of(job.out)
        # Rows in place, or that experts have sent, need no fence only if the peers that read them are on this GPU.
        is_near = self._link.interconnect is Interconnect.SAME_GPU
        fence = job.values is not None or not ((self.is_in_place(job) or job.is_sent) and is_near)
        kind = job.wait, job.holds_view, job.weights is not None, fence
        # Terms that are kept are as many sums of one term each.
        shape = (routing.num_sent * routing.num_slots, 1) if job.keeps_terms else (routing.num_sent, routing.num_slots)
        is_wide = job.out is not None and job.out.dtype != self.settings.dtype
        launch, enters = self._launches.add(*shape, out % 16 == 0, is_wide, *kind)
        if not job.wait:
            self._link.settle()
        elif not enters:
            self.meet(job.signature)
        self._run(
            launch, job, address_of(job.weights), out, address_of(job.out_values), shape[0],
            *self._limit(job), self.other_batch, self._taken, (_NOTHING, _span(job.out), _span(job.out_values)),
        )  # fmt: skip

    def settle(self) -> None:
        self._link.settle()

    def meet(self, signature: int) -> None:
        self._link.run(self._launches.meet, signature, (_NOTHING,))

    def _limit(self, job: Dispatch | Combine) -> tuple[int, int]:
        """The rows that a job's tensor has, and the signature of the message for needing more."""
        if job.limit not in self._limits:
            self._limits[job.limit] = (
                job.limit,
                self.group.internals.island.sign(self.overflow(job.limit), for_good=True),
            )
        return self._limits[job.limit]

    def _run(self, launch: Any, job: Dispatch | Combine, *arguments: Any) -> None:
        self._link.run(launch, job.signature, tuple(self.lanes[job.lane]), tuple(job.routing.addresses()), *arguments)


def _span(tensor: Tensor | None) -> tuple[int, int]:
    return _NOTHING if tensor is None else (tensor.data_ptr(), tensor.nbytes)
