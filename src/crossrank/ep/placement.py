"""Which rank holds which expert."""

from crossrank.runtime.health.status import MAX_RANKS


def local_experts(num_experts: int, rank: int, size: int) -> range:
    """Contiguous runs, the first `num_experts % size` of them one longer."""
    share, rest = divmod(num_experts, size)
    first = rank * share + min(rank, rest)
    return range(first, first + share + (rank < rest))


def placement_table(num_experts: int, size: int) -> list[int]:
    """For each expert, its local id · MAX_RANKS + its rank. Kernels know the placement through this table alone."""
    sizes = (len(local_experts(num_experts, rank, size)) for rank in range(size))
    return [local * MAX_RANKS + rank for rank, num_local in enumerate(sizes) for local in range(num_local)]
