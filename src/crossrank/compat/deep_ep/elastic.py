"""The dispatch and combine of DeepEP's `ElasticBuffer`."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.checks import check, check_count
from crossrank.collectives import barrier
from crossrank.compat.deep_ep import _common
from crossrank.compat.deep_ep._common import Bias, Event, Tokens, aligned
from crossrank.compat.deep_ep._expansion import Expansion
from crossrank.compat.deep_ep.utils import EventHandle, EventOverlap
from crossrank.ep import buffer_bytes
from crossrank.ep.slot_order import Route
from crossrank.runtime.memory.bare import current_device
from crossrank.toolchain.cuda.cards import limits_of

__all__ = ["EPHandle", "ElasticBuffer"]


class EPHandle:
    """A dispatch's routing. Its tensors are int32, on the device."""

    def __init__(
        self, route: Route, topk_idx: Tensor, num_experts: int, alignment: int, most: int, expand: bool
    ) -> None:
        self._route, self.topk_idx, self.num_experts, self.do_expand = route, topk_idx, num_experts, expand
        self.expert_alignment, self.num_max_tokens_per_rank = alignment, most
        by_rank, counts = route.counts_on_device()
        padded = counts if alignment == 1 else aligned(counts, alignment)
        ends = padded.cumsum(0, dtype=torch.int32)
        self.psum_num_recv_tokens_per_scaleup_rank = by_rank.cumsum(0, dtype=torch.int32)
        self.psum_num_recv_tokens_per_expert = ends - padded + counts if expand else ends
        self.num_unaligned_recv_tokens_per_expert = counts
        self.num_recv_tokens_per_expert_list = [aligned(count, alignment) for count in route.slots_by_expert]
        self.num_recv_tokens = route.num_rows
        worst = route.num_rows * min(route.top_k, len(counts)) + (alignment - 1) * len(counts)
        exact = sum(self.num_recv_tokens_per_expert_list)
        self.num_expanded_tokens = exact if route.slots_by_expert else aligned(worst, alignment)
        self._expansion: Expansion | None = None


class ElasticBuffer:
    """Memory is allocated at the first call of each shape. Sizes, queues, multiprocessors and transports are hints."""

    def __init__(
        self,
        group: "dist.ProcessGroup",
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        self._exchanges = _common.exchanges_over(group, max(num_cpu_timeout_secs, num_gpu_timeout_secs))
        self.group, self.rank_idx, self.num_ranks = group, group.rank(), group.size()
        self.num_max_tokens_per_rank, self.allow_multiple_reduction = num_max_tokens_per_rank, allow_multiple_reduction
        self.num_bytes = num_bytes or self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)

    def destroy(self) -> None:
        self._exchanges.close()

    @staticmethod
    def get_buffer_size_hint(
        group: "dist.ProcessGroup",
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """What a rank allocates, without the few bytes for each expert."""
        return buffer_bytes(
            group.size(), num_experts=group.size(), hidden=hidden, top_k=num_topk or group.size(),
            max_tokens=num_max_tokens_per_rank, mode="high_throughput", reserve_views=False,
        )  # fmt: skip

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream()

    def get_theoretical_num_sms(self, num_experts: int, num_topk: int, *hints: float, **more_hints: float) -> int:
        """crossrank's kernels may fill the GPU."""
        return limits_of(torch.device("cuda")).multiprocessors if torch.cuda.is_available() else 0

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        barrier(group := self._exchanges.group(next(iter(self._exchanges.groups), current_device())))
        if with_cpu_sync:
            group.synchronize()

    @torch.no_grad()
    def dispatch(
        self,
        x: Tokens,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Any, Any, Any, EPHandle, EventOverlap]:
        """Returns the rows, their ids and weights, the handle and the event. Expanded rows' gaps always hold zeros."""
        (rows, scales), totals = _common.unpacked(x), cumulative_local_expert_recv_stats
        settings: Any = num_experts, expert_alignment, num_max_tokens_per_rank
        _common.after(previous_event, previous_event_before_epilogue)
        if handle is None:
            handle = self._handle(rows, topk_idx, topk_weights, totals, settings, do_cpu_sync is not False, do_expand)
            handle.topk_idx = handle.topk_idx.clone() if do_handle_copy else handle.topk_idx
        else:
            own = _checked(handle).num_experts, handle.expert_alignment, handle.num_max_tokens_per_rank
            differs = any(given not in (None, value) for given, value in zip(settings, own, strict=True))
            if differs or topk_idx is not None or do_cpu_sync or do_expand != handle.do_expand:
                raise ValueError("with a handle, give no topk_idx or do_cpu_sync, and no settings but the handle's")
            _common.check_statistics(totals, handle.num_experts // self.num_ranks)
        route, counts = handle._route, handle.num_unaligned_recv_tokens_per_expert
        batch = route.send(rows, scales, topk_weights)
        ids, weights = route.slots_of(batch, topk_weights is not None)
        rows, scales = batch.tokens, None if scales is None else route.scales_of(batch, scales)
        if totals is not None:
            totals.add_(counts)
        if do_expand:
            starts = handle.psum_num_recv_tokens_per_expert - counts
            expansion = handle._expansion = handle._expansion or Expansion(ids, starts, handle.num_expanded_tokens)
            rows, scales = expansion.rows(rows), None if scales is None else expansion.rows(scales)
            weights = None if weights is None else expansion.values(weights)
        if scales is not None and use_tma_aligned_col_major_sf:
            scales = scales.new_empty(scales.shape[1], aligned(len(scales), 4)).T[: len(scales)].copy_(scales)
        received = rows if scales is None else (rows, scales)
        return received, None if do_expand else ids, weights, handle, _common.finished(async_with_compute_stream)

    @torch.no_grad()
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Event = None,
        previous_event_before_epilogue: Event = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Any, EventOverlap]:
        """Each token's plain sum of its rows, and each slot's value in `topk_weights` on the rank of its expert."""
        route, expansion, values = _checked(handle)._route, handle._expansion, topk_weights
        count = check("x", x, (handle.num_expanded_tokens if expansion else route.num_rows, None))[0]
        if values is not None:
            check("topk_weights", values, (count,) if expansion else (count, route.top_k), (torch.float32,))
        _common.after(previous_event, previous_event_before_epilogue)
        rows = x
        if expansion:
            rows = expansion.summed(x if self.allow_multiple_reduction else x.float())
            values = None if values is None else expansion.by_slot(values)
        elif values is not None:
            values = values.masked_fill(route.empty_slots(), 0)
        y = _common.summed(route, rows, bias, x.dtype)
        return y, None if values is None else route.bring_back(values), _common.finished(async_with_compute_stream)

    def _handle(
        self, x: Tensor, ids: Any, weights: Tensor | None, totals: Tensor | None, settings: Any, waits: bool,
        expand: bool,
    ) -> EPHandle:  # fmt: skip
        num_experts, alignment, most = settings
        alignment, most = 1 if alignment is None else alignment, self.num_max_tokens_per_rank if most is None else most
        _common.check_routing(x, ids, weights, num_experts, self.num_ranks)
        _common.check_statistics(totals, num_experts // self.num_ranks)
        check_count("expert_alignment", alignment, 1)
        check_count("num_max_tokens_per_rank", most, max(len(x), 1))
        room = max(most, self.num_max_tokens_per_rank)
        route = Route(self._exchanges, ids, num_experts, room, None if waits else most * self.num_ranks)
        return EPHandle(route, ids, num_experts, alignment, most, bool(expand))


def _checked(handle: EPHandle) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise TypeError(f"handle must be one that dispatch returned, not {type(handle).__name__}")
    return handle
