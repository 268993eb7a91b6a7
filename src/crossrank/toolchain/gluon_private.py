"""Everything that crossrank uses of Gluon, Triton's experimental dialect with explicit layouts and synchronisation.

Its kernels can't run in the interpreter. `tests/kernels/test_hopper.py` compiles them and checks their machine code.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

__all__ = [
    "GluonJITFunction",
    "async_copy",
    "async_load",
    "fence_async_shared",
    "gl",
    "gluon",
    "mbarrier",
    "sync_warps",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

# A barrier among the warps of one role. Triton 3.7 renamed it.
sync_warps = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier
# From global to shared memory. Triton 3.9 has only the newer name.
async_load = async_copy.async_load if hasattr(async_copy, "async_load") else async_copy.async_copy_global_to_shared
