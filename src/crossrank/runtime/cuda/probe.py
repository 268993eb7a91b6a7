"""Proves that the mapped memory of every pair of ranks carries data and flags, both ways.

Behind an IOMMU, or a PCIe switch with ACS, a peer's memory can map without an error and then lose writes.

Each rank writes a pattern and then a flag to every rank, itself included, as the collectives write theirs. The ranks
meet on the host. Then each looks for every peer's flag and pattern in its own memory. Only if all have arrived does it
read each peer's own pattern from the peer's memory, since nothing bounds a read that is lost. No kernel waits for
another, so a broken pair costs `_PATIENCE_NS` and leaves the group sound.

This proves that writes arrive, not that they arrive in order. `crossrank doctor --stress` tests that.
"""

import itertools

import torch
import triton
import triton.language as tl

from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.cuda.link import CudaLink
from crossrank.runtime.cuda.machine import clock_ns, lanes, load_acquire, pause, pointer, words_at
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.launch import Launch

_PATIENCE_NS = tl.constexpr(250_000_000)
_WORDS = tl.constexpr(layout.STAGE_BYTES // layout.MAX_RANKS // 8)
# The first block's stages are free until the first call, which reads only what it has written there.
_PATTERNS, _FLAGS = tl.constexpr(layout.STAGES), tl.constexpr(layout.STAGES + layout.STAGE_BYTES)
_VERDICTS = (None, "rank {peer}'s writes don't reach rank {rank}", "rank {rank} reads wrong data from rank {peer}")


def find_faults(link: CudaLink, members: list[int]) -> list[str]:
    """Collective, before the link's first call: what fails between its ranks, named by their numbers in `members`."""
    verdicts = torch.zeros(link.size, dtype=torch.int64, device=link.device)
    for kernel in (write_patterns, check_writes, check_reads):
        link.run(Launch(kernel, link.size, 4), 0, verdicts.data_ptr())
        link.synchronize()
        by_rank = link.heap.gather(verdicts.tolist(), SET_UP)
        if any(map(any, by_rank)):
            break
    found = ((_VERDICTS[by_rank[r][p]], members[r], members[p]) for r, p in itertools.permutations(range(link.size), 2))
    return [verdict.format(rank=rank, peer=peer) for verdict, rank, peer in found if verdict]


@triton.jit
def write_patterns(link, signature, verdicts):
    call, peer = signals.attach(link, signature), tl.program_id(0)
    tl.store(_place(call, call.rank, peer), _pattern(call.rank, peer))
    signals.signal(signals.window(call, peer) + _FLAGS + call.rank * 8, 1, call.alive)


@triton.jit
def check_writes(link, signature, verdicts):
    call, peer, thread = signals.attach(link, signature), tl.program_id(0), lanes()
    flag, start, state = signals.window(call, call.rank) + _FLAGS + peer * 8, clock_ns(), peer * 0
    while state == 0:  # the threads' clocks differ, so what they say passes through the reduction too
        pause()
        arrived, is_late = load_acquire(flag + thread * 0, thread == 0) == 1, clock_ns() - start > _PATIENCE_NS
        state = tl.max(tl.where(arrived, 2, tl.where(is_late & (thread == 0), 1, 0)), 0)
    tl.debug_barrier()
    tl.store(words_at(verdicts) + peer, tl.where((state == 2) & _holds_pattern(call, peer, call.rank), 0, 1))


@triton.jit
def check_reads(link, signature, verdicts):
    call, peer = signals.attach(link, signature), tl.program_id(0)
    tl.store(words_at(verdicts) + peer, tl.where(_holds_pattern(call, peer, peer), 0, 2))


@device_function
def _place(call, src, dst):
    return pointer(signals.window(call, dst) + _PATTERNS + src * (_WORDS * 8), tl.int64) + tl.arange(0, _WORDS)


@device_function
def _pattern(src, dst):
    """Words that differ by pair and by place, in all their bytes."""
    return ((src * layout.MAX_RANKS + dst) * _WORDS + tl.arange(0, _WORDS) + 1).to(tl.int64) * 0x1E3779B97F4A7C15


@device_function
def _holds_pattern(call, src, dst):
    return tl.max((tl.load(_place(call, src, dst), cache_modifier=".cg") != _pattern(src, dst)).to(tl.int32), 0) == 0
