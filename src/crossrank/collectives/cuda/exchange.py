"""Every collective but all-reduce: each piece is pushed through its receiver's stage, a chunk at a time."""

import triton
import triton.language as tl

from crossrank.collectives.cuda.tiles import blank_out, load_tile, num_turns, room, store_tile, unit_start
from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.cuda.machine import lanes
from crossrank.runtime.cuda.words import fold_words
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def exchange(
    link,
    signature,
    src,
    dst,
    blank,
    sends,
    receives,
    longest,
    balance,
    detail,
    RULE: tl.constexpr,
    UNEVEN: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`receives` holds each rank's (offset, bytes), and `sends` those of the ranks from the next one round to this one.

    With UNEVEN, `longest` is of this rank's sends alone.
    """
    SIZE: tl.constexpr = len(sends)
    TILE: tl.constexpr = BLOCK * 8
    TILES: tl.constexpr = layout.STAGE_BYTES // (SIZE * TILE)  # of each piece, in a chunk
    call = signals.enter(link, signature, longest, balance, detail)
    ok, step = call.alive, signals.last_step(call)
    if UNEVEN:
        ok, longest = _agree_on_counts(call)
    turns = tl.where(ok, num_turns(longest, TILE), 0)
    for first in range(0, turns, TILES):
        count = tl.minimum(TILES, turns - first)
        step += 1
        for i in range(tl.where(ok, count, 0)):
            start = unit_start(first + i, TILE)
            tiles = ()
            for j in tl.static_range(SIZE - 1):
                tiles += (load_tile(src + sends[j][0] + start, room(sends[j][1], start, BLOCK), GRAIN, BLOCK),)
            for j in tl.static_range(SIZE - 1):
                staged = signals.stage(call, signals.peer_at(call, j + 1), step) + (i * SIZE + call.rank) * TILE
                store_tile(staged, room(sends[j][1], start, BLOCK), tiles[j], 16)
        ok = signals.meet(call, step, ok)
        for i in range(tl.where(ok, count, 0)):
            start = unit_start(first + i, TILE)
            tiles = ()
            for peer in tl.static_range(SIZE):
                staged = signals.stage(call, call.rank, step) + (i * SIZE + peer) * TILE
                address = tl.where(peer == call.rank, src + sends[SIZE - 1][0] + start, staged)
                tiles += (load_tile(address, room(receives[peer][1], start, BLOCK), GRAIN, BLOCK),)
            if RULE is not None:
                tiles = (fold_words(tiles, RULE),)
            for peer in tl.static_range(len(tiles)):
                store_tile(dst + receives[peer][0] + start, room(receives[peer][1], start, BLOCK), tiles[peer], GRAIN)
    if not UNEVEN:
        ok = signals.agree(call, ok)
    if not ok:
        for peer in tl.static_range(SIZE if RULE is None else 1):
            blank_out(dst + receives[peer][0], receives[peer][1], blank, 1, GRAIN, BLOCK)
    signals.leave(call)


@device_function
def _agree_on_counts(call):
    """Whether every piece is as long as its receiver expects, and the longest piece of any rank."""
    ok = signals.agree(call, call.alive, True)
    peers = lanes()
    member = peers < call.size
    longest = tl.max(tl.where(member, signals.extra(call, peers, 0, member), 0), 0)
    total = tl.sum(tl.where(member, signals.extra(call, peers, 1, member), 0), 0)
    if ok & (total << 16 != 0):
        signals.fail_mismatch(call, signals.extra(call, peers, 2, member))
    return ok & (total << 16 == 0), longest
