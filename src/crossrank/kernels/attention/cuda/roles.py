"""The roles of Hopper's warp-specialised attention: layouts, and the ring through which one feeds the others.

A program is three warpgroups of four warps. One, the loader, copies tiles into a ring of stages in shared memory, and
two multiply them. Step s of a ring uses stage s % STAGES, which has two barriers:

    loader                                    each multiplier
    await_empty(s)   <--------------------    release(s - STAGES)
    start the copies
    they land        -------------------->    await_full(s)
                                              multiply, and wait for the product
                                              release(s)

No wait can be left unsatisfied if every role takes every step, in the same order. So a kernel fixes the number of steps
before its roles part, and a bad index masks a copy but never skips one. `bounded_jit` limits the waits even so.
"""

from typing import Any, NamedTuple

from crossrank.toolchain import target
from crossrank.toolchain.cuda.cards import Limits
from crossrank.toolchain.gluon_private import gl, gluon, mbarrier, sync_warps

WARPS = gl.constexpr(4)
THREADS = gl.constexpr(128)
ROWS = gl.constexpr(64)  # of one multiplier's product
# A thread moves 16 bytes, and eight threads one line of the cache.
COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


def can_specialise(limits: Limits) -> bool:
    """Only sm_90 has these matrix instructions."""
    return limits.capability == 90 and limits.has_large_shared_memory and not target.INTERPRETED


@gluon.constexpr_function
def tile_layout(rank):
    """Of 2-byte elements in shared memory."""
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@gluon.constexpr_function
def sums_layout(columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 16])


class Ring(NamedTuple):
    full: Any
    empty: Any


@gluon.jit
def _new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(STAGES: gl.constexpr):
    """Each of the loader's threads arrives to fill a stage, and each multiplier to empty it."""
    return Ring(_new_barriers(STAGES, THREADS), _new_barriers(STAGES, 2))


@gluon.jit
def await_empty(ring, step):
    """Returns the stage. A new barrier counts as having ended a phase of parity 1, so the first round doesn't wait."""
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.empty.index(step % STAGES), (step // STAGES & 1) ^ 1)
    return step % STAGES


@gluon.jit
def await_full(ring, step):
    """Returns the stage."""
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(step % STAGES), step // STAGES & 1)
    return step % STAGES


@gluon.jit
def release(ring, step):
    """One thread arrives for its warpgroup, so all four warps must be done with the stage."""
    sync_warps()
    mbarrier.arrive(ring.empty.index(step % ring.full.shape[0]))
