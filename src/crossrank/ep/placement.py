"""Which rank holds which expert."""

from dataclasses import dataclass

from crossrank.runtime.health.status import MAX_RANKS


@dataclass(frozen=True)
class Placement:
    """Contiguous runs, the first `num_experts % size` of them one longer. Nothing else may assume that."""

    num_experts: int
    size: int  # ranks

    def experts_of(self, rank: int) -> range:
        """In the order of their local ids."""
        share, rest = divmod(self.num_experts, self.size)
        first = rank * share + min(rank, rest)
        return range(first, first + share + (rank < rest))

    @property
    def most_on_a_rank(self) -> int:
        return max(len(self.experts_of(rank)) for rank in range(self.size))

    def table(self) -> list[int]:
        """For each expert, its local id · MAX_RANKS + its rank. Kernels know the placement through this alone."""
        runs = ((rank, self.experts_of(rank)) for rank in range(self.size))
        homes = {expert: local * MAX_RANKS + rank for rank, run in runs for local, expert in enumerate(run)}
        return [homes[expert] for expert in range(self.num_experts)]
