"""The low-latency mode of DeepEP's `Buffer`."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, check, check_count, check_writable
from crossrank.compat.deep_ep import _common
from crossrank.compat.deep_ep.utils import EventOverlap
from crossrank.ep import Batch, ExpertParallel, buffer_bytes
from crossrank.ep.on_demand import Exchanges
from crossrank.kernels.grouped.reference import SCALE_GROUP

_USUAL_TOP_K = 8


class _Handle(NamedTuple):
    ep: ExpertParallel
    batch: Batch
    shape: tuple[int, int, int]


class LowLatencyCalls:
    def __init__(self, exchanges: Exchanges, group_size: int, enable_shrink: bool) -> None:
        self._exchanges, self.group_size, self.enable_shrink = exchanges, group_size, enable_shrink
        self._combine_buffers: dict[ExpertParallel, Tensor] = {}
        if enable_shrink:
            warnings.warn("enable_shrink masks no rank here: one that fails makes every call raise", stacklevel=3)

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """What a rank allocates for 8 slots a token."""
        return buffer_bytes(
            num_ranks, num_experts=num_experts, hidden=hidden, top_k=_USUAL_TOP_K,
            max_tokens=num_max_dispatch_tokens_per_rank, reserve_views=False,
        )  # fmt: skip

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """The two modes share no memory here, so neither leaves the other any to clean."""

    @torch.no_grad()
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Any, Tensor, _Handle, EventOverlap, Any]:
        """Returns each local expert's rows, their counts, the handle, the event, and the hook that fills the two."""
        hidden, max_tokens = check("x", x, (None, None))[1], num_max_dispatch_tokens_per_rank
        check_count("num_max_dispatch_tokens_per_rank", max_tokens, 1)
        _common.check_routing(x, topk_idx, None, num_experts, self.group_size)
        _common.check_statistics(cumulative_local_expert_recv_stats, num_local := num_experts // self.group_size)
        _refuse(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats is not None)
        if use_fp8 and use_ue8m0 and (not round_scale or hidden % (4 * SCALE_GROUP)):
            raise ValueError("use_ue8m0 needs round_scale=True, and a hidden size that is a multiple of 512")
        ep = self._exchanges.parallel(
            x.device, x.dtype, "low_latency", num_experts, hidden, topk_idx.shape[1], max_tokens
        )
        shape = num_local, self.group_size * max_tokens, hidden
        rows = x.new_empty(shape, dtype=torch.float8_e4m3fn if use_fp8 else x.dtype)
        counts, scales = x.new_empty(num_local, dtype=torch.int32), None
        if use_fp8:
            width, dtype = (hidden // 4, torch.int32) if use_ue8m0 else (hidden, torch.float32)
            scales = x.new_empty(num_local, -(-width // SCALE_GROUP), shape[1], dtype=dtype).mT
        batch = ep.dispatch(
            x, topk_idx, out=rows, wait=not return_recv_hook, fp8=use_fp8, round_scales=use_fp8 and round_scale
        )

        def receive() -> None:
            counts.copy_(batch.counts)
            if scales is not None and batch.scales is not None:
                scales.copy_(_exponents(batch.scales) if use_ue8m0 else batch.scales)
            if cumulative_local_expert_recv_stats is not None:
                cumulative_local_expert_recv_stats.add_(counts)

        hook = _now_or_later(receive, return_recv_hook)
        handle = _Handle(ep, batch, shape)
        return (rows, scales) if use_fp8 else rows, counts, handle, _common.finished(async_finish), hook

    @torch.no_grad()
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
    ) -> tuple[Tensor, EventOverlap, Any]:
        """Each token's weighted sum, over the slots that the dispatch used and `topk_idx` hasn't set to -1 since."""
        ep, batch, _ = _checked(handle)
        _refuse(use_logfmt=use_logfmt, combine_wait_recv_cost_stats=combine_wait_recv_cost_stats is not None)
        check("topk_weights", topk_weights, check("topk_idx", topk_idx, (None, None), INTEGERS), (torch.float32,))
        if zero_copy:
            if ep not in self._combine_buffers:
                raise ValueError(
                    "zero_copy=True sends what get_next_low_latency_combine_buffer returned; call it first"
                )
            x = self._combine_buffers[ep]
        if out is None:
            out = topk_weights.new_empty(len(topk_idx), ep.hidden, dtype=ep.dtype)
        weights = topk_weights.masked_fill(topk_idx < 0, 0)
        pending = ep.combine(x, batch, topk_weights=weights, out=out, wait=not return_recv_hook)
        return out, _common.finished(async_finish), pending.wait if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: _Handle) -> Tensor:
        """Where to write the experts' results for a combine with `zero_copy=True`."""
        ep, _, shape = _checked(handle)
        if ep not in self._combine_buffers:
            with torch.inference_mode(False):
                self._combine_buffers[ep] = torch.empty(shape, dtype=ep.dtype, device=ep.group.device)
        return self._combine_buffers[ep]

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """No rank is ever masked: this writes zeros, or raises the error that names a rank that has failed."""
        check_writable("mask_status", mask_status, (self.group_size,), INTEGERS)
        self.low_latency_clean_mask_buffer()
        mask_status.zero_()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        _refuse(mask=mask)

    def low_latency_clean_mask_buffer(self) -> None:
        """A rank that has failed can't come back, so this raises its error."""
        for group in self._exchanges.groups.values():
            group.check()


def _exponents(scales: Tensor) -> Tensor:
    """Powers of two as one byte each, four to a word."""
    return (scales.view(torch.int32) >> 23).to(torch.uint8).view(torch.int32)


def _now_or_later(receive: Callable[[], None], later: bool) -> Callable[[], None] | None:
    if not later:
        receive()
    return torch.no_grad()(receive) if later else None


def _checked(handle: _Handle) -> _Handle:
    if not isinstance(handle, _Handle):
        raise TypeError(f"handle must be one that low_latency_dispatch returned, not {type(handle).__name__}")
    return handle


def _refuse(**options: bool) -> None:
    for name, is_given in options.items():
        if is_given:
            raise ValueError(f"crossrank's deep_ep can't honour {name}")
