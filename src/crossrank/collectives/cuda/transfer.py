"""Send and receive, through two cells for each block in the receiver's mailbox for the sender.

Chunk c of a message is block c's, modulo the grid. Beside each rank's mailbox for a peer lie, for each block: how many
chunks the peer has filled here, how many of this rank's it has drained there, and each cell's signature. A block serves
whichever direction can go on, so neither holds up the other.
"""

import triton
import triton.language as tl

from crossrank.collectives.cuda.tiles import load_tile, num_turns, room, store_tile, unit_start
from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.cuda.machine import lanes, load_acquire, words_at
from crossrank.toolchain.cuda.jit import device_function

_FILLED, _DRAINED, _SIGNATURES = tl.constexpr(0), tl.constexpr(8), tl.constexpr(16)


@triton.jit
def transfer(
    link, signature, src, dst, blank, send, receive, CELL: tl.constexpr, GRAIN: tl.constexpr, BLOCK: tl.constexpr
):
    """`send` and `receive` are (peer, signature, bytes), with -1 bytes for a direction that isn't used."""
    call = signals.attach(link, signature)
    receiver, sender, thread = send[0].to(tl.int32), receive[0].to(tl.int32), lanes()
    sent_ptr, received_ptr = _counters(call, receiver), _counters(call, sender) + 1
    sends, receives = _num_chunks(send[2], CELL), _num_chunks(receive[2], CELL)
    sent, received = tl.load(sent_ptr, sends > 0, other=0), tl.load(received_ptr, receives > 0, other=0)
    ok, i, j, watch = call.alive, sends * 0, sends * 0, signals.new_watch()
    flags = tl.where(thread == 0, _flags(call, call.rank, receiver) + _DRAINED, _flags(call, call.rank, sender))
    while ok & ((i < sends) | (j < receives)):
        wanted = (thread == 0) & (i < sends) | (thread == 1) & (j < receives)
        is_set = load_acquire(flags, wanted) >= tl.where(thread == 0, sent + i - 1, received + j + 1)
        ready = tl.sum(tl.where(wanted & is_set, thread + 1, 0), 0)
        tl.debug_barrier()
        if ready & 1:
            start, half = unit_start(i, CELL), (sent + i) & 1
            _copy(_cell(call, receiver, call.rank, half, CELL), src + start, send[2] - start, CELL, 16, GRAIN, BLOCK)
            tl.store(words_at(_flags(call, receiver, call.rank) + _SIGNATURES) + half, send[1])
            i += 1
            signals.signal(_flags(call, receiver, call.rank) + _FILLED, sent + i, ok)
        if ready & 2:
            start, half = unit_start(j, CELL), (received + j) & 1
            theirs = tl.load(words_at(_flags(call, call.rank, sender) + _SIGNATURES) + half, cache_modifier=".cg")
            if theirs == receive[1]:
                _copy(
                    dst + start, _cell(call, call.rank, sender, half, CELL), receive[2] - start, CELL, GRAIN, 16, BLOCK
                )
                j += 1
                signals.signal(_flags(call, sender, call.rank) + _DRAINED, received + j, ok)
            else:
                signals.fail_mismatch(
                    call, tl.where(thread == sender, theirs, tl.where(thread == call.rank, receive[1], 0))
                )
                ok = ready == 0
        if ready == 0:
            ok, watch = signals.keep_waiting(call, tl.where(j < receives, sender, receiver), watch)
        else:
            watch = signals.new_watch()
    tl.store(sent_ptr, sent + i, sends > 0)
    tl.store(received_ptr, received + j, receives > 0)
    for tile in range(tl.where(ok, 0, receives * (CELL // (BLOCK * 8)))):
        start = unit_start(tile // (CELL // (BLOCK * 8)), CELL) + tile % (CELL // (BLOCK * 8)) * BLOCK * 8
        store_tile(dst + start, room(receive[2], start, BLOCK), tl.zeros([BLOCK], tl.int64) + blank, GRAIN)


@device_function
def _num_chunks(nbytes, CELL: tl.constexpr):
    """An empty message still takes one, for its signature."""
    return num_turns(tl.where(nbytes < 0, 0, tl.maximum(nbytes, 1)), CELL)


@device_function
def _counters(call, peer):
    return words_at(call.local + layout.CHUNKS) + (peer * layout.MAILBOX_BLOCKS + tl.program_id(0)) * 2


@device_function
def _flags(call, owner, peer):
    return signals.window(call, owner) + layout.MAILBOX_FLAGS + (peer * layout.MAILBOX_BLOCKS + tl.program_id(0)) * 32


@device_function
def _cell(call, owner, sender, half, CELL: tl.constexpr):
    index = (sender * layout.MAILBOX_BLOCKS + tl.program_id(0)) * 2 + half
    return signals.window(call, owner) + layout.MAILBOXES + index * CELL


@device_function
def _copy(dst, src, nbytes, CELL: tl.constexpr, DST_GRAIN: tl.constexpr, SRC_GRAIN: tl.constexpr, BLOCK: tl.constexpr):
    for start in range(0, tl.minimum(nbytes, CELL).to(tl.int32), BLOCK * 8):
        size = room(nbytes, start, BLOCK)
        store_tile(dst + start, size, load_tile(src + start, size, SRC_GRAIN, BLOCK), DST_GRAIN)
