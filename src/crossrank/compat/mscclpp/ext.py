"""MSCCL++'s collection of ready-made algorithms."""

from crossrank.collectives.choice import ALGORITHMS
from crossrank.compat.mscclpp._algorithm import Algorithm, AlgorithmCollection, is_nvls_supported

__all__ = ["AlgorithmCollectionBuilder"]


class AlgorithmCollectionBuilder:
    @classmethod
    def reset(cls) -> None:
        """Builders keep no state, so there is nothing to forget."""

    def build_default_algorithms(self, scratch_buffer: int, scratch_buffer_size: int, rank: int) -> AlgorithmCollection:
        """The all-reduce algorithms that this machine can run. A group has its own scratch, so yours isn't touched."""
        names = [name for name in (*ALGORITHMS, "nvls_warp_pipeline") if "nvls" not in name or is_nvls_supported()]
        return AlgorithmCollection(map(Algorithm, names))
