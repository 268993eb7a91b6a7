"""ExpertParallel: checks each call, and chooses the way that it takes."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from crossrank.checks import check_count
from crossrank.collectives import all_gather
from crossrank.ep import calls, gradients, moves, operators
from crossrank.ep.arguments import Arguments
from crossrank.ep.batch import Batch
from crossrank.ep.experts import Experts
from crossrank.ep.placement import Placement, check_placement
from crossrank.ep.repeats import Repeats
from crossrank.ep.replicas import Directory
from crossrank.ep.settings import Settings
from crossrank.ep.traffic import Traffic
from crossrank.kernels import Activation, Weight
from crossrank.runtime.group import Group


class ExpertParallel:
    """Dispatch and combine for experts that lie on a group's ranks. Building one is collective.

    The experts lie in contiguous runs, or as `placement` says; only one that was given a placement can `rebalance`.
    `max_tokens` bounds a rank's batch; in high-throughput mode None sizes the buffers as batches come, at the cost of
    a host wait. `layout="packed"` gives 2-D rows sorted by expert, each expert's starting at a multiple of `alignment`.
    `reserve_views=False` saves the memory that `dispatch(..., zero_copy=True)` needs.
    """

    def __init__(
        self,
        group: Group,
        *,
        num_experts: int,
        hidden: int,
        top_k: int,
        max_tokens: int | None,
        mode: str = "low_latency",
        dtype: torch.dtype = torch.bfloat16,
        layout: str | None = None,
        alignment: int = 1,
        reserve_views: bool = True,
        placement: Placement | None = None,
    ) -> None:
        if not isinstance(group, Group):
            raise TypeError(f"group must be a crossrank Group, not {type(group).__name__}")
        self.group, self.num_experts, self.hidden, self.top_k = group, num_experts, hidden, top_k
        self.max_tokens, self.mode, self.dtype, self.layout = max_tokens, mode, dtype, layout
        self._settings = Settings(
            group.rank, group.size, num_experts=num_experts, hidden=hidden, top_k=top_k, max_tokens=max_tokens,
            mode=mode, dtype=dtype, layout=layout, alignment=alignment, reserve_views=reserve_views,
            placement=placement,
        )  # fmt: skip
        self._settings.across_islands = group.internals.network is not None
        self._in_turn = group.internals.turn.run
        self._directory = None if placement is None else self._open_directory(placement)
        self._traffic = Traffic(group, self._settings)
        self._arguments = Arguments(self._traffic)
        self._repeats = Repeats(self._traffic) if self._traffic.exchange.can_repeat and max_tokens is not None else None

    @property
    def placement(self) -> Placement:
        return self._directory.placement if self._directory else Placement.contiguous(self.num_experts, self.group.size)

    @property
    def local_experts(self) -> Any:
        """This rank's experts, in local order: a `range`, or with a placement a list."""
        rank = self.group.rank
        return self._directory.placement.experts(rank) if self._directory else self._settings.runs.experts_of(rank)

    @property
    def expert_load(self) -> Tensor:
        """int64 [L] on the device: the slots that have chosen each local expert so far. `zero_()` it to start anew.

        It counts by local id, whichever expert has that id. `gather_load` counts the model's experts.
        """
        return self._traffic.totals.load

    @property
    def buffer_bytes(self) -> int:
        """The shared memory that this holds on each rank."""
        return self._traffic.exchange.nbytes

    def dispatch(
        self,
        x: Tensor,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        out: Tensor | None = None,
        like: Batch | None = None,
        wait: bool = True,
        zero_copy: bool = False,
        fp8: bool = False,
        round_scales: bool = False,
        scales: Tensor | None = None,
    ) -> Batch:
        """Send each token of x [B, H] to the experts in topk_ids [B, K], where -1 is an empty slot.

        `like` takes an earlier batch's routing instead. With `zero_copy` the tokens are a view of the receive buffer
        until the batch is combined or released. `fp8` quantises while sending; x that is float8_e4m3fn already comes
        with its `scales`. With `wait=False` this only sends, and `batch.wait()` receives.
        """
        settings, compiling = self._settings, is_compiling()
        inputs = x, scales, topk_ids, topk_weights
        is_plain = not compiling and wait and out is None and like is None and self._directory is None
        if repeats := is_plain and self._repeats:
            if batch := self._in_turn(repeats.dispatch, inputs, zero_copy, fp8, round_scales):
                return batch
        tracked = gradients.wanted(x, None if settings.low_latency else topk_weights)
        if compiling and (zero_copy or tracked or not wait or settings.max_tokens is None):
            return operators.outside_graph(
                self.dispatch, x, topk_ids, topk_weights, out=out, like=like, wait=wait, zero_copy=zero_copy, fp8=fp8,
                round_scales=round_scales, scales=scales,
            )  # fmt: skip
        num_slots = self._arguments.tokens(x, scales, topk_ids, topk_weights, like)
        if like is not None and self._directory is not None and like._placement is not self._directory.placement:
            if like._placement != self._directory.placement:
                raise ValueError("like= was dispatched under another placement, so its tokens would miss their experts")
        quantize = bool(fp8) and scales is None
        if round_scales and not quantize:
            raise ValueError("round_scales goes with fp8=True, for tokens that aren't quantised yet")
        rows = self._arguments.destination(out, like, zero_copy, fp8 or scales is not None, tracked, topk_weights)
        options = calls.Dispatching(num_slots, rows, quantize, bool(round_scales), tracked, bool(zero_copy), bool(wait))
        arguments = self._traffic, self._directory, *inputs, out, like, options
        if repeats and not tracked:
            key = inputs, zero_copy, fp8, round_scales
            return self._in_turn(repeats.note_dispatch, functools.partial(calls.dispatch, *arguments), *key)
        return calls.dispatch(*arguments) if compiling else self._in_turn(calls.dispatch, *arguments)

    def combine(
        self,
        expert_out: Tensor,
        batch: Batch,
        *,
        topk_weights: Tensor | None = None,
        out: Tensor | None = None,
        wait: bool = True,
        slot_values: Tensor | None = None,
    ) -> Any:
        """Return each of this rank's tokens the sum of its rows in `expert_out`, which is laid out like the batch.

        Low-latency mode and the packed layout apply the weights; the default high-throughput layout only adds. There
        `slot_values`, float32 and laid out like `batch.topk_weights`, also come back as [B, K] in the caller's slot
        order, and the result is a pair. With `wait=False` this only sends, and the result's `wait()` receives.
        """
        compiling = is_compiling()
        if repeats := not compiling and wait and topk_weights is None and slot_values is None and self._repeats:
            if (result := self._in_turn(repeats.combine, expert_out, batch, out)) is not None:
                return result
        weights = self._arguments.weights_to_apply(self._arguments.batch("batch", batch), topk_weights)
        tracked = gradients.wanted(expert_out, weights, slot_values)
        if compiling and (batch._exchange is not None or tracked or not wait):
            return operators.outside_graph(
                self.combine, expert_out, batch, topk_weights=topk_weights, out=out, wait=wait, slot_values=slot_values
            )
        rows = self._arguments.results(expert_out, slot_values, out, batch, tracked)
        arguments = self._traffic, expert_out, batch, weights, out, slot_values, rows, tracked, bool(wait)
        if repeats and not tracked:
            return self._in_turn(
                repeats.note_combine, functools.partial(calls.combine, *arguments), expert_out, batch, out
            )
        return calls.combine(*arguments) if compiling else self._in_turn(calls.combine, *arguments)

    def run_experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        w13: Tensor | Weight,
        w2: Tensor | Weight,
        *,
        up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: Activation | None = None,
        invariant: bool = False,
        shared: Callable[[], Tensor] | None = None,
    ) -> Tensor:
        """Dispatch, this rank's SwiGLU experts and combine as one operation, with the three steps' bits. No autograd.

        w13 [L, 2I, H], w2 [L, H, I] and the next four options are as for `kernels.routed_experts`. What `shared()`
        returns is added to the result [B, H]; it is called while the tokens travel, where that saves time.
        """
        settings, traffic, compiling = self._settings, self._traffic, is_compiling()
        experts = Experts(w13, w2, up_bias, down_bias, activation, bool(invariant))
        num_slots = self._arguments.whole_layer(x, topk_ids, topk_weights, experts)
        if shared is not None and not callable(shared):
            raise TypeError(f"shared must be a function, not {type(shared).__name__}")
        # A view saves combine's copy only where sources read the rows themselves, and would break a compiled graph.
        zero_copy = settings.low_latency and settings.reserve_views and not compiling
        # Ranks must agree on this, so it can't depend on whether this one fuses.
        overlaps = shared is not None and not compiling and not traffic.exchange.can_fuse
        extra = shared() if shared is not None and not overlaps else None
        if not compiling and traffic.fuses(experts, x.shape[0], num_slots):
            y = self._in_turn(calls.run_fused, traffic, self._directory, x, topk_ids, topk_weights, experts, zero_copy)
        else:
            batch = self.dispatch(x, topk_ids, topk_weights, zero_copy=zero_copy, wait=not overlaps)
            extra = shared() if shared is not None and overlaps else extra
            if (ids := batch.topk_ids) is not None and (weights := batch.topk_weights) is not None:
                y = self.combine(experts.on_tokens(batch.tokens, ids, weights), batch)
            else:
                y = self.combine(experts.on_sorted(batch.tokens, batch.counts, batch.offsets), batch)
        return y if extra is None else y.add_(extra)

    @contextlib.contextmanager
    def batches_up_to(self, num_tokens: int) -> Iterator[None]:
        """Within this block no rank dispatches more tokens, and every rank says the same number.

        Between hosts, CUDA ranks then needn't tell each other their sizes, and may mix graphs with eager calls.
        """
        check_count("num_tokens", num_tokens, 0)
        if self.max_tokens is None:
            raise ValueError("with max_tokens=None the ranks always exchange their sizes")
        exchange = self._traffic.exchange
        before, exchange.batch_limit = exchange.batch_limit, num_tokens
        try:
            yield
        finally:
            exchange.batch_limit = before

    def release_lanes(self) -> None:
        """Finish every pending call and give up every zero-copy view, also those of batches that were dropped."""
        for release in filter(None, tuple(self._traffic.releases)):
            release()

    def gather_load(self, *, reset: bool = False) -> Tensor:
        """Collective: int64 [E] on the CPU, the slots of all ranks that have chosen each of the model's experts.

        It waits for the device. With `reset` the count starts again.
        """
        self._in_turn(self.group.internals.agree, f"gather_load(reset={bool(reset)}) of {self!r}")
        if self._directory is None:
            counter, mine = self.expert_load, self.local_experts
            own = torch.nn.functional.pad(counter, (mine.start, self.num_experts - mine.stop))
        else:
            counter = own = self._directory.load
        load = all_gather(own[None], self.group).cpu().sum(0)
        self.group.synchronize()
        if reset:
            counter.zero_()
        return load

    def rebalance(self, placement: Placement, weights: Iterable[Tensor | Weight]) -> None:
        """Collective: take another placement, and move the experts of `weights`, each [L, ...], to follow it.

        Everything changes in place, so captured graphs stay valid. It waits for the device.
        """
        directory = self._check_successor("rebalance()", placement)
        self._traffic.check_idle("rebalance()")
        moves.rebalance(self.group, directory, placement, weights)

    def with_placement(self, placement: Placement) -> "ExpertParallel":
        """Collective: one for another layer, with this one's buffers and lanes, but its own placement and load."""
        self._check_successor("with_placement()", placement)
        other = copy.copy(self)
        other._directory = self._open_directory(placement)
        return other

    def __repr__(self) -> str:
        return self._settings.description

    def _open_directory(self, placement: Placement) -> Directory:
        self._in_turn(self.group.internals.agree, f"ExpertParallel(placement={placement!r})")
        return Directory(placement, self.group.rank, self.group.device)

    def _check_successor(self, call: str, placement: Placement) -> Directory:
        if self._directory is None:
            raise ValueError(
                f"{call} needs an ExpertParallel that was built with placement=; "
                "Placement.contiguous(num_experts, num_ranks) gives the default one"
            )
        check_placement("placement", placement, self.num_experts, self.group.size)
        if (counts := list(map(len, placement.table))) != self._settings.runs.counts:
            raise ValueError(
                f"the buffers are for ranks that hold {self._settings.runs.counts} experts, but placement gives them "
                f"{counts}. Pass previous=ep.placement to Placement.balanced"
            )
        return self._directory
