"""Everything that crossrank uses of Triton beyond `triton.jit` and `triton.language`. `test_private.py` checks each."""

from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq as cuda_capability_geq
from triton.runtime.cache import FileCacheManager as FileCacheManager

NUM_HIDDEN_ARGUMENTS = 4  # at most: pointers to scratch, which Triton appends to a kernel's own


class Binary(NamedTuple):
    """What the driver needs to launch a compiled kernel."""

    name: str
    cubin: bytes
    shared_bytes: int
    num_warps: int
    starts_early: bool
    needs_scratch: bool


def current_device() -> int:
    return int(triton.runtime.driver.active.get_current_device())


def set_default_cache_manager(kind: type) -> None:
    """A program that has chosen its own keeps that."""
    if triton.knobs.cache.manager_class is None:
        vars(triton.knobs.cache)["manager_class"] = kind  # an assignment would also go into the environment


def compile_kernel(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Binary:
    """For the current device, without a launch."""
    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    facts = compiled.metadata
    needs_scratch = bool(facts.global_scratch_size or facts.profile_scratch_size)
    return Binary(compiled.name, compiled.kernel, facts.shared, facts.num_warps, facts.launch_pdl, needs_scratch)


def interpreted_scalar(value: float) -> Any:
    """An int64 or a float32 for the interpreter, which by itself would choose an int's type by its size."""
    from triton.runtime.interpreter import TensorHandle

    kind, dtype = (np.float32, tl.float32) if isinstance(value, float) else (np.int64, tl.int64)
    return tl.tensor(TensorHandle(np.array([value], kind), dtype), dtype)


def mend_interpreter() -> None:
    """Two of its ways differ from a GPU's.

    It spreads a scalar comparison over a block as integers, which from Triton 3.9 on it then refuses as a mask. And the
    bits of its products vary with a tile's shape, where the matrix units round once for every 16 columns.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    splat, dot = InterpreterBuilder.create_splat, InterpreterBuilder.create_dot

    def create_splat(builder: Any, block_type: Any, scalar: Any) -> Any:
        return splat(builder, block_type, TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    def create_dot(builder: Any, a: Any, b: Any, sums: Any, *options: Any) -> Any:
        if a.data.dtype != np.float32:
            return dot(builder, a, b, sums, *options)
        left, right, total = a.data.astype(np.float64), b.data.astype(np.float64), sums.data
        for k in range(0, left.shape[-1], 16):
            total = (total + left[..., k : k + 16] @ right[..., k : k + 16, :]).astype(np.float32)
        return TensorHandle(total, tl.float32)

    InterpreterBuilder.create_splat, InterpreterBuilder.create_dot = create_splat, create_dot
