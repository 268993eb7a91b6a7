"""An all-reduce on addresses and byte counts."""

import enum
import functools
import operator

import torch

from crossrank import collectives
from crossrank.compat.mscclpp._group import Communicator
from crossrank.numerics import formats
from crossrank.runtime.memory.bare import bytes_at

_PREFIX = "default_allreduce_"


class DataType(enum.Enum):
    uint8 = formats.UINT8
    int32 = formats.INT32
    float16 = formats.FLOAT16
    bfloat16 = formats.BFLOAT16
    float32 = formats.FLOAT32
    float8_e4m3fn = formats.E4M3FN
    float8_e4m3fnuz = formats.E4M3FNUZ
    float8_e5m2 = formats.E5M2
    float8_e4m3b15 = formats.E4M3B15


class ReduceOp(enum.Enum):
    SUM = "sum"
    PROD = "prod"
    MIN = "min"
    MAX = "max"
    AVG = "avg"


class Algorithm:
    """Made by `ext.AlgorithmCollectionBuilder`."""

    def __init__(self, algorithm: str) -> None:
        self.name = _PREFIX + algorithm

    def execute(
        self,
        comm: Communicator,
        input_buffer: int,
        output_buffer: int,
        input_size: int,
        output_size: int,
        dtype: DataType,
        op: ReduceOp = ReduceOp.SUM,
        stream: int = 0,
        nblocks: int = 0,
        nthreads_per_block: int = 0,
        symmetric_memory: bool = False,
        accum_dtype: DataType | None = None,
    ) -> int:
        """Queue the all-reduce on `stream` and return 0; a failure raises. Without `accum_dtype` it sums in `dtype`.

        The block and thread counts and `symmetric_memory` are hints, which crossrank doesn't need.
        """
        accum_dtype = dtype if accum_dtype is None else accum_dtype
        for value, kind in (comm, Communicator), (dtype, DataType), (op, ReduceOp), (accum_dtype, DataType):
            if not isinstance(value, kind):
                raise TypeError(f"expected a {kind.__name__}, not {value!r}")
        group, format, accum = comm.group, dtype.value, accum_dtype.value
        if accum not in formats.accumulators(format):
            raise ValueError(f"{dtype.name} can't accumulate in {accum_dtype.name}")
        if input_size != output_size:
            raise ValueError(f"input_size and output_size must be equal, not {input_size} and {output_size}")
        x, out = (_tensor(address, input_size, format, group.device) for address in (input_buffer, output_buffer))
        with group.internals.on_stream(stream):
            collectives.all_reduce(
                x,
                group,
                op.value,
                out=None if out is x else out,
                accum=accum.dtype,
                format=format.name if format.is_fp8 else None,
                algorithm=self.name.removeprefix(_PREFIX),
            )
        return 0

    def reset(self) -> None:
        """Forget the buffers seen so far."""
        _tensor.cache_clear()


def is_nvls_supported() -> bool:
    """Whether there are several GPUs, and the current one has multicast."""
    if torch.cuda.device_count() < 2:
        return False
    from crossrank.runtime.cuda import multicast

    return multicast.is_supported(torch.device("cuda", torch.cuda.current_device()))


@functools.lru_cache(maxsize=256)
def _tensor(address: int, nbytes: int, format: formats.Format, device: torch.device) -> torch.Tensor:
    """It doesn't own the memory, so it is right for whatever lies at the address later."""
    address, nbytes = operator.index(address), operator.index(nbytes)
    if nbytes < 0 or nbytes % format.itemsize:
        raise ValueError(f"{nbytes} bytes aren't a whole number of {format} elements")
    if not nbytes:
        return torch.empty(0, dtype=format.dtype, device=device)
    if address <= 0 or address % format.itemsize:
        raise ValueError(f"{address:#x} isn't the address of a {format} buffer")
    return bytes_at(address, nbytes, device).view(format.dtype)
