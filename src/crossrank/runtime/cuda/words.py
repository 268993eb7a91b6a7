"""A tensor's bytes as int64 words, at any address and of any length.

GRAIN is 16, 4 or 1: a number of bytes that divides the address and the length. Only 16 gives vector accesses.
"""

import triton
import triton.language as tl

from crossrank.numerics.cuda import fold_finish, fold_first, fold_next
from crossrank.runtime.cuda.machine import pointer
from crossrank.toolchain.cuda.jit import device_function


@device_function
def present(index, nbytes):
    """Which words hold any of `nbytes` once that is padded to 16, in a form that keeps accesses vectorised."""
    return index < (nbytes + 15) // 16 * 2


@device_function
def load_words(address, index, nbytes, GRAIN: tl.constexpr):
    """Bytes past the end read as 0. Loads skip L1, so they may read what a peer has just signalled."""
    if GRAIN == 16:
        return tl.load(pointer(address, tl.int64) + index, present(index, nbytes), other=0, cache_modifier=".cg")
    else:
        units = address.to(tl.pointer_type(tl.uint32 if GRAIN == 4 else tl.uint8))
        words = tl.zeros(index.shape, tl.int64)
        for part in tl.static_range(8 // GRAIN):
            unit = index * (8 // GRAIN) + part
            value = tl.load(units + unit, unit * GRAIN < nbytes, other=0, cache_modifier=".cg")
            words |= value.to(tl.int64) << (8 * GRAIN * part)
        return words


@device_function
def store_words(address, index, nbytes, words, GRAIN: tl.constexpr):
    if GRAIN == 16:
        tl.store(pointer(address, tl.int64) + index, words, present(index, nbytes))
    else:
        units = address.to(tl.pointer_type(tl.uint32 if GRAIN == 4 else tl.uint8))
        for part in tl.static_range(8 // GRAIN):
            unit = index * (8 // GRAIN) + part
            tl.store(units + unit, (words >> (8 * GRAIN * part)).to(units.dtype.element_ty), unit * GRAIN < nbytes)


@device_function
def fold_words(words, RULE: tl.constexpr):
    """A tuple of each rank's words, reduced by a `Rule.code`."""
    if _is_wide(RULE):
        return _fold(words, RULE)
    else:
        lows, highs = (), ()
        for rank in tl.static_range(len(words)):
            lows += (words[rank].to(tl.int32),)
            highs += ((words[rank] >> 32).to(tl.int32),)
        return _fold(lows, RULE).to(tl.uint32).to(tl.int64) | (_fold(highs, RULE).to(tl.int64) << 32)


@device_function
def _fold(words, RULE: tl.constexpr):
    total = fold_first(words[0], RULE)
    for rank in tl.static_range(1, len(words)):
        total = fold_next(total, words[rank], RULE)
    return fold_finish(total, len(words), RULE)


@triton.constexpr_function
def _is_wide(rule):
    return rule.endswith("64")
