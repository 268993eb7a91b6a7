"""The enumerations, tensors and argument records of `nccl.ep`."""

import ctypes
import enum
import math
import numbers
from dataclasses import dataclass, field
from typing import Any

import torch

from crossrank.checks import check_memory
from crossrank.compat.nccl_ep import _types
from crossrank.compat.nccl_ep.core import NcclDataType
from crossrank.runtime.memory.bare import bytes_at, current_device

AllocFn = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_void_p), ctypes.c_size_t, ctypes.c_void_p)
FreeFn = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_DTYPES = _types.DTYPES | {
    NcclDataType.UINT32: torch.uint32,
    NcclDataType.UINT64: torch.uint64,
    NcclDataType.FLOAT8E4M3: torch.float8_e4m3fn,
}


class Algorithm(enum.IntEnum):
    LOW_LATENCY = 0
    HIGH_THROUGHPUT = 1


class Layout(enum.IntEnum):
    UNSET = 0
    EXPERT_MAJOR = 1
    RANK_MAJOR = 2
    FLAT = 3


class PassDir(enum.IntEnum):
    FWD = 0
    BWD = 1


class Tensor:
    """A PyTorch tensor, anything with DLPack, or an address on the current device with its `dtype` and `shape`."""

    def __init__(self, buffer: Any, *, dtype: int | None = None, shape: tuple[int, ...] | None = None) -> None:
        self.buffer = None if isinstance(buffer, numbers.Integral) else buffer
        if (self.buffer is None) != (dtype is not None) or (dtype is None) != (shape is None):
            raise ValueError("dtype and shape go with an address, and only with one")
        if dtype is None or shape is None:
            self.values = buffer.detach() if isinstance(buffer, torch.Tensor) else torch.from_dlpack(buffer)
        elif nbytes := math.prod(shape) * (kind := _DTYPES[NcclDataType(dtype)]).itemsize:
            if buffer <= 0:
                raise ValueError(f"{buffer:#x} isn't the address of a buffer")
            self.values = bytes_at(int(buffer), nbytes, current_device()).view(kind).view(shape)
        else:
            self.values = torch.empty(shape, dtype=kind, device=current_device())
        check_memory("buffer", self.values)
        self.ndim, self.sizes, self.data = self.values.ndim, tuple(self.values.shape), self.values.data_ptr()


@dataclass
class AllocConfig:
    alloc_fn: int = 0
    free_fn: int = 0
    context: int = 0


@dataclass
class GroupConfig:
    """The budget of received tokens and the four numbers from `rdma_buffer_size` on are hints."""

    algorithm: Algorithm = Algorithm.LOW_LATENCY
    num_experts: int = 0
    max_dispatch_tokens_per_rank: int = 0
    max_recv_tokens_per_rank: int = 0
    max_token_bytes: int = 0
    rdma_buffer_size: int = 0
    num_qp_per_rank: int = 0
    num_channels: int = 0
    max_num_sms: int = 0
    alloc: AllocConfig = field(default_factory=AllocConfig)
    enable_mask: bool = False
    timeout_ns: int = 0


@dataclass
class HandleConfig:
    dispatch_output_per_expert_alignment: int = 0


@dataclass
class DispatchConfig:
    send_only: int = 0
    round_scales: int = 0
    pass_direction: PassDir = PassDir.FWD


@dataclass
class CombineConfig:
    send_only: int = 0
    pass_direction: PassDir = PassDir.FWD


@dataclass
class LayoutInfo:
    expert_counters: Tensor | None = None
    src_rank_counters: Tensor | None = None
    expert_offsets: Tensor | None = None
    recv_total_counter: Tensor | None = None


@dataclass
class CombineInputs:
    tokens: Tensor | None = None
    topk_weights: Tensor | None = None


@dataclass
class CombineOutputs(CombineInputs):
    """In low-latency mode `topk_weights` is read."""


@dataclass
class DispatchInputs(CombineInputs):
    scales: Tensor | None = None


@dataclass
class DispatchOutputs(DispatchInputs):
    topk_idx: Tensor | None = None
