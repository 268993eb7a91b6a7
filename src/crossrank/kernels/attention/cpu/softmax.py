"""The online softmax as decode and prefill both compute it on the CPU, in base 2.

A *state* is `size` weighted sums, then a vector of the weights' totals and one of the peaks that they are relative to.
In prefill each lane is a query. In decode the lanes of a vector of sums are dimensions, and the totals and the peaks
are the same in every lane.

A state starts empty in each split of the context and takes BLOCK places at a time. The splits are then folded from
first to last. Places that a query doesn't see change none of its bits, whether they are masked or skipped.
"""

from typing import Any

from crossrank.numerics.pointers import clear, load_all, store_all
from crossrank.toolchain.cpu import simd
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

BLOCK = 4 * LANES
SHORTEST_SPLIT = 4 * BLOCK
STATS = 2 * LANES  # what a state holds beside its sums
_LOWEST = -3.0e38  # the first peak: with -inf, score - peak would be NaN


@jit
def split_end(place: int) -> int:
    """The end of the fixed split that holds `place`. After the first 16, each doubling of the context adds 8."""
    size = SHORTEST_SPLIT
    while 16 * size <= place:
        size *= 2
    return (place // size + 1) * size


@jit(forceinline=True)
def make_empty(state: Any, size: int) -> None:
    clear(state, size + LANES)
    store_all(state, size + LANES, simd.splat(_LOWEST))


@jit(forceinline=True)
def raise_peaks(state: Any, size: int, largest: Any) -> Any:
    """Returns the peaks for a block whose scores reach `largest`. Few blocks raise them, and decay the state."""
    old_peaks = load_all(state, size + LANES)
    peaks = simd.maximum(old_peaks, largest)
    if simd.total(peaks - old_peaks) != 0:
        decay = simd.exp2_up_to_0(old_peaks - peaks)
        store_all(state, size + LANES, peaks)
        for i in range(0, size + LANES, LANES):
            store_all(state, i, load_all(state, i) * decay)
    return peaks


@jit
def fold(state: Any, later: Any, size: int) -> None:
    old_peaks, later_peaks = load_all(state, size + LANES), load_all(later, size + LANES)
    peaks = simd.maximum(old_peaks, later_peaks)
    decay, weight = simd.exp2_up_to_0(old_peaks - peaks), simd.exp2_up_to_0(later_peaks - peaks)
    store_all(state, size + LANES, peaks)
    for i in range(0, size + LANES, LANES):
        store_all(state, i, simd.fma(load_all(later, i), weight, load_all(state, i) * decay))
