"""Synchronisation between ranks in Triton kernels: calls, steps, flags and bounded waits.

`packets` adds small messages that need no flag.

A kernel's first two arguments are the `link` and `signature` that `CudaLink.run` passes. Each of its blocks does:

    call = enter(link, signature)       # and the first block posts the call's header to every rank
    ok = agree(call, call.alive)        # all ranks have made this call; `packets.collect` does the same as it reads
    ... any number of steps: write to stage(call, peer, step), then ok = meet(call, step, ok), then read ...
    leave(call)                         # and write NaN, 0 or -1 to the outputs unless ok

Every wait takes and returns `ok`, which is the same on all threads of a block, and returns at once without it.

Headers and packets alternate halves by call: a rank starts call n + 2 only after it has seen every header of n + 1,
which a peer posts after its kernel of n has ended. Stages alternate halves by step, for each block on its own, and
block b takes the same steps on every rank. A block waits only for the same block of its peers, and for first blocks.
"""

from collections import namedtuple

import triton.language as tl

from crossrank.runtime.cuda import layout
from crossrank.runtime.cuda.machine import (
    clock_ns,
    everyone,
    fence,
    lanes,
    load_acquire,
    load_pair,
    load_relaxed,
    pause,
    pointer,
    store_pair,
    store_relaxed,
    store_release,
    words_at,
)
from crossrank.runtime.health import status
from crossrank.toolchain import target
from crossrank.toolchain.cuda.jit import device_function

# `number` is 0 in a kernel that isn't a call of the group's sequence. `alive` is false once a kernel has failed.
Call = namedtuple("Call", "base stride rank size local signature number alive")

_POLLS_A_LOOK = tl.constexpr(4 if target.INTERPRETED else 1024)  # a look at the host's memory costs microseconds
_VERDICT_NS = tl.constexpr(5 * 10**9)
_PAYLOAD = tl.constexpr((1 << status.SIGNATURE_BITS) - 1)
# Triton's cache doesn't see the constants of other modules, so every kernel mentions this summary of them.
_LAYOUT = tl.constexpr(
    str([value for module in (layout, status) for value in vars(module).values() if type(value) is int])
)


@device_function
def attach(link, signature):
    """For a kernel outside the sequence of calls: send, receive, or the second half of a call that has been posted."""
    base, stride, rank, size, local = link
    return Call(base, stride, rank.to(tl.int32), size.to(tl.int32), local, signature, signature * 0, _is_alive(local))


@device_function
def enter(link, signature, first=0, second=0, third=0):
    """Begin the next call. The extras, from 0 to 2^48 - 1, are scalars or differ by peer as tensors like `lanes()`."""
    base, stride, rank, size, local = link
    number = tl.load(words_at(local + layout.NUMBERS) + tl.program_id(0)) + 1
    unagreed = tl.load(words_at(local + layout.UNAGREED))
    alive = _is_alive(local)
    rank, size = rank.to(tl.int32), size.to(tl.int32)
    if unagreed == number:
        # The first block agrees for the last call. The others wait for it to post this one, since by the time that
        # they run, the last call's headers may have been overwritten.
        leads = tl.program_id(0) == 0
        awaited = tl.where(leads, tl.load(words_at(local + layout.UNAGREED_SIGNATURE)), signature)
        last = Call(base, stride, rank, size, local, awaited, number - leads, alive)
        alive = _await_headers(last, alive, leads | (lanes() == rank), False, 0, 0)[0]
    call = Call(base, stride, rank, size, local, signature, number, alive)
    if alive & (tl.program_id(0) == 0):
        peers = lanes()
        if number & (layout.WIPE_PERIOD - 2) == 0:
            _wipe_idle_packets(call)
        tag = (number << status.SIGNATURE_BITS) + tl.zeros_like(peers)
        headers = window(call, peers) + header(call, call.rank)
        store_pair(headers, tag | signature, tag | first, peers < call.size)
        store_pair(headers + 16, tag | second, tag | third, peers < call.size)
    return call


