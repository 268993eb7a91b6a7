"""All-reduce without scratch: rank j reduces slice j straight from the peers' inputs into the peers' outputs.

It needs every rank's tensors in the heap. Otherwise the slices are staged, as `fullmesh` does.
"""

from crossrank.collectives.cpu.fullmesh import fullmesh
from crossrank.collectives.cpu.plan import DIRECT, NBYTES, SIGNATURE, fold, shared_offset
from crossrank.runtime.cpu.machine import copy, load, stack_words, store
from crossrank.runtime.cpu.signals import RANK, SIZE, barrier, begin, extras, meet, post, window
from crossrank.toolchain.cpu.jit import jit

_BLOCK_BYTES = 16 << 10  # a result is copied to the peers from L1


@jit
def rsag_zero_copy(link: int, plan: int, src: int, dst: int) -> None:
    rank, size, signature, total = load(link + RANK), load(link + SIZE), load(plan + SIGNATURE), load(plan + NBYTES)
    step = begin(link)
    store(extras(link, rank, step), load(plan + DIRECT) and shared_offset(link, src))
    store(extras(link, rank, step) + 8, shared_offset(link, dst))
    post(link, step, signature)
    meet(link, step, signature)
    for peer in range(size):
        if not (load(extras(link, peer, step)) and load(extras(link, peer, step) + 8)):
            return fullmesh(link, plan, src, dst)
    width, sources = (total // size + 64) // 64 * 64, stack_words()
    end = min(total, (rank + 1) * width)
    for start in range(rank * width, end, _BLOCK_BYTES):
        nbytes = min(_BLOCK_BYTES, end - start)
        for peer in range(size):
            store(sources + 8 * peer, window(link, peer) + load(extras(link, peer, step)) + start)
        fold(link, plan, dst + start, sources, nbytes)
        for peer in range(size):
            if peer != rank:
                copy(window(link, peer) + load(extras(link, peer, step) + 8) + start, dst + start, nbytes)
    barrier(link, signature)
