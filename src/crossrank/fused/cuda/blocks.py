"""What a block of every fused kernel does: find its operands, multiply a tile, and spoil the output after a failure.

A matrix arrives as `(address, stride)`. `F` is the kernel's `Form`.
"""

import triton.language as tl

from crossrank.numerics.cuda import dot, narrow
from crossrank.runtime.cuda.machine import elements
from crossrank.toolchain.cuda.jit import device_function

_BAND = tl.constexpr(8)  # tiles that run at once cover this many rows of tiles, so that L2 holds their operands


@device_function
def whole(count, ALIGNED: tl.constexpr):
    """A length or a stride. If ALIGNED it is a multiple of 8, and the compiler then knows that."""
    if ALIGNED:
        return (count >> 3) * 8
    else:
        return count


@device_function
def tile_place(tile, num_row_tiles, n, F: tl.constexpr):
    """A tile's number among the rows of tiles, and its first column."""
    in_band = tl.cdiv(n, F.block_n).to(tl.int32) * _BAND
    first = tile // in_band * _BAND
    height = tl.minimum(num_row_tiles - first, _BAND)
    return first + tile % in_band % height, tile % in_band // height * F.block_n


@device_function
def multiply(a, b, rows, live, first_column, n, k, F: tl.constexpr):
    """The float32 product of the `live` of a's `rows`, both [block_m, 1], with block_n columns of b."""
    k, step = whole(k.to(tl.int32), F.aligned_inputs), tl.arange(0, F.block_k)
    a_ptrs = elements(a[0], F.dtype, F.aligned_inputs) + rows * whole(a[1], F.aligned_inputs) + step[None, :]
    b_ptrs, b_advance, present = _columns(b, first_column, n, F)
    total = tl.full((F.block_m, F.block_n), 0.0, tl.float32)
    if F.transposed:
        total = tl.trans(total)
    for start in range(0, k, F.block_k):
        left = tl.load(a_ptrs, live & (step[None, :] < k - start), 0.0)
        right = tl.load(b_ptrs, present & (step[:, None] < k - start), 0.0)
        if F.transposed:
            total = dot(tl.trans(right), tl.trans(left), total)
        else:
            total = dot(left, right, total)
        a_ptrs += F.block_k
        b_ptrs += b_advance
    if F.transposed:
        total = tl.trans(total)
    return total


@device_function
def _columns(b, first_column, n, F: tl.constexpr):
    """Pointers to the first [block_k, block_n] of some columns, the distance to the next, and which columns exist."""
    step, columns = tl.arange(0, F.block_k)[:, None], first_column + tl.arange(0, F.block_n)[None, :]
    b_ptr, stride = elements(b[0], F.dtype, F.aligned_inputs), whole(b[1], F.aligned_inputs)
    if F.b_by_columns:
        return b_ptr + columns * stride + step, tl.constexpr(F.block_k), columns < n
    else:
        return b_ptr + step * stride + columns, F.block_k * stride, columns < whole(n, F.aligned_inputs)


@device_function
def store_tile(out, rows, live, columns, n, values, F: tl.constexpr):
    """Into the contiguous matrix at `out`, whose rows have n elements."""
    n = whole(n, F.aligned_out)
    tl.store(elements(out, F.dtype, F.aligned_out) + rows * n + columns, values, live & (columns < n))


@device_function
def spoil_unless(ok, out, count, dtype: tl.constexpr):
    """A block that has failed fills the whole output with NaN, and so whatever it has written there."""
    if not ok:
        tl.debug_barrier()
        nans = narrow(tl.full((1024,), float("nan"), tl.float32), dtype)
        for start in range(0, count, 1024):
            index = start + tl.arange(0, 1024)
            tl.store(out.to(tl.pointer_type(dtype)) + index, nans, index < count)
