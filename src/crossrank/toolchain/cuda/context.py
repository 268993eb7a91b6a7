"""Calls to the CUDA driver, in the context that PyTorch uses."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver


def call(function: Any, *arguments: Any) -> Any:
    """A driver call's result. A failure is an OSError."""
    code, *results = function(*arguments)
    if code != driver.CUresult.CUDA_SUCCESS:
        raise OSError(f"{function.__name__} returned {code.name}")
    return results[0] if results else None


@contextlib.contextmanager
def drained(device: torch.device) -> Iterator[None]:
    """Wait for the device, and send the driver's calls to it. The thread then gets its own current device back."""
    torch.cuda.synchronize(device)
    call(driver.cuCtxPushCurrent, _primary_context(device.index))
    try:
        yield
    finally:
        call(driver.cuCtxPopCurrent)


def adopt(index: int) -> None:
    """For a thread that has this device as its current one, but may have no context yet."""
    call(driver.cuCtxSetCurrent, _primary_context(index))


def _primary_context(index: int) -> Any:
    handle = call(driver.cuDeviceGet, index)
    context = call(driver.cuDevicePrimaryCtxRetain, handle)
    call(driver.cuDevicePrimaryCtxRelease, handle)  # PyTorch holds it
    return context


@functools.cache
def load_function(cubin: bytes, name: str, shared_bytes: int, index: int) -> int:
    adopt(index)
    function = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, cubin), name.encode())
    attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    call(driver.cuFuncSetAttribute, function, attribute, shared_bytes)
    return int(function)
