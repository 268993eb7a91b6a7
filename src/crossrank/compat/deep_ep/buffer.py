"""DeepEP's `Buffer`, and its normal mode."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.checks import INTEGERS, check, check_count
from crossrank.collectives import all_reduce
from crossrank.compat.deep_ep import _common
from crossrank.compat.deep_ep._common import Bias, Event, Tokens
from crossrank.compat.deep_ep._config import Config
from crossrank.compat.deep_ep._low_latency import LowLatencyCalls
from crossrank.compat.deep_ep.utils import EventHandle, EventOverlap
from crossrank.ep.on_demand import Exchanges
from crossrank.ep.slot_order import Route, check_experts
from crossrank.kernels import routes
from crossrank.runtime.connect.mpi import join_communicator

__all__ = ["Buffer"]


class _Handle(NamedTuple):
    route: Route


class Buffer(LowLatencyCalls):
    """Memory is allocated at the first call of each shape, on its tensors' device. Sizes and transports are hints."""

    num_sms = 20
    _layout: tuple[Tensor, int, routes.Routes] | None = None  # the latest, for the dispatch that is given it

    def __init__(
        self,
        group: "dist.ProcessGroup | None",
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        if group is not None:
            exchanges, self.rank, size = _common.exchanges_over(group), group.rank(), group.size()
        elif comm is not None:
            exchanges = Exchanges(lambda device: join_communicator(comm, device))
            self.rank, size = comm.Get_rank(), comm.Get_size()
        else:
            raise ValueError("a Buffer needs a process group, or an mpi4py communicator as comm=")
        super().__init__(exchanges, size, enable_shrink)
        self.group, self.num_nvl_bytes, self.num_rdma_bytes = group or comm, num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.explicitly_destroy = low_latency_mode, explicitly_destroy

    def destroy(self) -> None:
        self._combine_buffers.clear()
        self._exchanges.close()

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = new_num_sms

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_comm_stream(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream()

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, None, Tensor, Tensor, EventOverlap]:
        """The tokens for each rank, None, the slots for each expert, and whether each token goes to each rank."""
        check_experts(num_experts, size := self.group_size)
        _common.after(previous_event)
        counted = routes.count_routes(topk_idx, num_experts, size)
        self._layout, counts = (topk_idx, num_experts, counted), counted.counts.clone()
        return counts[:size], None, counts[size:-2], counted.in_rank, _common.finished(async_finish)

    @torch.no_grad()
    def dispatch(
        self,
        x: Tokens,
        handle: _Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Any, Any, Any, Any, Any, EventOverlap]:
        """Returns the rows, their ids and weights, each local expert's aligned count, the handle and the event."""
        rows, scales = _common.unpacked(x)
        check_count("expert_alignment", expert_alignment, 1)
        check_count("num_worst_tokens", num_worst_tokens, 0)
        if topk_idx is None and topk_weights is not None or handle is not None and topk_idx is not None:
            raise ValueError("topk_weights go with topk_idx, and neither goes with a handle")
        _common.after(previous_event)
        if handle is None:
            route = self._route(rows, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert, num_worst_tokens)
        else:
            route = _route_of(handle)
        batch = route.send(rows, scales, topk_weights)
        received = batch.tokens if scales is None else (batch.tokens, route.scales_of(batch, scales))
        if handle is not None:
            return received, None, None, None, None, _common.finished(async_finish)
        ids, weights, counts = None, None, route.slots_by_expert
        if topk_idx is not None:
            ids, weights = route.slots_of(batch, topk_weights is not None)
        elif num_tokens_per_expert is not None and not num_worst_tokens:
            totals = all_reduce(num_tokens_per_expert.clone(), self._exchanges.group(rows.device))
            counts = totals.view(self.group_size, -1)[self.rank].tolist()
        counts = [_common.aligned(count, expert_alignment) for count in counts]
        return received, ids, weights, counts, _Handle(route), _common.finished(async_finish)

    @torch.no_grad()
    def combine(
        self,
        x: Tensor,
        handle: _Handle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: Event = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Any, EventOverlap]:
        """Each token's plain sum over the ranks: of its rows, and of its rows of `topk_weights`."""
        route = _route_of(handle)
        check("x", x, (route.num_rows, None))
        if topk_weights is not None:
            check("topk_weights", topk_weights, (route.num_rows, None), (torch.float32,))
        _common.after(previous_event)
        y = _common.summed(route, x, bias, x.dtype)
        return y, None if topk_weights is None else route.bring_back(topk_weights), _common.finished(async_finish)

    def _route(self, x: Tensor, ids: Any, weights: Tensor | None, in_rank: Any, by_expert: Any, worst: int) -> Route:
        size, num_experts = self.group_size, check("num_tokens_per_expert", by_expert, (None,), INTEGERS)[0]
        check("is_token_in_rank", in_rank, (len(x), size), (torch.bool,))
        if ids is None:
            check_experts(num_experts, size)
            ids, num_experts = torch.arange(size, device=in_rank.device).where(in_rank, -1), size
        _common.check_routing(x, ids, weights, num_experts, size)
        layout, self._layout, counted = self._layout, None, None
        if layout and layout[0] is ids and layout[1] == num_experts and layout[2].in_rank is in_rank:
            counted = layout[2]
        if not worst:
            return Route(self._exchanges, ids, num_experts, counted=counted)
        if len(x) > (most := -(-worst // size)):
            raise ValueError(f"num_worst_tokens={worst} allows each of {size} ranks {most} tokens, not {len(x)}")
        return Route(self._exchanges, ids, num_experts, most, worst, counted)


def _route_of(handle: _Handle) -> Route:
    if not isinstance(handle, _Handle):
        raise TypeError(f"handle must be one that dispatch returned, not {type(handle).__name__}")
    return handle.route
