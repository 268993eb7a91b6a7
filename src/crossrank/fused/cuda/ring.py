"""The gathered product: each launch multiplies one rank's rows while the next rank's rows arrive.

Launch j of rank r multiplies the rows of rank r + j, and sends its own to rank r - j - 1. Block b moves the b-th share
of them, one stage a step: it writes its twin's stage, arrives, multiplies a tile, awaits the step, and copies its own
stage to private memory, where the next launch finds all of the rows. Each stage has one writer a step. It is free
because every twin has arrived at the step before, after reading this half. The number of steps follows from the rows'
size alone; the number of tiles may differ between ranks, so blocks keep stepping without tiles, or the reverse.
"""

import triton
import triton.language as tl

from crossrank.fused.cuda.blocks import multiply, spoil_unless, store_tile, tile_place, whole
from crossrank.numerics.cuda import narrow
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import await_previous, elements, pointer
from crossrank.toolchain.cuda.jit import device_function

_GRAIN = tl.constexpr(1024)  # elements; no field of F can serve, since a ring's F may differ between ranks


@triton.jit
def product_in_ring(link, signature, mine, current, incoming, b, out, m, n, k, distance, F: tl.constexpr):
    """`mine`, `current` and `incoming` are the addresses of contiguous [m, k] matrices."""
    num_row_tiles = tl.cdiv(m, F.block_m).to(tl.int32)
    num_tiles = num_row_tiles * tl.cdiv(n, F.block_n).to(tl.int32)
    share = tl.cdiv(m * k, tl.num_programs(0) * _GRAIN) * _GRAIN
    num_steps = tl.where(distance + 1 < F.num_ranks, tl.cdiv(share, F.stage_elements), 0).to(tl.int32)
    await_previous()
    call = signals.enter(link, signature)
    ok, step = call.alive, signals.last_step(call)
    receiver, first_row = (
        (call.rank + F.num_ranks - distance - 1) % F.num_ranks,
        (call.rank + distance) % F.num_ranks * m,
    )
    for turn in range(tl.maximum(num_steps, tl.cdiv(num_tiles, tl.num_programs(0)))):
        start = tl.program_id(0) * share + tl.cast(turn, tl.int64) * F.stage_elements
        count = tl.minimum(tl.minimum((tl.program_id(0) + 1) * share, m * k) - start, F.stage_elements)
        if turn < num_steps:
            step += 1
            theirs = pointer(signals.stage(call, receiver, step), F.dtype)
            _copy(theirs, elements(mine, F.dtype, F.aligned_inputs) + start, tl.where(ok, count, 0), F)
            signals.arrive(call, step, ok)
        tile = tl.program_id(0) + turn * tl.num_programs(0)
        if tile < num_tiles:
            row_tile, first_column = tile_place(tile, num_row_tiles, n, F)
            rows = row_tile.to(tl.int64) * F.block_m + tl.arange(0, F.block_m)[:, None]
            product = narrow(multiply((current, k), b, rows, rows < m, first_column, n, k, F), F.dtype)
            store_tile(out, first_row + rows, rows < m, first_column + tl.arange(0, F.block_n)[None, :], n, product, F)
        if turn < num_steps:
            ok = signals.await_step(call, step, ok)
            arrived = pointer(signals.stage(call, call.rank, step), F.dtype)
            _copy(elements(incoming, F.dtype, F.aligned_inputs) + start, arrived, count, F)
    ok = signals.agree(call, ok)
    signals.leave(call)
    spoil_unless(ok, out, F.num_ranks * m * n, F.dtype)


@device_function
def _copy(dst_ptr, src_ptr, count, F: tl.constexpr):
    count = whole(tl.maximum(count, 0).to(tl.int32), F.aligned_inputs)
    for start in range(0, count, F.copied_at_once):
        index = start + tl.arange(0, F.copied_at_once)
        tl.store(dst_ptr + index, tl.load(src_ptr + index, index < count, cache_modifier=".cg"), index < count)
