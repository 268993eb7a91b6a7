"""Tensors over bare addresses, for libraries that take tensors and from interfaces that pass addresses."""

import ctypes

import torch
from torch import Tensor


def bytes_at(address: int, nbytes: int, device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * nbytes).from_address(address), dtype=torch.uint8)
    from crossrank.runtime.cuda import memory

    return memory.wrap(address, nbytes, None, device)
