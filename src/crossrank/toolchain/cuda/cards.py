"""What a GPU allows a kernel. Everything that chooses tiles or instructions on the host asks here."""

import functools
import os
from dataclasses import dataclass, replace

import torch

LEAST_SHARED_MEMORY = 99 << 10  # of any supported card; every kernel has tiles that fit it
_SETTING = "CROSSRANK_MAX_SHARED_MEMORY"


@dataclass(frozen=True)
class Limits:
    multiprocessors: int
    capability: int  # 90 for sm_90
    shared_memory: int  # bytes that one block may opt in to

    @property
    def has_large_shared_memory(self) -> bool:
        """As on Hopper, where the tiles were tuned, and on Blackwell's data-centre parts."""
        return self.shared_memory >= 227 << 10

    @property
    def multiplies_in_shared_memory(self) -> bool:
        """The matrix units read their operands there, so a pipeline holds one step more than on other cards."""
        return 90 <= self.capability < 120


# The card that CPU tensors are tiled for when Triton's kernels get them, in the interpreter or to be compiled only.
pretended = Limits(132, 90, 227 << 10)


def limits_of(device: torch.device) -> Limits:
    """The device's own limits, with no more shared memory than CROSSRANK_MAX_SHARED_MEMORY allows."""
    if device.type != "cuda":
        limits = pretended
    else:
        limits = _ask_driver(torch.cuda.current_device() if device.index is None else device.index)
    setting = os.environ.get(_SETTING, "").strip()
    return _lowered(limits, setting) if setting else limits


@functools.cache
def _ask_driver(index: int) -> Limits:
    gpu = torch.cuda.get_device_properties(index)
    shared_memory = gpu.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Limits(gpu.multi_processor_count, 10 * gpu.major + gpu.minor, shared_memory)


@functools.cache
def _lowered(limits: Limits, setting: str) -> Limits:
    if not setting.isdecimal() or int(setting) < LEAST_SHARED_MEMORY:
        raise ValueError(f"{_SETTING} must be a whole number of bytes, {LEAST_SHARED_MEMORY} or more, not {setting!r}")
    return replace(limits, shared_memory=min(limits.shared_memory, int(setting)))
