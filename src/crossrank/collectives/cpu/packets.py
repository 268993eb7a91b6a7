"""All-reduce by packets, in one shot or two. They are padded and unpacked in the rank's workspace."""

from crossrank.collectives.cpu.plan import NBYTES, SIGNATURE, fold
from crossrank.runtime.cpu.machine import copy, load, stack_words, store
from crossrank.runtime.cpu.signals import (
    PACKET_BYTES,
    RANK,
    SIZE,
    begin,
    check,
    get_packets,
    meet,
    packets,
    post,
    put_packets,
    wake,
    workspace,
)
from crossrank.toolchain.cpu.jit import jit


@jit
def shoot(link: int, signature: int, src: int, spacing: int, width: int) -> int:
    """One step: `width` bytes at `src + j * spacing` go to rank j. Returns where each rank's arrived, `width` apart."""
    rank, size = load(link + RANK), load(link + SIZE)
    step = begin(link)
    post(link, step, signature)
    for peer in range(size):
        put_packets(step, packets(link, peer, step) + 2 * rank * width, src + peer * spacing, width)
    wake(link)
    meet(link, step, signature)
    unpacked = workspace(link)
    for peer in range(size):
        inbox = packets(link, rank, step) + 2 * peer * width
        get_packets(link, step, peer, signature, inbox, unpacked + peer * width, width)
    return unpacked


@jit(inline="always")
def reduce_packets(link: int, plan: int, src: int, dst: int, two_shots: bool) -> None:
    size, signature, total = load(link + SIZE), load(plan + SIGNATURE), load(plan + NBYTES)
    shares, sources = size if two_shots else 1, stack_words()
    width = min(PACKET_BYTES // 2 // size // 64 * 64, (total // shares + 64) // 64 * 64)
    padded = workspace(link) + PACKET_BYTES
    for start in range(0, max(total, 1), width * shares):
        nbytes = min(width * shares, total - start)
        check(link)
        copy(padded, src + start, nbytes)
        arrived = shoot(link, signature, padded, width if two_shots else 0, width)
        for peer in range(size):
            store(sources + 8 * peer, arrived + peer * width)
        fold(link, plan, padded, sources, width)
        copy(dst + start, shoot(link, signature, padded, 0, width) if two_shots else padded, nbytes)


@jit
def allpair_packet(link: int, plan: int, src: int, dst: int) -> None:
    reduce_packets(link, plan, src, dst, False)


@jit
def packet(link: int, plan: int, src: int, dst: int) -> None:
    reduce_packets(link, plan, src, dst, True)
