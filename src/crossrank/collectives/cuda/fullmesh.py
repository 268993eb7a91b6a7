"""All-reduce in two shots of raw data, pushed in chunks through the stages.

Of each group, tile j goes to rank j's stage; after a signal, rank j reduces it and pushes the result to every stage.
Nothing is read from a peer, so this suits links on which reads are slow.
"""

import triton
import triton.language as tl

from crossrank.collectives.cuda.tiles import (
    blank_out,
    in_rank_order,
    load_tile,
    num_turns,
    room,
    store_tile,
    unit_start,
)
from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.cuda.machine import admit_next, await_previous
from crossrank.runtime.cuda.words import fold_words
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def fullmesh(
    link,
    signature,
    src,
    dst,
    nbytes,
    blank,
    PULL: tl.constexpr,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    await_previous()
    call = signals.enter(link, signature)
    ok = through_stages(call, src, dst, nbytes, call.alive, PULL, SIZE, RULE, GRAIN, BLOCK)
    finish(call, dst, nbytes, blank, signals.agree(call, ok), SIZE, GRAIN, BLOCK)


@device_function
def through_stages(
    call,
    src,
    dst,
    nbytes,
    ok,
    PULL: tl.constexpr,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """With PULL, a tile waits in its sender's stage instead of its receiver's. Doesn't agree."""
    TILE: tl.constexpr = BLOCK * 8
    GROUPS: tl.constexpr = layout.STAGE_BYTES // (SIZE * TILE)  # in a chunk
    step, turns = signals.last_step(call), num_turns(nbytes, SIZE * TILE)
    for first in range(0, turns, GROUPS):
        count = tl.minimum(GROUPS, turns - first)
        for i in range(tl.where(ok, count, 0)):
            start, tiles = unit_start(first + i, SIZE * TILE), ()
            peers, sizes = _other_tiles(call, nbytes, start, SIZE, BLOCK)
            for j in tl.static_range(SIZE - 1):
                tiles += (load_tile(src + start + peers[j] * TILE, sizes[j], GRAIN, BLOCK),)
            for j in tl.static_range(SIZE - 1):
                store_tile(_cell(call, call.rank, peers[j], step + 1, i, PULL, SIZE, TILE), sizes[j], tiles[j], 16)
        ok = signals.meet(call, step + 1, ok)
        for i in range(tl.where(ok, count, 0)):
            start = unit_start(first + i, SIZE * TILE) + call.rank * TILE
            size, tiles = room(nbytes, start, BLOCK), ()
            for turn in tl.static_range(SIZE):
                peer = signals.peer_at(call, turn) if PULL else turn  # without PULL these loads cross no link
                staged = _cell(call, peer, call.rank, step + 1, i, PULL, SIZE, TILE)
                tiles += (load_tile(tl.where(peer == call.rank, src + start, staged), size, GRAIN, BLOCK),)
            result = fold_words(in_rank_order(tiles, call.rank) if PULL else tiles, RULE)
            for distance in tl.static_range(1, SIZE):
                staged = _cell(call, call.rank, signals.peer_at(call, distance), step + 2, i, False, SIZE, TILE)
                store_tile(staged, size, result, GRAIN)
            store_tile(dst + start, size, result, GRAIN)
        step += 2
        ok = signals.meet(call, step, ok)
        for i in range(tl.where(ok, count, 0)):
            start, tiles = unit_start(first + i, SIZE * TILE), ()
            peers, sizes = _other_tiles(call, nbytes, start, SIZE, BLOCK)
            for j in tl.static_range(SIZE - 1):
                tiles += (load_tile(_cell(call, peers[j], call.rank, step, i, False, SIZE, TILE), sizes[j], 16, BLOCK),)
            for j in tl.static_range(SIZE - 1):
                store_tile(dst + start + peers[j] * TILE, sizes[j], tiles[j], GRAIN)
    return ok


@device_function
def finish(call, dst, nbytes, blank, ok, SIZE: tl.constexpr, GRAIN: tl.constexpr, BLOCK: tl.constexpr):
    admit_next()
    if not ok:
        blank_out(dst, nbytes, blank, SIZE, GRAIN, BLOCK)
    signals.leave(call)


@device_function
def _other_tiles(call, nbytes, start, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """The other ranks in rotated order, and the bytes of each one's tile in a group."""
    left, peers, sizes = room(nbytes, start, SIZE * BLOCK), (), ()
    for distance in tl.static_range(1, SIZE):
        peer = signals.peer_at(call, distance)
        peers += (peer,)
        sizes += (room(left, peer * BLOCK * 8, BLOCK),)
    return peers, sizes


@device_function
def _cell(call, sender, receiver, step, i, PULL: tl.constexpr, SIZE: tl.constexpr, TILE: tl.constexpr):
    if PULL:
        return signals.stage(call, sender, step) + (i * SIZE + receiver) * TILE
    else:
        return signals.stage(call, receiver, step) + (i * SIZE + sender) * TILE
