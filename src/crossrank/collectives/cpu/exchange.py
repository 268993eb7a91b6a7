"""Every collective but the larger all-reduces: pieces go through the senders' stages, or are read where they lie.

Only pieces in the heap are read in place. Reading ordinary ones with process_vm_readv saves a copy, but took 1.2 to 3.4
times as long as staging from 1 to 32 MiB: it pins every page, while a staged chunk stays in the cache.
"""

from crossrank.collectives.cpu.plan import (
    BALANCE,
    DETAIL,
    DIRECT,
    FOLD,
    NBYTES,
    ONE_SOURCE,
    PEER_BYTES,
    PEERS,
    RECEIVE_BYTES,
    RECEIVE_OFFSET,
    SEND_BYTES,
    SEND_OFFSET,
    SIGNATURE,
    fold,
    shared_offset,
)
from crossrank.runtime.cpu.machine import copy, load, stack_words, store
from crossrank.runtime.cpu.signals import (
    DISAGREED,
    RANK,
    SIZE,
    STAGE_BYTES,
    barrier,
    begin,
    extras,
    meet,
    post,
    stage,
    trouble,
    window,
)
from crossrank.toolchain.cpu.jit import jit

CHUNK_BYTES = 128 << 10  # a chunk, its staged copy and the peers' stay in a core's L2
SHARED_FROM = 32 << 10  # reading in place costs two more steps

_LONGEST, _BALANCE, _DETAIL, _DIRECT = 0, 8, 16, 24  # a step's extras


@jit
def staged(link: int, plan: int, src: int, dst: int, longest: int) -> None:
    """Move a chunk of every piece in each step, until the longest piece of any rank has gone."""
    rank, size, signature = load(link + RANK), load(link + SIZE), load(plan + SIGNATURE)
    one_source, sources = load(plan + ONE_SOURCE), stack_words()
    chunk = CHUNK_BYTES if one_source else min(CHUNK_BYTES, STAGE_BYTES // size // 64 * 64)
    spacing = 0 if one_source else chunk
    start = 0
    while start == 0 or start < longest:
        step = begin(link)
        for peer in range(size):
            route = plan + PEERS + peer * PEER_BYTES
            nbytes = min(chunk, load(route + SEND_BYTES) - start)
            if nbytes > 0 and peer != rank:
                copy(stage(link, rank, step) + peer * spacing, src + load(route + SEND_OFFSET) + start, nbytes)
                if one_source:
                    break
        post(link, step, signature)
        meet(link, step, signature)
        for peer in range(size):
            store(sources + 8 * peer, stage(link, peer, step) + rank * spacing)
        store(sources + 8 * rank, src + load(plan + PEERS + rank * PEER_BYTES + SEND_OFFSET) + start)
        receive(link, plan, dst, sources, start, chunk)
        start += chunk


@jit
def receive(link: int, plan: int, dst: int, sources: int, start: int, most: int) -> None:
    for peer in range(load(link + SIZE)):
        route = plan + PEERS + peer * PEER_BYTES
        nbytes = min(most, load(route + RECEIVE_BYTES) - start)
        if nbytes > 0 and load(plan + FOLD):
            return fold(link, plan, dst + load(route + RECEIVE_OFFSET) + start, sources, nbytes)
        if nbytes > 0:
            copy(dst + load(route + RECEIVE_OFFSET) + start, load(sources + 8 * peer), nbytes)


@jit
def agree_on_counts(link: int, plan: int, step: int, direct: int) -> int:
    """Finish a step that also checks that every piece is as long as its receiver expects. Returns the longest."""
    mine, signature = extras(link, load(link + RANK), step), load(plan + SIGNATURE)
    store(mine + _LONGEST, load(plan + NBYTES))
    store(mine + _BALANCE, load(plan + BALANCE))
    store(mine + _DETAIL, load(plan + DETAIL))
    store(mine + _DIRECT, direct)
    post(link, step, signature)
    meet(link, step, signature)
    longest = total = 0
    for peer in range(load(link + SIZE)):
        longest = max(longest, load(extras(link, peer, step) + _LONGEST))
        total += load(extras(link, peer, step) + _BALANCE)
    if total % (1 << 48):
        trouble(link, DISAGREED, signature, step, 0, 1 + _DETAIL // 8)
    return longest


@jit
def exchange(link: int, plan: int, src: int, dst: int) -> None:
    longest = load(plan + NBYTES)
    if longest < SHARED_FROM and not load(plan + DETAIL):
        return staged(link, plan, src, dst, longest)
    rank, size, sources = load(link + RANK), load(link + SIZE), stack_words()
    step = begin(link)
    # An all-to-all in place overwrites its pieces.
    direct = load(plan + DIRECT) != 0 and not (src == dst and load(plan + DETAIL))
    for peer in range(size):
        route = plan + PEERS + peer * PEER_BYTES
        offset = shared_offset(link, src + load(route + SEND_OFFSET))
        store(stage(link, rank, step) + 8 * peer, offset)
        direct &= offset != 0 or peer == rank or not load(route + SEND_BYTES)
    longest = agree_on_counts(link, plan, step, int(direct))
    for peer in range(size):
        if longest < SHARED_FROM or not load(extras(link, peer, step) + _DIRECT):
            return staged(link, plan, src, dst, longest)
        store(sources + 8 * peer, window(link, peer) + load(stage(link, peer, step) + 8 * rank))
    store(sources + 8 * rank, src + load(plan + PEERS + rank * PEER_BYTES + SEND_OFFSET))
    receive(link, plan, dst, sources, 0, longest)
    barrier(link, load(plan + SIGNATURE))  # the peers have finished with this rank's input


@jit
def allpair(link: int, plan: int, src: int, dst: int) -> None:
    """All-reduce in one shot: every rank stages everything, and reduces everything."""
    staged(link, plan, src, dst, load(plan + NBYTES))
