"""Runs the parts of a CPU kernel on PyTorch's own OpenMP threads, so that two pools never spin against each other.

Such a kernel starts with the arguments `part, num_parts` and never raises. No result may depend on how the work is
divided.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from crossrank.toolchain import torch_private
from crossrank.toolchain.cpu import tape

_WORK_FOR_A_PART = 1 << 15  # about 3 µs, which is what waking a spinning thread costs
_OMP_PAUSE_SOFT = 1

# By kernel and argument types. Numba's own choice of overload costs half a microsecond for each record.
_entries: dict[tuple[Any, ...], Callable[..., None]] = {}


def num_parts(work: int) -> int:
    """Into how many parts to split `work`, counted in elements read."""
    if work < 2 * _WORK_FOR_A_PART or _openmp() is None:
        return 1
    return min(torch.get_num_threads(), work // _WORK_FOR_A_PART)


def run(kernel: Any, num_parts: int, *numbers: tape.Argument) -> None:
    """Call `kernel(part, num_parts, *numbers)` for every part, through the tape."""
    if num_parts == 1:
        if tape.recording():
            return tape.run(kernel, 0, 1, *numbers)
        if (entry := _entries.get(key := (kernel, *map(type, numbers)))) is None:
            import numba

            entry = _entries[key] = kernel.compile(tuple(map(numba.typeof, (0, 1, *numbers))))
        entry(0, 1, *numbers)
        return
    from crossrank.toolchain.cpu import native

    call = native.describe(kernel, (0, num_parts, *numbers))
    tape.keep(call)
    # GNU OpenMP ends the threads that a region leaves out, so every region asks for the whole team.
    start_team = ctypes.c_void_p.from_buffer(_openmp().GOMP_parallel).value or 0
    tape.run(native.run_parts, start_team, torch.get_num_threads(), call.buffer_info()[0])


@functools.cache
def _openmp() -> Any:
    """The OpenMP runtime that PyTorch is linked to, if any. LLVM's and Intel's have GNU's entry points too."""
    library = ctypes.CDLL(torch_private.native_library())
    return library if hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all") else None


def _end_team() -> None:
    """A forked child would wait for ever for its parent's threads. Both start new ones when they next need them."""
    if _openmp() is not None:
        _openmp().omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_end_team)
