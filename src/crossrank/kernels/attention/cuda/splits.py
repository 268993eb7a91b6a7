"""The fixed splits of a context that invariant attention folds from first to last.

The first 16 have SHORTEST places each, and after that each doubling of the context adds 8, so that a long context has
few. Counted in SHORTEST, they begin at the numbers with at most four significant bits.
"""

import triton.language as tl

from crossrank.toolchain.cuda.jit import device_function

SHORTEST = tl.constexpr(256)  # a power of two, and no less than any tile's places


def most_splits(capacity: int, window: int) -> int:
    """How many a token can see. A length that is too long counts as `capacity` + 1."""
    units = capacity // SHORTEST.value
    doublings = max(units.bit_length() - 4, 0)
    count = 8 * doublings + (units >> doublings) + 1
    return min(count, window // SHORTEST.value + 2) if window else count


@device_function
def split_of(place):
    """The exponent of a float and the first three bits of its mantissa count eighths of a doubling."""
    units = tl.maximum(place, 0) // SHORTEST
    return tl.where(units < 8, units, (units.to(tl.float32).to(tl.int32, bitcast=True) >> 20) - 129 * 8)


@device_function
def split_start(split):
    return tl.where(split < 8, split, (8 + split % 8) << tl.maximum(split // 8 - 1, 0)) * SHORTEST


@device_function
def begins_a_later_split(place):
    return (place & (SHORTEST.value - 1) == 0) & ((place & -place) > (place >> 4))