@device_function
def leave(call):
    """Count the call. A block does that for itself, and for its share of the blocks that this grid lacks."""
    blocks = tl.program_id(0) + tl.arange(0, layout.MAX_BLOCKS) * tl.num_programs(0)
    tl.store(words_at(call.local + layout.NUMBERS) + blocks, call.number, blocks < layout.MAX_BLOCKS)


@device_function
def leave_unagreed(call):
    """`leave` for a call of one block that hasn't waited for its peers. The next `enter` or `settle` does that."""
    tl.store(words_at(call.local + layout.UNAGREED), call.number + 1)
    tl.store(words_at(call.local + layout.UNAGREED_SIGNATURE), call.signature)
    leave(call)


@device_function
def settle(link):
    """Agree for the last call, if it only posted. That is known on the device alone, since graphs make calls too."""
    call = attach(link, tl.load(words_at(link[4] + layout.UNAGREED_SIGNATURE)))
    number = tl.load(words_at(call.local + layout.NUMBERS))
    if tl.load(words_at(call.local + layout.UNAGREED)) == number + 1:
        agree(
            Call(call.base, call.stride, call.rank, call.size, call.local, call.signature, number, call.alive),
            call.alive,
        )


@device_function
def window(call, peer):
    """The start of a rank's heap. Add a region's offset to it."""
    return call.base + call.stride * peer


@device_function
def peer_at(call, distance):
    """The rank that follows this one by 0 to `size`. Ranks that visit their peers in this order use different links."""
    peer = call.rank + distance
    return tl.where(peer < call.size, peer, peer - call.size)


@device_function
def agree(call, ok, EXTRAS: tl.constexpr = False):
    """Wait until every rank has posted this call, and with EXTRAS until `extra` can be read too.

    What a peer's earlier kernels wrote is then visible, if it is on this GPU or made a `fence` before its `enter`.
    """
    return _await_headers(call, ok, lanes() >= 0, EXTRAS, 0, 0)[0]


@device_function
def agree_alike(call, ok, first, second):
    """`agree`, and whether every rank's first two extras are these."""
    return _await_headers(call, ok, lanes() >= 0, True, first, second)


@device_function
def extra(call, peer, INDEX: tl.constexpr, mask=None):
    """What `peer`, a scalar or a masked tensor, passed to `enter` for this rank."""
    return tl.load(words_at(window(call, call.rank) + header(call, peer)) + (1 + INDEX), mask) & _PAYLOAD


@device_function
def last_step(call):
    return tl.load(words_at(call.local + layout.STEPS) + tl.program_id(0))


@device_function
def stage(call, peer, step):
    """The address of this block's STAGE_BYTES in a rank's scratch: written before meeting at `step`, read after."""
    return window(call, peer) + layout.STAGES + (tl.program_id(0) * 2 + (step & 1)) * layout.STAGE_BYTES


@device_function
def meet(call, step, ok):
    """A barrier with this block's twins on the other ranks. Steps count up by one from `last_step`."""
    arrive(call, step, ok)
    return await_step(call, step, ok)


@device_function
def arrive(call, step, ok):
    """The first half of `meet`. Until `await_step`, a block may do anything that leaves the stages alone."""
    signal_all(call, layout.FLAGS + tl.program_id(0) * (layout.MAX_RANKS * 8), step, ok)
    tl.store(words_at(call.local + layout.STEPS) + tl.program_id(0), step)


@device_function
def await_step(call, step, ok):
    return wait_all(call, layout.FLAGS + tl.program_id(0) * (layout.MAX_RANKS * 8), step, ok)


@device_function
def signal_all(call, flags, value, ok):
    """After all that this block has written, set this rank's word in the array at heap offset `flags` of every rank."""
    peers = lanes()
    tl.debug_barrier()  # Triton puts none before a release, so the flag could overtake other warps' data
    store_release(window(call, peers) + flags + call.rank * 8, value, ok & (peers < call.size))


