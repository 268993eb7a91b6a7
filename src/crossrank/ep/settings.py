"""What an ExpertParallel is built from, checked, and the sizes that follow."""

import torch

from crossrank.checks import FLOATS, check_choice, check_count
from crossrank.ep.placement import Placement, check_placement
from crossrank.ep.runs import Runs
from crossrank.kernels.grouped.reference import SCALE_GROUP

MOST_SLOTS = 64
_MOST_ROWS = 2**31 - 1


class Settings:
    """`layout` is "padded" [L, capacity, H], "packed" by expert, or "ranked": one row for each token and rank.

    From here down experts are physical: `num_experts` includes the `num_redundant` replicas of a placement.
    """

    def __init__(
        self,
        rank: int,
        size: int,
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
        for name, count in ("num_experts", num_experts), ("hidden", hidden), ("top_k", top_k), ("alignment", alignment):
            check_count(name, count, 1)
        check_choice("mode", mode, ("low_latency", "high_throughput"))
        if layout not in (None, "packed"):
            raise ValueError(f"layout must be None or 'packed', not {layout!r}")
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be bfloat16, float16 or float32, not {dtype}; FP8 is an option of dispatch")
        if top_k > MOST_SLOTS:
            raise ValueError(f"top_k can be at most {MOST_SLOTS}, not {top_k}")
        if alignment != 1 and layout != "packed":
            raise ValueError("alignment goes with layout='packed'")
        self.low_latency = mode == "low_latency"
        if max_tokens is not None:
            check_count("max_tokens", max_tokens, 1)
        elif self.low_latency:
            raise ValueError("max_tokens=None waits for the host, so it is for mode='high_throughput' only")
        if placement is not None:
            check_placement("placement", placement, num_experts, size)

        self.runs = Runs.even(num_experts, size) if placement is None else Runs(list(map(len, placement.table)))
        self.num_redundant = sum(self.runs.counts) - num_experts
        self.rank, self.size, self.mode, self.dtype = rank, size, mode, dtype
        self.num_experts = num_experts + self.num_redundant
        self.hidden, self.top_k, self.max_tokens = hidden, top_k, max_tokens
        self.layout = layout or ("padded" if self.low_latency else "ranked")
        self.alignment, self.reserve_views = alignment, bool(reserve_views)
        self.num_local, self.most_local = self.runs.counts[rank], max(self.runs.counts)
        self.num_scales = -(-hidden // SCALE_GROUP)
        self.by_expert = self.layout != "ranked"
        self.term_for_each_slot = self.low_latency  # else for each rank
        self.across_islands = False
        self.description = (
            f"ExpertParallel(num_experts={num_experts}, hidden={hidden}, top_k={top_k}, max_tokens={max_tokens}, "
            f"mode={mode!r}, dtype={dtype}, layout={layout!r}, alignment={alignment}, reserve_views={reserve_views}"
            f"{'' if placement is None else ', placement=...'})"
        )

    def logical_id(self, bad_id: int) -> int:
        """The id that the caller gave, for one that is out of range. See `replicas.reference`."""
        return bad_id - self.num_redundant if bad_id > 0 else bad_id

    def num_terms(self, num_slots: int) -> int:
        """The most rows that combine adds for one token: one for each slot, or for each rank."""
        return num_slots if self.term_for_each_slot else min(num_slots, self.size)

    def row_shape(self, max_tokens: int, num_local: int) -> tuple[int, ...]:
        """The leading sizes of the tokens that a rank with `num_local` experts can be sent."""
        if self.layout == "padded":
            return num_local, self.size * max_tokens
        if self.layout == "packed":
            return (self.size * max_tokens * self.top_k + num_local * (self.alignment - 1),)
        return (self.size * max_tokens,)

    def check_indexable(self, max_tokens: int, nbytes: int) -> None:
        """Kernels number rows and slots in 32 bits, with a rank folded into some of those numbers."""
        rows = self.size * max_tokens * max(self.top_k, self.most_local) + self.most_local * self.alignment
        if max(rows, max_tokens * MOST_SLOTS) > _MOST_ROWS:
            raise ValueError(f"{self.description} needs {nbytes:,} bytes a rank, in more rows than 32 bits can number")
