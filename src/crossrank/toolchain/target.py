"""Which of an operation's two implementations serves a device. Every layer asks here."""

import functools
import importlib
import os
from typing import Any

import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# Tests set this, under TRITON_INTERPRET=1, to run the Triton kernels on CPU tensors.
triton_on_cpu = False


def uses_triton(device: torch.device) -> bool:
    return device.type == "cuda" or triton_on_cpu


def implementation(package: str, device: torch.device) -> Any:
    """An operation's module `cuda` or `cpu`. It is imported at first use, since each loads a compiler."""
    return _implementation(package, device, triton_on_cpu)


@functools.cache
def _implementation(package: str, device: torch.device, triton_on_cpu: bool) -> Any:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"crossrank runs on the CPU and on CUDA, not on {device}")
    return importlib.import_module(f"{package}.{'cuda' if uses_triton(device) else 'cpu'}")
