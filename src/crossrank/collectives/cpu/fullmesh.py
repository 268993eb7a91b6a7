"""All-reduce in two shots through the stages: slice j of each chunk goes to rank j, whose result goes to all.

One step carries a chunk's slices in the first half of the stage, and the last chunk's results in the second.
"""

from crossrank.collectives.cpu.plan import NBYTES, SIGNATURE, fold
from crossrank.runtime.cpu.machine import copy, load, stack_words, store
from crossrank.runtime.cpu.signals import RANK, SIZE, STAGE_BYTES, begin, meet, post, stage
from crossrank.toolchain.cpu.jit import jit

_SLICE_BYTES = 64 << 10
_RESULTS = STAGE_BYTES // 2


@jit
def fullmesh(link: int, plan: int, src: int, dst: int) -> None:
    rank, size, signature, total = load(link + RANK), load(link + SIZE), load(plan + SIGNATURE), load(plan + NBYTES)
    width = min(_SLICE_BYTES, _RESULTS // size // 64 * 64, (total // size + 64) // 64 * 64)
    chunk, sources = width * size, stack_words()
    for start in range(0, total + chunk, chunk):
        step = begin(link)
        mine, last = stage(link, rank, step), start - chunk
        nbytes = min(width, total - last - rank * width)
        if start and nbytes > 0:
            for peer in range(size):
                store(sources + 8 * peer, stage(link, peer, step - 1) + rank * width)
            store(sources + 8 * rank, src + last + rank * width)
            fold(link, plan, dst + last + rank * width, sources, nbytes)
            copy(mine + _RESULTS, dst + last + rank * width, nbytes)
        for peer in range(size):
            nbytes = min(width, total - start - peer * width)
            if peer != rank and nbytes > 0:
                copy(mine + peer * width, src + start + peer * width, nbytes)
        post(link, step, signature)
        meet(link, step, signature)
        for peer in range(size):
            nbytes = min(width, total - last - peer * width)
            if start and peer != rank and nbytes > 0:
                copy(dst + last + peer * width, stage(link, peer, step) + _RESULTS, nbytes)
