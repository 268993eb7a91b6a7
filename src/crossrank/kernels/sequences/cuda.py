"""Finds a program's sequence, tokens and state seat.

Sequence s owns the tiles from `starts[s] * ROWS // BLOCK + s` on. That leaves at most one idle tile a sequence, and the
host can size the grid without reading `starts`.
"""

import triton.language as tl

from crossrank.toolchain.cuda.jit import device_function


def max_tiles(num_rows: int, num_sequences: int, block: int) -> int:
    return num_rows // block + num_sequences


@device_function
def token_range(starts_ptr, sequence, num_tokens):
    """A sequence's first token and its number of tokens, kept inside the batch whatever `starts` holds."""
    start = tl.maximum(tl.load(starts_ptr + sequence), 0)
    return start.to(tl.int64), tl.minimum(tl.load(starts_ptr + sequence + 1), num_tokens) - start


@device_function
def first_tile(start, sequence, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    return start.to(tl.int64) * ROWS // BLOCK + sequence


@device_function
def find_tile(tile, starts_ptr, num_sequences, num_tokens, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """With ROWS rows a token: the tile's sequence, that one's token range, and the tile's first row within it.

    The row is past the sequence's last if the tile is idle.
    """
    low, high = tl.cast(0, tl.int32), num_sequences
    while high - low > 1:
        middle = (low + high) // 2
        later = first_tile(tl.load(starts_ptr + middle), middle, ROWS, BLOCK) <= tile
        low, high = tl.where(later, middle, low), tl.where(later, high, middle)
    start, count = token_range(starts_ptr, low, num_tokens)
    row = (tile - first_tile(start, low, ROWS, BLOCK)).to(tl.int32) * BLOCK
    return low.to(tl.int64), start, count, tl.where(row < 0, count * ROWS, row)


@device_function
def find_seat(seats_ptr, fresh_ptr, sequence, num_seats):
    """The seat, whether to read it, whether it exists, and the output if it doesn't: 0, or NaN past the end."""
    seat = tl.load(seats_ptr + sequence).to(tl.int64)
    present = (seat >= 0) & (seat < num_seats)
    resumed = present
    if fresh_ptr is not None:
        resumed &= tl.load(fresh_ptr + sequence) == 0
    return seat, resumed, present, tl.where(seat < 0, 0.0, float("nan"))


@device_function
def peek_seat(seats_ptr, sequence, num_seats):
    """The seat, and 1 if it exists, read before `await_inputs`: the value may be stale, and serves only to prefetch."""
    seat = tl.load(seats_ptr + sequence, volatile=True).to(tl.int64)
    return seat, ((seat >= 0) & (seat < num_seats)).to(tl.int32)
