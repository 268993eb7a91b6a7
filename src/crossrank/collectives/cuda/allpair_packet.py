"""All-reduce in one shot: every rank pushes all its data to every rank as packets, and reduces everything.

It has the least latency, and wins until the packets, twice the data to each peer, fill the links.
"""

import triton
import triton.language as tl

from crossrank.runtime.cuda import packets, signals
from crossrank.runtime.cuda.machine import admit_next, await_previous
from crossrank.runtime.cuda.words import fold_words, load_words, store_words
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def allpair_packet(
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
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mine = load_words(src, index, nbytes, GRAIN)  # in flight while the call's number is read
    call = signals.enter(link, signature)
    ok, spacing = call.alive, (nbytes + 7) // 8 * 16
    for _ in range(num_rounds(nbytes, BLOCK)):
        for distance in tl.static_range(1, SIZE + 1):
            inbox = packets.inbox(call, signals.peer_at(call, distance)) + call.rank * spacing
            packets.put(call, inbox + index * 16, mine, ok & (index * 8 < nbytes))
        following = index + tl.num_programs(0) * BLOCK
        mine = load_words(src, following, nbytes, GRAIN)
        ok = reduce_inbox(call, dst, index, nbytes, blank, ok, SIZE, RULE, GRAIN)
        index = following
    admit_next()
    signals.leave(call)


@device_function
def num_rounds(nbytes, WORDS: tl.constexpr):
    """How often the grid, whose blocks take WORDS each, must go round. Once even for nothing, to agree."""
    return tl.maximum(tl.cdiv(nbytes.to(tl.int32), tl.num_programs(0) * WORDS * 8), 1)


@device_function
def reduce_inbox(call, dst, index, nbytes, blank, ok, SIZE: tl.constexpr, RULE: tl.constexpr, GRAIN: tl.constexpr):
    inbox, spacing = packets.inbox(call, call.rank) + index * 16, (nbytes + 7) // 8 * 16
    words, ok = packets.collect(call, inbox, spacing, index * 8 < nbytes, ok, SIZE)
    store_words(dst, index, nbytes, tl.where(ok, fold_words(words, RULE), blank), GRAIN)
    return ok
