"""What the kernels share: a lane's halves, the call in the middle of an exchange, and outputs after a failure.

Every kernel takes the lane and the routing as plain tuples, and names their parts first. Each may be scheduled before
the kernel ahead of it has ended, so it begins with `open_lane` or `await_previous`.
"""

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import admit_next, await_previous, fence, lanes
from crossrank.toolchain.cuda.jit import device_function

# A lane's turns. A kernel never writes one that it reads, since its programs run at any time.
NEXT, OF_DISPATCH, OF_COMBINE, OWNER = map(tl.constexpr, range(4))


@device_function
def int32s(address):
    return address.to(tl.pointer_type(tl.int32))


@device_function
def float32s(address):
    return address.to(tl.pointer_type(tl.float32))


@device_function
def open_lane(link, lane):
    """Wait for the kernel ahead, and return a pointer to the lane's turns."""
    base, stride, rank, _, _ = link
    await_previous()
    return int32s(base + stride * rank + lane.turns)


@device_function
def half(call, lane, peer, turn):
    return signals.window(call, peer) + lane.halves + turn * lane.half_bytes


@device_function
def tell_serial(call, lane, turn, serial):
    peers = lanes()
    tl.store(int32s(half(call, lane, peers, turn)) + call.rank, serial, peers < call.size)


@device_function
def attach(link, signature):
    """For a kernel that waits for no peer, so that the next may be scheduled at once."""
    admit_next()
    return signals.attach(link, signature)


@device_function
def post(link, signature, FENCE: tl.constexpr):
    """Enter the call. FENCE puts what earlier kernels wrote into peers' memory before its header."""
    if FENCE and tl.program_id(0) == 0:
        fence()
    return signals.enter(link, signature)


@device_function
def meet(link, signature, ENTERS: tl.constexpr, FENCE: tl.constexpr = True):
    """Make the exchange's call, or without ENTERS go on from a call that an earlier kernel has agreed on."""
    if ENTERS:
        call = post(link, signature, FENCE)
        ok = signals.agree(call, call.alive)
        admit_next()
        signals.leave(call)
    else:
        call = attach(link, signature)
        ok = call.alive
    return call, ok


@device_function
def check_extent(call, extent, limit, overflow, ok):
    if ok & (extent > limit):
        signals.fail_routing(call, overflow, extent)
    return ok & (extent <= limit)


@device_function
def owns_lane(turns_ptr, routing):
    return tl.load(turns_ptr + OWNER) == tl.load(int32s(routing.header) + words.SERIAL)


@device_function
def check_owner(call, is_owner, taken, ok):
    if ok & ~is_owner:
        signals.fail_routing(call, taken, call.rank)
    return ok & is_owner


@device_function
def check_serials(call, lane, turn, routing, other_batch, ok):
    """Whether all ranks mean the same batch."""
    peers = lanes()
    serial = tl.load(int32s(routing.header) + words.SERIAL)
    theirs = tl.load(int32s(half(call, lane, call.rank, turn)) + peers, peers < call.size, other=serial)
    differs = tl.max((theirs != serial).to(tl.int32), 0) != 0
    if ok & differs:
        signals.fail_mismatch(call, tl.where(theirs == serial, call.signature, other_batch))
    return ok & ~differs


@device_function
def fill(address, nbytes, BYTE: tl.constexpr):
    """The grid's programs share the work. Bytes of -1 are NaN in every floating format."""
    for start in range(tl.program_id(0).to(tl.int64) * 1024, nbytes, tl.num_programs(0).to(tl.int64) * 1024):
        index = start + tl.arange(0, 1024)
        tl.store(address.to(tl.pointer_type(tl.int8)) + index, BYTE, index < nbytes)


@device_function
def spoil(outputs):
    """After a failure. `outputs` holds (address, bytes) pairs: the first is for zeros, the rest for NaN or -1."""
    fill(outputs[0][0], outputs[0][1], 0)
    for index in tl.static_range(1, len(outputs)):
        fill(outputs[index][0], outputs[index][1], -1)


@triton.jit
def post_kernel(link, signature):
    await_previous()
    signals.leave_unagreed(post(link, signature, True))


@triton.jit
def meet_kernel(link, signature, outputs):
    await_previous()
    _, ok = meet(link, signature, True)
    if not ok:
        spoil(outputs)
