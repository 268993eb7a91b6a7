"""Small messages between ranks in Triton kernels, which carry their own proof of arrival and so need no fence.

A packet is 8 bytes, which arrive together: 32 bits of data under a tag that is made from the call's number. A sender
`put`s packets into a peer's `inbox`, and the peer polls in `collect` until all have the tag. Inboxes alternate halves
by call, as `signals` explains, and `signals.enter` wipes the idle half before a tag can return.
"""

import triton.language as tl

from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.cuda.machine import load_pair, load_relaxed, multicast, store_pair
from crossrank.toolchain.cuda.jit import device_function


@device_function
def inbox(call, peer):
    """The address of the PACKET_BYTES in which a rank receives this call's packets. They hold nothing else."""
    return signals.window(call, peer) + inbox_offset(call)


@device_function
def inbox_offset(call):
    return layout.PACKETS + (call.number & 1) * layout.PACKET_BYTES


@device_function
def put(call, addresses, words, mask):
    """Send int64 words, each as two packets in 16 bytes. The receiver must read every packet that is sent."""
    tag = _tag(call)
    store_pair(addresses, _low_half(words) | tag, _low_half(words >> 32) | tag, mask)


@device_function
def put_everywhere(call, addresses, words, mask):
    tag = _tag(call)
    multicast(addresses, _low_half(words) | tag, mask)
    multicast(addresses + 8, _low_half(words >> 32) | tag, mask)


@device_function
def collect(call, addresses, spacing, mask, ok, SIZE: tl.constexpr, own=None):
    """Wait for the packets of every rank, `spacing` bytes apart, and agree in the same polls.

    Returns a tuple of each rank's words, and ok. `addresses` is 1-D, with 64 elements or more and one for each thread.
    A rank that gives its `own` words has sent itself none.
    """
    peers = tl.arange(0, addresses.shape[0])
    words, awaited = (), ()
    for source in tl.static_range(SIZE):
        words += (tl.zeros_like(addresses),)
        awaited += (mask & ((call.rank != source) | (own is None)),)
    late, watch = call.size * 0, signals.new_watch()
    while ok & (late < SIZE):
        theirs = load_relaxed(signals.window(call, call.rank) + signals.header(call, peers), peers < SIZE)
        pairs, seen = (), ()
        for peer in tl.static_range(SIZE):
            pairs += (load_pair(addresses + peer * spacing, awaited[peer]),)
        # This load never runs and gives 0, but whatever uses it must follow the loads above. Otherwise the assembler
        # checks each packet before it loads the next, and a poll takes a round trip for each.
        zero = load_relaxed(call.base, call.size < 0)
        tag = (_tag(call) >> 32 | zero).to(tl.int32)
        missing = tl.where(theirs == (signals.own_header(call) | zero), SIZE, peers)
        for peer in tl.static_range(SIZE):
            word, absent = _unpack(pairs[peer], tag)
            missing = tl.where(absent & awaited[peer], peer, missing)
            seen += (word,)
        words = seen
        late = tl.min(missing, 0)
        if late < SIZE:
            ok, watch = signals.keep_waiting(call, late, watch)
    if own is not None:
        joined = ()
        for source in tl.static_range(SIZE):
            joined += (tl.where(call.rank == source, own, words[source]),)
        words = joined
    return words, ok


@device_function
def _low_half(words):
    return words.to(tl.uint32).to(tl.int64)


@device_function
def _tag(call):
    """The upper half of a packet. It is never 0, and returns only after 2^31 calls."""
    return (call.number | (tl.full([], 1, tl.int64) << 31)) << 32


@device_function
def _unpack(pair, tag):
    """The word in two packets, and whether either lacks the tag."""
    low, high = pair
    return _low_half(low) | (high << 32), ((low >> 32).to(tl.int32) != tag) | ((high >> 32).to(tl.int32) != tag)
