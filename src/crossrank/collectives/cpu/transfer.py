"""Send and receive, through a ring of cells in the sender's mailbox for the receiver.

FILLED, in the sender's mailbox, counts the cells written, and DRAINED, in the receiver's mailbox for the sender, counts
those read. A message too large for the ring takes one cell, which says where it lies, if that is in the sender's heap.
Each direction of each pair has its own words, so each may be used from a thread of its own.
"""

from crossrank.collectives.cpu.plan import shared_offset
from crossrank.runtime.cpu.machine import copy, load, store
from crossrank.runtime.cpu.signals import (
    DISAGREED,
    MAILBOX_BYTES,
    MAILBOXES,
    RANK,
    check,
    is_set,
    signal,
    trouble,
    wait_slowly,
    window,
)
from crossrank.toolchain.cpu.jit import jit

# The plan holds these for the send, then for the receive. A PEER of -1 means that there is none.
PEER, SIGNATURE, NBYTES, DIRECT, RECEIVE = range(0, 40, 8)

_FILLED, _DRAINED, _CELLS = 0, 128, 256
_NUM_CELLS, _CELL_BYTES = 8, 64 << 10
_OFFSET, _DATA = 8, 64  # in a cell, behind the signature


@jit
def mailbox(link: int, owner: int, peer: int) -> int:
    return window(link, owner) + MAILBOXES + peer * MAILBOX_BYTES


@jit
def cell(link: int, src: int, dst: int, number: int) -> int:
    return mailbox(link, src, dst) + _CELLS + number % _NUM_CELLS * (_DATA + _CELL_BYTES)


@jit
def put(link: int, send: int, src: int, sent: int, number: int) -> int:
    """Fill a cell. Returns the bytes staged in it, or -1 if it points to the whole message."""
    at = cell(link, load(link + RANK), load(send + PEER), number)
    offset, nbytes = shared_offset(link, src), min(_CELL_BYTES, load(send + NBYTES) - sent)
    in_place = load(send + NBYTES) > _NUM_CELLS * _CELL_BYTES and load(send + DIRECT) != 0 and offset != 0
    store(at, load(send + SIGNATURE))
    store(at + _OFFSET, offset if in_place else 0)
    if not in_place:
        copy(at + _DATA, src + sent, nbytes)
    return -1 if in_place else nbytes


@jit
def get(link: int, receive: int, dst: int, received: int, number: int) -> int:
    """Read a cell. Returns the bytes that it gave."""
    peer, signature, total = load(receive + PEER), load(receive + SIGNATURE), load(receive + NBYTES)
    at = cell(link, peer, load(link + RANK), number)
    if load(at) != signature:
        trouble(link, DISAGREED, signature, 0, peer, load(at))
    if not load(at + _OFFSET):
        copy(dst + received, at + _DATA, min(_CELL_BYTES, total - received))
        return min(_CELL_BYTES, total - received)
    copy(dst, window(link, peer) + load(at + _OFFSET), total)
    check(link)  # a sender that was interrupted may have reused its tensor
    return total


@jit
def transfer(link: int, send: int, src: int, dst: int) -> None:
    check(link)
    rank, receive = load(link + RANK), send + RECEIVE
    receiver, sender = load(send + PEER), load(receive + PEER)
    filled, drained = mailbox(link, rank, receiver) + _FILLED, mailbox(link, rank, sender) + _DRAINED
    sending, receiving, lent = receiver >= 0, sender >= 0, False
    sent = received = 0
    room = arrival = 0, 0
    while sending or receiving:
        if sending:
            room = mailbox(link, receiver, rank) + _DRAINED, max(0, load(filled) - (0 if lent else _NUM_CELLS - 1))
        if receiving:
            arrival = mailbox(link, sender, rank) + _FILLED, load(drained) + 1
        if sending and is_set(room):
            if lent:
                sending = False
                continue
            nbytes = put(link, send, src, sent, load(filled))
            signal(link, filled, load(filled) + 1)
            sent, lent = sent + nbytes, nbytes < 0
            sending = sent < load(send + NBYTES)
        elif receiving and is_set(arrival):
            received += get(link, receive, dst, received, load(drained))
            signal(link, drained, load(drained) + 1)
            receiving = received < load(receive + NBYTES)
        elif receiving:
            wait_slowly(link, sender, load(receive + SIGNATURE), 0, arrival, room if sending else arrival)
        else:
            wait_slowly(link, receiver, load(send + SIGNATURE), 0, room, room)
