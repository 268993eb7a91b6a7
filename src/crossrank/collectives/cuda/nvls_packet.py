"""`allpair_packet` with one multicast store in place of a store to each rank. The sum is still local and in rank order.

It is compiled in the tests, but has never run: that takes GPUs joined by an NVSwitch.
"""

import triton
import triton.language as tl

from crossrank.collectives.cuda.allpair_packet import num_rounds, reduce_inbox
from crossrank.runtime.cuda import packets, signals
from crossrank.runtime.cuda.machine import admit_next, await_previous
from crossrank.runtime.cuda.words import load_words


@triton.jit
def nvls_packet(
    link,
    signature,
    src,
    dst,
    nbytes,
    blank,
    everyone,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """`everyone` is the multicast address of all ranks' scratch."""
    await_previous()
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    call = signals.enter(link, signature)
    ok, inbox = call.alive, everyone + packets.inbox_offset(call) + call.rank * ((nbytes + 7) // 8 * 16)
    for _ in range(num_rounds(nbytes, BLOCK)):
        mine = load_words(src, index, nbytes, GRAIN)
        packets.put_everywhere(call, inbox + index * 16, mine, ok & (index * 8 < nbytes))
        ok = reduce_inbox(call, dst, index, nbytes, blank, ok, SIZE, RULE, GRAIN)
        index += tl.num_programs(0) * BLOCK
    admit_next()
    signals.leave(call)
