"""All synchronisation between CPU ranks: steps, flags, waits and packets.

A kernel takes `link`, the address of the words below, and finds everything else from it. A call is one or more
*steps*, the same number on every rank:

    step = begin(link)             # raises if the group has failed
    ... write to stage(link, rank, step) ...
    post(link, step, signature)
    meet(link, step, signature)    # waits for all ranks and compares their signatures
    ... read stage(link, peer, step) ...

Steps alternate between two halves of the scratch. A rank begins step n + 2 only after meeting at n + 1, which every
peer posted after it had finished reading n, so a half is never written while it is read.

A failed wait raises the group's error through all compiled callers, so kernels have no error paths.
"""

from crossrank.runtime.cpu.machine import (
    SYS_FUTEX,
    SYS_SCHED_YIELD,
    add_local,
    call_python,
    clear,
    clock_ns,
    fence,
    load,
    load_acquire,
    pause,
    propagate,
    stack_words,
    store,
    store_relaxed,
    store_release,
    syscall,
)
from crossrank.runtime.health.status import ABORT, DEPARTED, INTERRUPTED, RECORD_WORDS, RECORDS
from crossrank.toolchain.cpu.jit import jit

# The link's words, as byte offsets.
BASE, STRIDE, RANK, SIZE, STATUS, SPINS, ON_TROUBLE, STEP, UNMET = range(0, 72, 8)

# Each rank's scratch, at the start of its heap.
BELL = 0  # the futex on which peers that wait for this rank sleep
SLEEPERS = 128  # for each peer, how many of this rank's threads sleep on that peer's bell
HEADER_BYTES = 64  # before each half of the stage: the step, the signature, and 6 words for the kernel
STAGE_BYTES = 1 << 20
HALVES, HALF_BYTES = 4096, STAGE_BYTES + 4096 + 2048  # the odd size keeps the halves out of each other's cache sets
PACKETS, PACKET_BYTES = 3 << 20, 256 << 10  # two halves
WORKSPACE = PACKETS + 2 * PACKET_BYTES  # 512 KiB that no peer touches
MAILBOXES = 4 << 20  # one for each peer, for send and receive
MAILBOX_BYTES = 576 << 10

SLEEP_AT_ONCE = -1  # for SPINS: don't yield either
WIPE_PERIOD = 1 << 30
_YIELD_NS, _SLEEP_NS = 2_000_000, 20_000_000
_FUTEX_WAIT, _FUTEX_WAKE = 0, 1

Flag = tuple[int, int]  # an address, and the value that it must reach or the packet tag that it must carry

# Why `Link.on_trouble` is called.
FAILED, DISAGREED, WAITING = range(3)


@jit
def window(link: int, peer: int) -> int:
    """The start of a rank's heap. Add a region's offset to it."""
    return load(link + BASE) + peer * load(link + STRIDE)


@jit
def header(link: int, peer: int, step: int) -> int:
    return window(link, peer) + HALVES + (step & 1) * HALF_BYTES


@jit
def extras(link: int, peer: int, step: int) -> int:
    """Six words that travel with a step, for what may differ between ranks."""
    return header(link, peer, step) + 16


@jit
def stage(link: int, peer: int, step: int) -> int:
    """STAGE_BYTES that a rank writes before it posts a step, and that all may read until they post the next."""
    return header(link, peer, step) + HEADER_BYTES


@jit
def packets(link: int, peer: int, step: int) -> int:
    """PACKET_BYTES in which a rank receives the packets of a step."""
    return window(link, peer) + PACKETS + (step & 1) * PACKET_BYTES


@jit
def workspace(link: int) -> int:
    return window(link, load(link + RANK)) + WORKSPACE


@jit
def packet_tag(step: int) -> int:
    """The upper half of a packet. It is never 0, and returns only after 2^31 steps."""
    return (step << 32) | (-1 << 63)


@jit
def trouble(link: int, reason: int, signature: int, step: int, peer: int, waited_ns: int) -> None:
    """Let Python raise, if it has cause. That also runs signal handlers, and peers must learn of a Ctrl-C."""
    if not call_python(load(link + ON_TROUBLE), (reason, signature, step, peer, waited_ns)):
        status = load(link + STATUS)
        if not load_acquire(status + 8 * ABORT):
            store(status + 8 * (RECORDS + load(link + RANK) * RECORD_WORDS + INTERRUPTED), signature)
            store_release(status + 8 * ABORT, 1)
        propagate()


@jit
def check(link: int) -> None:
    if load_acquire(load(link + STATUS) + 8 * ABORT):
        trouble(link, FAILED, 0, 0, 0, 0)


@jit
def is_set(flag: Flag) -> bool:
    address, target = flag
    return load_acquire(address) >= target if target >= 0 else load_acquire(address) >> 32 == target >> 32


