"""The host's side of an ExpertParallel's exchanges: lanes, signatures, and buffers that grow."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch

from crossrank.ep.buffers import NUM_LANES
from crossrank.ep.exchange import Exchange, FusingExchange, Refused, Totals
from crossrank.ep.experts import Experts
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.routing import EXTENT
from crossrank.ep.settings import Settings
from crossrank.runtime.group import Group
from crossrank.toolchain import target
from crossrank.toolchain.cpu import tape

_FEWEST_TOKENS = 16
_handles = itertools.count()
by_handle: "weakref.WeakValueDictionary[int, Traffic]" = weakref.WeakValueDictionary()


class Traffic:
    def __init__(self, group: Group, settings: Settings) -> None:
        self.group, self.settings = group, settings
        with torch.inference_mode(False):
            load = torch.zeros(settings.num_local, dtype=torch.int64, device=group.device)
            self.totals = Totals(load, load.new_zeros(1, dtype=torch.int32))
            max_tokens = settings.max_tokens or _FEWEST_TOKENS
            self.exchange = group.internals.turn.run(open_exchange, group, settings, max_tokens, self.totals)
        self._holders: list[str | None] = [None] * NUM_LANES
        self.releases: list[Callable[[], object] | None] = [None] * NUM_LANES  # what makes each holder let go
        self.jobs: list[Any] | None = None  # if set, it gets the job of each step
        self._signatures: dict[tuple[Any, ...], int] = {}
        self.handle = next(_handles)
        by_handle[self.handle] = self

    def free_lane(self) -> int:
        """The lowest free lane. A call that may start always comes here first, so a closed group is noticed here."""
        self.group.check()
        if None not in self._holders:
            raise ValueError(
                f"both lanes are in use, by {' and '.join(map(str, self._holders))}; "
                "wait for, combine or release one of them before starting a third. If you no longer have it, "
                "call the ExpertParallel's release_lanes() on every rank"
            )
        return self._holders.index(None)

    def check_idle(self, call: str) -> None:
        if holders := list(filter(None, self._holders)):
            raise ValueError(f"{call} needs both lanes free, but {holders[0]} holds one; finish or release it first")

    def release(self, lane: int) -> None:
        self._holders[lane] = self.releases[lane] = None

    def hold_view(self, lane: int, release: Callable[[], object] | None) -> None:
        self._holders[lane], self.releases[lane] = "a zero-copy batch", release

    def dispatch_whole(self, job: Dispatch) -> None:
        """For a compiled graph or a backward pass, which hold no lane afterwards and don't have the turn yet."""
        self.group.internals.turn.run(self._whole, self.send_dispatch, self.receive_dispatch, job)

    def combine_whole(self, job: Combine) -> None:
        self.group.internals.turn.run(self._whole, self.send_combine, self.receive_combine, job)

    def fuses(self, experts: Experts, num_tokens: int, num_slots: int) -> bool:
        return self.exchange.can_fuse and cast(FusingExchange, self.exchange).fuses(experts, num_tokens, num_slots)

    def run_fused(self, dispatch: Dispatch, experts: Experts, combine: Combine) -> None:
        """In the group's turn, on the lane that both jobs name."""
        self.send_dispatch(self.exchange, dispatch)
        self.step(functools.partial(cast(FusingExchange, self.exchange).serve, experts), dispatch, "dispatch")
        self.send_combine(self.exchange, combine)
        self.receive_combine(self.exchange, combine)

    def make_room(self, num_tokens: int) -> None:
        """For max_tokens=None: grow the buffers if any rank's batch needs it. Pending work keeps the old ones."""
        group, call = self.group, f"dispatch() of {self.settings.description}"
        if tape.recording():
            raise ValueError("with max_tokens=None a dispatch sizes its buffers on the host, so it can't be recorded")
        most = max(group.internals.gather(num_tokens, call))
        if most > self.exchange.max_tokens:
            with torch.inference_mode(False):
                self.exchange = open_exchange(group, self.settings, most + most // 4, self.totals)

    def send_dispatch(self, exchange: Exchange, job: Dispatch) -> None:
        key = (
            exchange.name,
            "dispatch",
            job.lane,
            job.routing.num_slots,
            job.ids is None and "like",
            job.is_fp8 and "fp8",
            job.token_weights is not None and "topk_weights",
            job.zero_copy and ("zero_copy" if job.wait else "zero_copy, wait=False"),
        )
        job.signature = self._signatures.get(key) or self._sign(key)
        self.step(exchange.send_dispatch, job, "dispatch")
        self._holders[job.lane] = "a pending dispatch"

    def receive_dispatch(self, exchange: Exchange, job: Dispatch) -> None:
        """Where `job.tokens` is None, this waits for the host and makes a tensor of just the rows that arrive."""
        self.group.check()
        self.step(exchange.receive_routing, job, "dispatch")
        if job.tokens is None:
            with self.group.internals.health.guard("dispatch()"):
                self.group.synchronize()
                self.make_outputs(exchange, job, (int(job.routing.word(EXTENT)),))
        self.step(exchange.receive_tokens, job, "dispatch")
        if job.zero_copy:
            self.hold_view(job.lane, self.releases[job.lane])
        else:
            self.release(job.lane)

    def make_outputs(self, exchange: Exchange, job: Dispatch, rows: tuple[int, ...]) -> None:
        """Give a job the tokens and scales that it lacks."""
        settings, new = self.settings, torch.zeros if job.zeroed else torch.empty
        if job.tokens is None:
            shape, dtype = (*rows, settings.hidden), torch.float8_e4m3fn if job.is_fp8 else settings.dtype
            if job.zero_copy:
                job.tokens = exchange.view(job.lane, shape, dtype)
            else:
                job.tokens = new(shape, dtype=dtype, device=self.group.device)
        if job.is_fp8:
            shape = *rows, settings.num_scales
            if job.zero_copy:
                job.token_scales = exchange.view_scales(job.lane, shape)
            else:
                job.token_scales = new(shape, dtype=torch.float32, device=self.group.device)

    def send_combine(self, exchange: Exchange, job: Combine) -> None:
        key = (
            exchange.name,
            "combine",
            job.lane,
            job.routing.num_slots,
            job.y is None and not job.is_sent and "no rows",
            job.values is not None and "slot_values",
            job.holds_view and "of a zero-copy batch",
        )
        job.signature = self._signatures.get(key) or self._sign(key)
        self.step(exchange.send_combine, job, "combine")
        self._holders[job.lane] = "a pending combine"

    def receive_combine(self, exchange: Exchange, job: Combine) -> None:
        self.group.check()
        self.step(exchange.receive_combine, job, "combine")
        self.release(job.lane)

    def _whole(self, send: Callable[..., None], receive: Callable[..., None], job: Dispatch | Combine) -> None:
        job.lane = self.free_lane()
        send(self.exchange, job)
        receive(self.exchange, job)

    def step(self, step: Callable[[Any], None], job: Any, name: str) -> None:
        """Leaving a step midway would put this rank's halves out of turn, so it closes the group."""
        if self.jobs is not None:
            self.jobs.append(job)
        try:
            step(job)
        except Refused:
            raise
        except BaseException:
            self.group.internals.health.interrupt(f"{name}()")
            raise

    def _sign(self, key: tuple[Any, ...]) -> int:
        buffers, operation, lane, num_slots, *options = key
        arguments = ", ".join([f"{num_slots} slots", *filter(None, options), f"lane {lane}"])
        call = f"{operation}({arguments}) of {self.settings.description}, {buffers}"
        self._signatures[key] = self.group.internals.island.sign(call, for_good=True)
        return self._signatures[key]


def open_exchange(group: Group, settings: Settings, max_tokens: int, totals: Totals) -> Exchange:
    if group.internals.network:
        from crossrank.ep.network import NetworkExchange

        return NetworkExchange(group, settings, max_tokens, totals)
    return target.implementation(__package__, group.device).DeviceExchange(group, settings, max_tokens, totals)