@device_function
def wait_all(call, flags, value, ok):
    """Wait until every rank's word in this rank's array at heap offset `flags` has reached `value`."""
    peers = lanes()
    return wait(call, window(call, call.rank) + flags + peers * 8, value, peers, peers < call.size, ok)


@device_function
def signal(address, value, ok):
    """Set one flag, after all that this block has read and written."""
    thread = lanes()
    tl.debug_barrier()
    store_release(address + thread * 0, value, ok & (thread == 0))


@device_function
def wait(call, addresses, value, writers, mask, ok):
    """Wait until flags, which only grow, have reached `value`. The tensors are like `lanes()`, or a multiple of it."""
    late, watch = call.size * 0, new_watch()
    while ok & (late < call.size):
        late = tl.min(tl.where(mask & (load_acquire(addresses, mask) < value), writers, call.size), 0)
        if late < call.size:
            ok, watch = keep_waiting(call, late, watch)
    tl.debug_barrier()
    return ok


@device_function
def new_watch():
    """What a wait carries from poll to poll: the polls made, its start, a rank seen gone, and whether it has warned."""
    zero = tl.full([], 0, tl.int32)
    return zero, zero.to(tl.int64), zero - 1, zero


@device_function
def keep_waiting(call, late, watch):
    """Follows each poll that found rank `late` missing. Returns whether to go on, and the next `watch`.

    Now and then it looks at the clock and the status block, and records why it gives up. `late` must come from a
    reduction over the whole block.
    """
    polls, start, suspect, warned = watch
    go_on = polls == polls
    pause()
    if polls % _POLLS_A_LOOK == _POLLS_A_LOOK - 1:
        go_on, start, suspect, warned = _look(call, late, start, suspect, warned)
    return go_on, ((polls + 1) % _POLLS_A_LOOK, start, suspect, warned)


@device_function
def fail_routing(call, message, value):
    """Close the group with a RoutingError. `message` is the signature of a text in which {} stands for `value`."""
    _note(call, status.VALUE, value)
    _note(call, status.MISROUTED, message)
    _abort(call)


@device_function
def fail_mismatch(call, signatures):
    """Close the group with a MismatchError. `signatures` is like `lanes()`: each rank's call, or 0 if unknown."""
    peers = lanes()
    store_relaxed(record(call) + (status.CALLS + peers) * 8, signatures, peers < call.size)
    _note(call, status.MISMATCHED, 1)
    _abort(call)


@device_function
def is_aborted(call):
    """Like `lanes()`, and true in the first if the abort word is set."""
    peers = lanes()
    return load_acquire(tl.load(words_at(call.local + layout.STATUS)) + status.ABORT * 8 + peers * 0, peers == 0) != 0


@device_function
def await_verdict(call):
    """For a failure whose cause only the host can find. It then sets the abort word, within the timeout."""
    peers, start, waiting = lanes(), clock_ns(), call.size > 0
    limit = tl.load(words_at(call.local + layout.TIMEOUT_NS)) + _VERDICT_NS
    while waiting:
        pause()
        waiting = tl.max((is_aborted(call) | (clock_ns() - start > limit) & (peers == 0)).to(tl.int32), 0) == 0
    _abort(call)


@device_function
def _is_alive(local):
    tl.static_assert(_LAYOUT != "")
    return everyone(tl.load(words_at(local + layout.DEAD)) == 0)


@device_function
def _await_headers(call, ok, awaited, EXTRAS: tl.constexpr, own_first, own_second):
    peers = lanes()
    member, headers = awaited & (peers < call.size), window(call, call.rank) + header(call, peers)
    late, watch = call.size * 0, new_watch()
    while ok & (late < call.size):
        posted, alike = peers >= 0, peers >= 0
        if EXTRAS:  # before the acquire, which later loads would wait for
            first = load_relaxed(headers + 8, member)
            second, third = load_pair(headers + 16, member)
            posted = _is_current(call, first) & _is_current(call, second) & _is_current(call, third)
            alike = ((first & _PAYLOAD) == own_first) & ((second & _PAYLOAD) == own_second)
        posted &= load_acquire(headers, member) == own_header(call)
        late = tl.min(tl.where(member, tl.where(posted, call.size + alike, peers), call.size + 1), 0)
        if late < call.size:
            ok, watch = keep_waiting(call, late, watch)
    tl.debug_barrier()
    return ok, ok & (late > call.size)


