"""What lets one Triton source run both on a GPU and in the interpreter."""

import triton
import triton.language as tl

from crossrank.toolchain import target

INTERPRETED = tl.constexpr(target.INTERPRETED)


def device_function(function):
    """`triton.jit` for a function that only kernels call. The interpreter is slow to enter a jitted one."""
    return function if target.INTERPRETED else triton.jit(function)
