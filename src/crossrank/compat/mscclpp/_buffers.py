"""Device memory. Any will do for an algorithm, so these are ordinary arrays and tensors."""

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from crossrank.checks import check_count
from crossrank.runtime.memory.bare import current_device


def GpuBuffer(shape: int | Sequence[int], dtype: Any = float) -> Any:
    """A CuPy array of zeros on the current device."""
    try:
        cupy = importlib.import_module("cupy")
    except ModuleNotFoundError:
        raise ModuleNotFoundError("GpuBuffer needs CuPy: pip install cupy-cuda13x (or 12x)", name="cupy") from None
    return cupy.zeros(shape, dtype)


class RawGpuBuffer:
    """Zeroed bytes on the current device."""

    def __init__(self, nelems: int) -> None:
        check_count("nelems", nelems, 0)
        self._memory = torch.zeros(nelems, dtype=torch.uint8, device=current_device())

    def bytes(self) -> int:
        return len(self._memory)

    nelems = bytes

    def data(self) -> int:
        return self._memory.data_ptr()

    def device_id(self) -> int:
        return self._memory.get_device()

    def to_dlpack(self, data_type: str, shape: Sequence[int] = (), strides: Sequence[int] = ()) -> Any:
        """`data_type` is the `str` of a torch dtype."""
        if not isinstance(dtype := getattr(torch, data_type.removeprefix("torch."), None), torch.dtype):
            raise ValueError(f"data_type must name a dtype, as 'torch.float16' does, not {data_type!r}")
        values = self._memory[: self.bytes() - self.bytes() % dtype.itemsize].view(dtype)
        if shape:
            values = values.as_strided(shape, strides) if strides else values[: math.prod(shape)].view(*shape)
        return torch.utils.dlpack.to_dlpack(values)
