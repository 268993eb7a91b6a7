"""All-reduce without scratch: of each group, rank j pulls tile j from the peers' inputs and writes to their outputs.

That takes one barrier, if the headers show all ranks' tensors at the same places in the heap. Otherwise the stages
stand in for the tensors, a chunk at a time.
"""

import triton
import triton.language as tl

from crossrank.collectives.cuda.fullmesh import finish, through_stages
from crossrank.collectives.cuda.tiles import in_rank_order, load_tile, room, store_tile
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import await_previous, fence
from crossrank.runtime.cuda.words import fold_words


@triton.jit
def rsag_zero_copy(
    link,
    signature,
    src,
    dst,
    nbytes,
    blank,
    src_offset,
    dst_offset,
    OVER_LINKS: tl.constexpr,
    PULL: tl.constexpr,
    SIZE: tl.constexpr,
    RULE: tl.constexpr,
    GRAIN: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """For a rank whose tensors lie in the heap, at these offsets. The others run `fullmesh`, with the same PULL."""
    await_previous()
    # Peers read `src` on seeing the header, so the fence makes a release of it. The kernels that wrote `src` have
    # ended, which is enough only for peers on the same GPU.
    if OVER_LINKS and tl.program_id(0) == 0:
        fence()
    call = signals.enter(link, signature, src_offset, dst_offset)
    step = signals.last_step(call) + 1
    ok, alike = signals.agree_alike(call, call.alive, src_offset, dst_offset)
    if alike:
        first = (tl.program_id(0) * SIZE + call.rank).to(tl.int64) * (BLOCK * 8)
        for start in range(first, nbytes, tl.num_programs(0) * (SIZE * BLOCK * 8)):
            size, tiles = room(nbytes, start, BLOCK), ()
            for turn in tl.static_range(SIZE):  # on one GPU a rotated order gains nothing, and costs 3% at 1 MiB
                window = signals.window(call, signals.peer_at(call, turn) if OVER_LINKS else turn)
                tiles += (load_tile(window + (src_offset + start), size, GRAIN, BLOCK),)
            result = fold_words(in_rank_order(tiles, call.rank) if OVER_LINKS else tiles, RULE)
            for turn in tl.static_range(SIZE):
                window = signals.window(call, signals.peer_at(call, turn) if OVER_LINKS else turn)
                store_tile(window + (dst_offset + start), size, result, GRAIN)
        ok = signals.meet(call, step, ok)
    else:
        ok = through_stages(call, src, dst, nbytes, ok, PULL, SIZE, RULE, GRAIN, BLOCK)
    finish(call, dst, nbytes, blank, ok, SIZE, GRAIN, BLOCK)
