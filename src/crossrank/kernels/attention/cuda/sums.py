"""A sum whose order is fixed. That of `tl.sum` follows the tensor's layout, which the compiler chooses."""

import triton
import triton.language as tl

from crossrank.toolchain.cuda.jit import device_function


@device_function
def sum_in_pairs(x):
    """The sums of the rows of x, by a tree of sums of two, which have no order.

    Halves are added down to 8 columns and neighbours after that, so a product's result stays in its threads longest.
    """
    ROWS: tl.constexpr = x.shape[0]
    for _ in tl.static_range(_log2(x.shape[1])):
        if x.shape[1] > 8:
            x = tl.sum(tl.reshape(x, [ROWS, 2, x.shape[1] // 2]), 1)
        else:
            x = tl.sum(tl.reshape(x, [ROWS, x.shape[1] // 2, 2]), 2)
    return tl.sum(x, 1)


@triton.constexpr_function
def _log2(size):
    return size.bit_length() - 1
