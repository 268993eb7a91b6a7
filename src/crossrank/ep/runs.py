"""Which rank holds which physical expert."""

import itertools

from crossrank.runtime.health.status import MAX_RANKS


class Runs:
    """Physical experts are numbered rank by rank. Without a `Placement` they are the model's own."""

    def __init__(self, counts: list[int]) -> None:
        self.counts, self._starts = counts, [0, *itertools.accumulate(counts)]

    @staticmethod
    def even(num_experts: int, num_ranks: int) -> "Runs":
        """The first `num_experts % num_ranks` runs are one longer."""
        share, rest = divmod(num_experts, num_ranks)
        return Runs([share + (rank < rest) for rank in range(num_ranks)])

    def experts_of(self, rank: int) -> range:
        """In the order of their local ids."""
        return range(self._starts[rank], self._starts[rank + 1])

    def table(self) -> list[int]:
        """For each expert, its local id · MAX_RANKS + its rank. Kernels know the runs through this alone."""
        return [local * MAX_RANKS + rank for rank, count in enumerate(self.counts) for local in range(count)]
