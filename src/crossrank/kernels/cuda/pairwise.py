"""Sums whose order is written down.

`tl.sum` adds in the order of its operand's layout, which Triton picks from the tile's shape, the warps, and the
alignment of pointers and strides. A sum of two has no order, so a tree of those gives the same bits in any layout.
Launch with `enable_fp_fusion=False`: the layout would otherwise decide which products are fused into the first level.
"""

import triton
import triton.language as tl

from crossrank.toolchain.cuda.jit import INTERPRETED, device_function

_LEVELS_IN_A_WARP = tl.constexpr(8)  # 32 threads, each with 16 bytes of 16-bit numbers


@device_function
def pairwise_sum(x):
    """[rows, 1] from [rows, width]: neighbours are added, then neighbouring sums, and so on."""
    for level in tl.static_range(_num_levels(x.shape[1])):
        if level == _LEVELS_IN_A_WARP and x.shape[1] > 2:
            # This changes nothing but the layout. Each further level would otherwise go through shared memory.
            x = tl.gather(x, tl.broadcast_to(tl.arange(0, x.shape[1])[None, :], x.shape), 1)
        pairs = tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2])
        if INTERPRETED:  # where `tl.sum` is slow to enter
            even, odd = tl.split(pairs)
            x = even + odd
        else:
            x = tl.sum(pairs, 2)
    return x


@device_function
def sum_in_pairs(x):
    """The sums [rows] of a product's result, by another tree.

    Halves are added down to 8 columns and neighbours after that, so the terms stay in their threads longest.
    """
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(_num_levels(x.shape[1])):
        if x.shape[1] > 8:
            x = tl.sum(tl.reshape(x, [ROWS, 2, x.shape[1] // 2]), 1)
        else:
            x = tl.sum(tl.reshape(x, [ROWS, x.shape[1] // 2, 2]), 2)
    return tl.sum(x, 1)


@triton.constexpr_function
def _num_levels(width):
    return width.bit_length() - 1
