"""What the kernels that work through the stages share. A tile is BLOCK words, and a group is one tile for each rank."""

import triton.language as tl

from crossrank.runtime.cuda.words import load_words, store_words
from crossrank.toolchain.cuda.jit import device_function


@device_function
def num_turns(nbytes, UNIT_BYTES: tl.constexpr):
    """How many of a message's units fall to this block, when they are dealt to the blocks in turn."""
    return tl.cdiv(tl.cdiv(nbytes, UNIT_BYTES).to(tl.int32) - tl.program_id(0), tl.num_programs(0))


@device_function
def unit_start(turn, UNIT_BYTES: tl.constexpr):
    return (turn * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * UNIT_BYTES


@device_function
def room(nbytes, start, BLOCK: tl.constexpr):
    """The bytes of a message in the tile at `start`. As an int32, it keeps the masks cheap."""
    return tl.minimum(tl.maximum(nbytes - start, 0), BLOCK * 8).to(tl.int32)


@device_function
def load_tile(address, nbytes, GRAIN: tl.constexpr, BLOCK: tl.constexpr):
    return load_words(address, tl.arange(0, BLOCK), nbytes, GRAIN)


@device_function
def store_tile(address, nbytes, words, GRAIN: tl.constexpr):
    store_words(address, tl.arange(0, words.shape[0]), nbytes, words, GRAIN)


@device_function
def in_rank_order(tiles, rank):
    """Tiles that were loaded from `rank`, `rank + 1` and so on. Registers have no index, so each bit rotates them."""
    SIZE: tl.constexpr = len(tiles)
    for bit in tl.static_range(6):
        if (1 << bit) < SIZE:
            rotated = ()
            for i in tl.static_range(SIZE):
                rotated += (tl.where((rank >> bit) & 1 != 0, tiles[(i + SIZE - (1 << bit)) % SIZE], tiles[i]),)
            tiles = rotated
    return tiles


@device_function
def blank_out(dst, nbytes, blank, NUM_TILES: tl.constexpr, GRAIN: tl.constexpr, BLOCK: tl.constexpr):
    """Overwrite this block's share of a failed call's output, which was dealt NUM_TILES tiles at a time."""
    for tile in range(num_turns(nbytes, NUM_TILES * BLOCK * 8) * NUM_TILES):
        start = unit_start(tile // NUM_TILES, NUM_TILES * BLOCK * 8) + tile % NUM_TILES * BLOCK * 8
        store_tile(dst + start, room(nbytes, start, BLOCK), tl.zeros([BLOCK], tl.int64) + blank, GRAIN)
