"""All-reduce in two shots of packets: of every SIZE tiles, tile j goes to rank j, which pushes the result to all.

It needs no fence, and each rank sends four times the data whatever the number of ranks.
"""

import triton
import triton.language as tl

from crossrank.runtime.cuda import layout, packets, signals
from crossrank.runtime.cuda.machine import admit_next, await_previous
from crossrank.runtime.cuda.words import fold_words, load_words, store_words


@triton.jit
def packet(
    link,
    signature,
    src,
    dst,
    nbytes,
    blank,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    await_previous()
    call = signals.enter(link, signature)
    ok, within = call.alive, tl.arange(0, BLOCK)
    num_groups = tl.maximum(tl.cdiv(nbytes.to(tl.int32), SIZE * BLOCK * 8), 1)
    spacing: tl.constexpr = BLOCK * 16
    for group in range(tl.program_id(0), num_groups, tl.num_programs(0)):
        index, inbox = group * SIZE * BLOCK + within, (group * SIZE * BLOCK + within) * 16
        tiles = ()
        for turn in tl.static_range(SIZE):
            tiles += (load_words(src, index + signals.peer_at(call, turn + 1) * BLOCK, nbytes, GRAIN),)
        # Whole groups travel, padded with zeros, so that no mask differs by rank.
        for turn in tl.static_range(SIZE):
            theirs = packets.inbox(call, signals.peer_at(call, turn + 1))
            packets.put(call, theirs + inbox + call.rank * spacing, tiles[turn], ok & (within >= 0))
        tiles, ok = packets.collect(call, packets.inbox(call, call.rank) + inbox, spacing, within >= 0, ok, SIZE)
        result = fold_words(tiles, RULE)
        inbox += layout.PACKET_BYTES // 2
        for turn in tl.static_range(SIZE):
            theirs = packets.inbox(call, signals.peer_at(call, turn + 1))
            packets.put(call, theirs + inbox + call.rank * spacing, result, ok & (within >= 0))
        tiles, ok = packets.collect(call, packets.inbox(call, call.rank) + inbox, spacing, within >= 0, ok, SIZE)
        for peer in tl.static_range(SIZE):
            store_words(dst, index + peer * BLOCK, nbytes, tl.where(ok, tiles[peer], blank), GRAIN)
    admit_next()
    signals.leave(call)