@device_function
def _look(call, late, start, suspect, warned):
    peers = lanes()
    member = peers < call.size
    block = tl.load(words_at(call.local + layout.STATUS))
    now = clock_ns()
    start = tl.where(start == 0, now, start)
    # A peer may leave right after its last signal, so it is lost only if that is absent after it was seen gone.
    gone = load_acquire(block + (status.DEPARTED + peers) * 8, member) != 0
    aborted = load_acquire(block + status.ABORT * 8 + peers * 0, peers == 0) != 0
    theirs = load_acquire(window(call, call.rank) + header(call, peers), member)
    in_call = member & (call.number != 0)
    absent = in_call & ~_is_current(call, theirs)
    lost = _as_set(absent & gone | (peers == late) & (late == suspect))
    awaited = _as_set(absent)
    # The threads' clocks differ, so what they say passes through the reduction too.
    verdicts = tl.where((now - start > status.LONG_WAIT_NS) & (peers == 0), 1, 0)
    verdicts = tl.where((now - start > tl.load(words_at(call.local + layout.TIMEOUT_NS))) & (peers == 0), 2, verdicts)
    verdicts = tl.where(in_call & (awaited == 0) & (theirs != own_header(call)), 3, verdicts)
    found = tl.max(tl.where(aborted, 4, verdicts), 0)
    suspect = tl.max(tl.where(gone & (peers == late), late, -1), 0)
    awaited = tl.where(awaited == 0, tl.full([], 1, tl.int64) << late, awaited)
    go_on = (found < 2) & (lost == 0)
    if go_on:
        if found > warned:
            _note(call, status.AWAITED_CALL, call.signature)
            _note(call, status.AWAITED, awaited)
    elif found == 3:
        fail_mismatch(call, theirs & _PAYLOAD)
    else:
        if found != 4:
            _note(call, status.FAILED_CALL, call.signature)
            _note(call, tl.where(lost != 0, status.LOST, status.STALLED), tl.where(lost != 0, lost, awaited))
        _abort(call)
    return go_on, start, suspect, found


@device_function
def _as_set(members):
    peers = lanes()
    return tl.sum(tl.where(members, tl.full([], 1, tl.int64) << (peers & 63), 0), 0)


@device_function
def record(call):
    return tl.load(words_at(call.local + layout.STATUS)) + (status.RECORDS + call.rank * status.RECORD_WORDS) * 8


@device_function
def _note(call, word, value):
    signal(record(call) + word * 8, value, call.size > 0)


@device_function
def _abort(call):
    tl.store(words_at(call.local + layout.DEAD), 1)
    signal(tl.load(words_at(call.local + layout.STATUS)) + status.ABORT * 8, 1, call.size > 0)


@device_function
def header(call, source):
    return layout.HEADERS + ((call.number & 1) * layout.MAX_RANKS + source) * layout.HEADER_BYTES


@device_function
def own_header(call):
    return (call.number << status.SIGNATURE_BITS) | call.signature


@device_function
def _is_current(call, word):
    """Every call rewrites all words of its half's headers, so 16 bits of its number tell new from old."""
    return (word >> status.SIGNATURE_BITS).to(tl.int16) == call.number.to(tl.int16)


@device_function
def _wipe_idle_packets(call):
    """Peers write the next call's packets only after they have seen this call's header, which follows."""
    idle = pointer(window(call, call.rank) + layout.PACKETS + ((call.number + 1) & 1) * layout.PACKET_BYTES, tl.int64)
    for start in range(0, tl.minimum(call.stride, layout.PACKET_BYTES // 8), 512):  # a constant end would be unrolled
        tl.store(idle + start + tl.arange(0, 512), 0)
    tl.debug_barrier()
    fence()
