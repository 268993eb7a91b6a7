"""Which device a rank uses."""

import contextlib
import ctypes
import os

import torch

from crossrank.toolchain import torch_private

DeviceLike = str | torch.device | None

_NOT_INITIALIZED = 3  # the driver's answer before cuInit


def resolve(device: DeviceLike, *, fork: bool = False) -> torch.device:
    """None means CUDA where there is a GPU, else the CPU. With `fork` the driver isn't started to find out."""
    if device is None:
        has_gpu = torch.cuda.device_count() if fork else torch.cuda.is_available()
        return torch.device("cuda" if has_gpu else "cpu")
    try:
        chosen = torch.device(device)
    except RuntimeError:
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"the device must be 'cpu', 'cuda' or 'cuda:N', not {device!r}")
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"there is no {chosen} device: PyTorch sees {torch.cuda.device_count()} GPUs")
    return chosen if chosen.type == "cuda" else torch.device("cpu")


def claim(device: torch.device, local_rank: int) -> torch.device:
    """Make a rank's GPU current. Without an index, local ranks take the GPUs in turn, and share them if too few."""
    if device.type == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count() if device.index is None else device.index)
        torch.cuda.set_device(device)
    return device


def keep_current(device: torch.device) -> torch.device:
    """For `cuda` with no index, the GPU that the program has chosen, if it already uses one."""
    is_chosen = device == torch.device("cuda") and torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if is_chosen else device


def current(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Makes a GPU this thread's current one for a while, for calls that take no device."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def is_capturing(device: torch.device) -> bool:
    """Whether calls on this device are going into a CUDA graph. Each device has a current stream of its own."""
    if device.type != "cuda":
        return False
    if device.index == torch_private.current_device():  # the usual case, in a tenth of the time
        return torch.cuda.is_current_stream_capturing()
    with current(device):
        return torch.cuda.is_current_stream_capturing()


def driver_has_started() -> bool:
    """If so, a fork of this process can't use CUDA."""
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _NOT_INITIALIZED)