@jit
def wait_slowly(link: int, peer: int, signature: int, step: int, flag: Flag, other: Flag) -> None:
    """Wait for a flag that `peer` writes, or for another flag."""
    spins, start = load(link + SPINS), 0
    # The other flag's writer may ring another bell, so a wait for two flags always yields first.
    yield_ns = 0 if spins == SLEEP_AT_ONCE and flag[0] == other[0] else _YIELD_NS
    bell = window(link, peer) + BELL
    sleepers = window(link, load(link + RANK)) + SLEEPERS + 8 * peer
    sleep = stack_words()
    store(sleep, 0)
    store(sleep + 8, _SLEEP_NS)
    asleep = departed = rung = next_look = 0
    while True:
        arrived = is_set(flag) or is_set(other)
        if asleep:
            if not arrived:
                syscall((SYS_FUTEX, bell, _FUTEX_WAIT, rung & 0xFFFFFFFF, sleep, 0, 0))
            add_local(sleepers, -1)
        if arrived:
            return
        if spins > 0:
            spins -= 1
            pause()
            continue
        now = clock_ns()
        start = start or now
        if now - start < yield_ns:
            syscall((SYS_SCHED_YIELD, 0))
        elif asleep:
            asleep = 0
        else:
            if now >= next_look and now - start >= _YIELD_NS:
                # `departed` was read before the word was: a peer may leave right after its last signal.
                trouble(link, WAITING, signature, step, ~peer if departed else peer, now - start if next_look else 0)
                departed = load_acquire(load(link + STATUS) + 8 * (DEPARTED + peer))
                next_look = now + _SLEEP_NS // 2
            asleep, rung = 1, load_acquire(bell)
            add_local(sleepers, 1)


@jit
def wait(link: int, address: int, target: int, peer: int, signature: int) -> None:
    """Wait for a flag of `peer`'s, which only grows, to reach `target`. `signature` names the call in errors."""
    if load_acquire(address) < target:
        wait_slowly(link, peer, signature, 0, (address, target), (address, target))


@jit
def wake(link: int) -> None:
    """Follows any store that a peer may be waiting for."""
    fence()
    rank = load(link + RANK)
    for peer in range(load(link + SIZE)):
        if load_acquire(window(link, peer) + SLEEPERS + 8 * rank):
            add_local(window(link, rank) + BELL, 1)
            syscall((SYS_FUTEX, window(link, rank) + BELL, _FUTEX_WAKE, 0x7FFFFFFF, 0, 0, 0))
            return


@jit
def signal(link: int, address: int, value: int) -> None:
    """Set a flag that this rank alone writes, after everything that this thread has written so far."""
    store_release(address, value)
    wake(link)


@jit
def meet(link: int, step: int, signature: int) -> None:
    differs = False
    for peer in range(load(link + SIZE)):
        theirs = header(link, peer, step)
        if load_acquire(theirs) < step:
            wait_slowly(link, peer, signature, step, (theirs, step), (theirs, step))
        differs |= load(theirs + 8) != signature
    store(link + UNMET, 0)
    if differs:
        trouble(link, DISAGREED, signature, step, 0, 0)


@jit
def settle(link: int) -> None:
    """Meet at the last step, if its call only posted it."""
    if load(link + UNMET):
        meet(link, load(link + STEP), load(link + UNMET))


@jit
def begin(link: int) -> int:
    check(link)
    settle(link)
    step = load(link + STEP) + 1
    store(link + STEP, step)
    if step & (WIPE_PERIOD - 2) == 0:
        # Peers write the next step's packets only after they have seen this step posted.
        clear(packets(link, load(link + RANK), step + 1), PACKET_BYTES)
    return step


@jit
def post(link: int, step: int, signature: int) -> None:
    """A call that only pushes may return after this; the next `begin` or `settle` then meets for it."""
    mine = header(link, load(link + RANK), step)
    store(link + UNMET, signature)
    store(mine + 8, signature)
    signal(link, mine, step)


@jit
def barrier(link: int, signature: int) -> int:
    """A whole step with nothing staged. Returns its number."""
    step = begin(link)
    post(link, step, signature)
    meet(link, step, signature)
    return step


@jit
def put_packets(step: int, address: int, src: int, nbytes: int) -> None:
    """Send bytes, four to a packet. `src` must be readable up to the next multiple of 8. `wake` must follow."""
    for i in range((nbytes + 3) // 4):
        store_relaxed(address + 8 * i, packet_tag(step) | load(src + i // 2 * 8) >> i % 2 * 32 & 0xFFFFFFFF)


@jit
def get_packets(link: int, step: int, peer: int, signature: int, address: int, dst: int, nbytes: int) -> None:
    """Wait for a peer's packets, and write their bytes to `dst`, and up to 7 more."""
    for i in range((nbytes + 3) // 4):
        packet = address + 8 * i, packet_tag(step)
        if not is_set(packet):
            wait_slowly(link, peer, signature, 0, packet, packet)
        store(dst + 4 * i, load_acquire(address + 8 * i))
