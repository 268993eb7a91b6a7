"""The part of MSCCL++'s Python interface that runs its all-reduce algorithms."""

from crossrank.compat.mscclpp._algorithm import Algorithm, AlgorithmCollection, DataType, ReduceOp, is_nvls_supported
from crossrank.compat.mscclpp._buffers import GpuBuffer, RawGpuBuffer
from crossrank.compat.mscclpp._group import CommGroup, Communicator

__all__ = [
    "Algorithm",
    "AlgorithmCollection",
    "CommGroup",
    "Communicator",
    "DataType",
    "GpuBuffer",
    "RawGpuBuffer",
    "ReduceOp",
    "is_nvls_supported",
]
