"""Copies between the host and the device that don't make the host wait for the steps that are queued."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor


def upload(values: ArrayLike, dtype: DTypeLike, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensors: list[Tensor]) -> Callable[[], list[Tensor]]:
    """The function returned waits for the copies. On the CPU nothing is copied."""
    if not tensors[0].is_cuda:
        return lambda: tensors
    on_host = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    copied = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait() -> list[Tensor]:
        copied.synchronize()
        return on_host

    return wait
