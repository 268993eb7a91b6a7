"""A high-throughput routing whose received ids keep the sender's slot order, and which carries rows of any shape.

An ExpertParallel sorts a row's ids. So it is told of k times as many experts, one for each expert and place among the
k slots (`kernels.routes`), and the receiver puts each id and weight back in its place.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossrank.checks import FLOATS, check, check_count
from crossrank.collectives import all_gather
from crossrank.ep.batch import Batch
from crossrank.ep.on_demand import Exchanges
from crossrank.ep.parallel import ExpertParallel
from crossrank.kernels import routes
from crossrank.kernels.grouped.reference import SCALE_GROUP

_LEAST_ROOM = 128  # tokens
_MOST_SPARE_BYTES = 16 << 20  # of room for all rows that could arrive, with which a dispatch can be a repeat


def check_experts(num_experts: int, num_ranks: int) -> None:
    check_count("num_experts", num_experts, 1)
    if num_experts % num_ranks:
        raise ValueError(f"num_experts must be a multiple of the {num_ranks} ranks, not {num_experts}")


class Route:
    """Making one is collective. Without `num_rows` it waits for the device, to learn how many rows will arrive.

    With it, `max_tokens` bounds every rank's batch, and nothing waits.
    """

    def __init__(
        self, exchanges: Exchanges, ids: Tensor, num_experts: int, max_tokens: int = 0, num_rows: int | None = None,
        counted: routes.Routes | None = None,
    ) -> None:  # fmt: skip
        self._exchanges, self._group = exchanges, exchanges.group(ids.device)
        size, rank = self._group.size, self._group.rank
        self._keys, _, self._counts = counted or routes.count_routes(ids, num_experts, size)
        self._num_experts, self._batches = num_experts, dict[tuple[int, torch.dtype], tuple[ExpertParallel, Batch]]()
        self._mine = slice(size + rank * num_experts // size, size + (rank + 1) * num_experts // size)
        self._table: Tensor | None = None
        self.slots_by_expert: list[int] = []
        self._is_counted = num_rows is None
        if num_rows is None:
            table = self._everyones_counts().cpu().numpy()
            if len(wrong := table[:, -2].nonzero()[0]):
                raise ValueError(f"topk_idx on ranks {wrong.tolist()} has ids beyond the {num_experts} experts")
            num_rows, self.slots_by_expert = int(table[:, rank].sum()), table[:, self._mine].sum(0).tolist()
            if (most := int(table[:, -1].max())) > max_tokens:
                max_tokens = max(1 << (most - 1).bit_length(), _LEAST_ROOM)
        self.num_tokens, self.top_k = ids.shape
        self.num_rows, self._max_tokens = num_rows, max(max_tokens, 1)

    def counts_on_device(self) -> tuple[Tensor, Tensor]:
        """Collective: the rows that come from each rank, and the slots of each local expert, as int32."""
        table = self._everyones_counts()
        return table[:, self._group.rank], table[:, self._mine].sum(0, dtype=torch.int32)

    def send(self, x: Tensor, scales: Tensor | None = None, weights: Tensor | None = None) -> Batch:
        """FP8 rows may have up to one 32-bit word of scales for each 128 channels. `scales_of` returns them."""
        hidden = check_rows(x, scales, self.num_tokens)
        if scales is not None:
            scales = scales.view(torch.float32)
            missing = -(-hidden // SCALE_GROUP) - scales.shape[1]
            scales = F.pad(scales, (0, missing)) if missing else scales
        kind = hidden, x.dtype if scales is None else torch.bfloat16
        if kind in self._batches:
            ep, first = self._batches[kind]
            return ep.dispatch(x, topk_weights=weights, like=first, scales=scales)
        top_k = self.top_k
        ep = self._exchanges.parallel(
            x.device, kind[1], "high_throughput", self._num_experts * top_k, hidden, top_k, self._max_tokens
        )
        most_rows = self._group.size * (ep.max_tokens or 0)
        if self._is_counted and most_rows * hidden * x.itemsize <= _MOST_SPARE_BYTES:
            batch = ep.dispatch(x, self._keys, weights, scales=scales)
            batch._keep_rows(self.num_rows)
        else:
            batch = ep.dispatch(x, self._keys, weights, out=x.new_empty(self.num_rows, hidden), scales=scales)
        self._batches[kind] = ep, batch
        return batch

    def slots_of(self, batch: Batch, weighted: bool) -> tuple[Tensor, Tensor | None]:
        """int64 local ids [rows, k] with -1 in the slots of other ranks, and their weights with 0."""
        assert batch.topk_ids is not None
        return routes.restore_slots(batch.topk_ids, batch.topk_weights if weighted else None, batch.num_tokens)

    def empty_slots(self) -> Tensor:
        """bool [rows, k]: those that chose no expert of this rank."""
        return self.slots_of(next(iter(self._batches.values()))[1], False)[0] < 0

    @staticmethod
    def scales_of(batch: Batch, sent: Tensor) -> Tensor:
        assert batch.scales is not None
        return batch.scales[:, : sent.shape[1]].contiguous().view(sent.dtype)

    def bring_back(self, rows: Tensor) -> Tensor:
        """Each token's sum over the ranks. Rows of a width or dtype that wasn't sent cost a dispatch first."""
        kind = check("x", rows, (self.num_rows, None))[1], rows.dtype
        if kind not in self._batches:
            self.send(rows.new_empty(self.num_tokens, kind[0]))
        ep, batch = self._batches[kind]
        return ep.combine(rows, batch)

    def _everyones_counts(self) -> Tensor:
        if self._table is None:
            self._table = all_gather(self._counts, self._group).view(self._group.size, -1)
        return self._table


def check_rows(x: Tensor, scales: Tensor | None, num_tokens: int | None) -> int:
    """Returns the width."""
    count, hidden = check("x", x, (num_tokens, None), FLOATS if scales is None else (torch.float8_e4m3fn,))
    if scales is not None:
        width = check("x's scales", scales, (count, None), (torch.float32, torch.int32))[1]
        if not 1 <= width <= (most := -(-hidden // SCALE_GROUP)):
            raise ValueError(f"rows of {hidden} channels can carry from 1 to {most} scales, not {width}")
    return hidden
