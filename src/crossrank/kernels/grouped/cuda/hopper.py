"""The large grouped product on Hopper: one program a multiprocessor, whose loader runs ahead into the next tile.

A job is 128 rows by 256 weight rows. Each multiplier takes 64 of the rows, and computes nothing if the expert's rows
end before its own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cuda import await_inputs, gated, launch_options, prefetch_rows
from crossrank.kernels.cuda.hopper import (
    COPY_LAYOUT,
    ROWS,
    THREADS,
    WARPS,
    await_empty,
    await_full,
    new_ring,
    release,
    sums_layout,
    tile_layout,
)
from crossrank.kernels.cuda.schedule import Schedule, layout_of, load_tile, row_ptrs
from crossrank.toolchain.cuda.bounded_waits import bounded_jit
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Constants, Strided
from crossrank.toolchain.cuda.sizes import cdiv
from crossrank.toolchain.gluon_private import (
    TensorDescriptor,
    async_copy,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    sync_warps,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

TILE_ROWS, DEPTH = 128, 64
_M, _N, _K = gl.constexpr(TILE_ROWS), gl.constexpr(256), gl.constexpr(DEPTH)
_PART = gl.constexpr(128)  # columns that are stored at once
TUNING = {"stages": 4, "tma_rows": True, "tma_out": True, "prefetch": 0}


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    width: int  # of the result
    columns: int  # of the result, in a job
    num_blocks: int  # jobs for each tile of rows
    num_steps: int  # in a job
    top_k: int
    stages: int
    num_experts: int
    prefetch: int  # depth of the first job's weights that is asked for while the slots are still being sorted


class _Stages(NamedTuple):
    ring: Any
    rows: Any
    weights: Any


def multiply(
    x: Tensor, weight: Tensor, schedule: Schedule, out: Tensor, bias: Tensor | None, gating: Sequence[float],
    row_to_slot: Tensor | None, top_k: int,
) -> None:  # fmt: skip
    """For aligned 2-byte tensors, whose depth is a multiple of DEPTH."""
    (num_experts, _, depth), width, halves = weight.shape, out.shape[-1], 2 if gating else 1
    columns, (expert_stride, row_stride, _) = _N.value // halves, weight.stride()
    shape, strides = [num_experts, halves, width, depth], [expert_stride, width * row_stride, row_stride, 1]
    weight_blocks = TensorDescriptor(weight, shape, strides, [1, halves, columns, DEPTH], tile_layout(4))
    x_blocks = out_blocks = None
    if x.ndim == 2 and row_to_slot is None and TUNING["tma_rows"]:
        x_blocks = TensorDescriptor.from_tensor(x, [TILE_ROWS, DEPTH], tile_layout(2))
    if out.ndim == 2 and TUNING["tma_out"]:
        out_blocks = TensorDescriptor.from_tensor(out, [ROWS.value, _PART.value], tile_layout(2))
    prefetch = min(TUNING["prefetch"], depth) if gating and row_to_slot is not None else 0
    form = _Form(width, columns, cdiv(width, columns), depth // DEPTH, top_k, TUNING["stages"], num_experts, prefetch)
    _multiply_by_roles[(min(schedule.max_tiles * form.num_blocks, limits_of(x.device).multiprocessors),)](
        layout_of(x), x_blocks, row_to_slot, layout_of(weight), weight_blocks, Strided.of(bias), layout_of(out),
        out_blocks, schedule.table, form, GATING=tuple(gating) or None, num_warps=WARPS.value, **launch_options(x),
    )  # fmt: skip


@bounded_jit()
def _multiply_by_roles(
    x, x_blocks, row_to_slot_ptr, weight, weight_blocks, bias, out, out_blocks, table_ptr,
    F: gl.constexpr, GATING: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = weight_blocks.dtype
    stages = _Stages(
        new_ring(F.stages, THREADS + 1 if x_blocks is None else 1),
        gl.allocate_shared_memory(DTYPE, [F.stages, _M, _K], tile_layout(2)),
        gl.allocate_shared_memory(DTYPE, [F.stages, 1, _N // F.columns, F.columns, _K], tile_layout(4)),
    )
    results = gl.allocate_shared_memory(DTYPE, [2, ROWS, _PART], tile_layout(2))
    fence_async_shared()
    if F.prefetch > 0:  # a guess, which is right if every expert has one tile
        expert = gl.minimum(gl.program_id(0) // F.num_blocks, F.num_experts - 1)
        first = gl.program_id(0) % F.num_blocks * F.columns
        for half in gl.static_range(2):
            ptr = row_ptrs(weight, expert, first + half * F.width)
            prefetch_rows(ptr, weight[2], gl.minimum(F.width - first, F.columns), F.prefetch)
    await_inputs()
    num_jobs = gl.load(table_ptr) * F.num_blocks
    if gl.program_id(0) < num_jobs:
        gl.warp_specialize(
            [
                (_multiplier, (stages, results, bias, out, out_blocks, table_ptr, num_jobs, 0, F, GATING)),
                (_multiplier, (stages, results, bias, out, out_blocks, table_ptr, num_jobs, 1, F, GATING)),
                (_loader, (stages, x, x_blocks, row_to_slot_ptr, weight_blocks, table_ptr, num_jobs, F)),
            ],
            [WARPS, WARPS],
            [216, 72],  # registers
        )


@gluon.jit
def _tile_of(table_ptr, job, num_jobs, F: gl.constexpr):
    """Each role reads this a job ahead, to hide the load."""
    return load_tile(table_ptr, gl.minimum(job, num_jobs - 1) // F.num_blocks)


@gluon.jit
def _loader(stages, x, x_blocks, row_to_slot_ptr, weight_blocks, table_ptr, num_jobs, F: gl.constexpr):
    step, tile = 0, _tile_of(table_ptr, gl.program_id(0), num_jobs, F)
    for job in range(gl.program_id(0), num_jobs, gl.num_programs(0)):
        expert, start, end = tile
        tile = _tile_of(table_ptr, job + gl.num_programs(0), num_jobs, F)
        first = job % F.num_blocks * F.columns
        if x_blocks is None:
            row = start + gl.arange(0, _M, gl.SliceLayout(1, COPY_LAYOUT))
            src_row = row if row_to_slot_ptr is None else gl.load(row_to_slot_ptr + row, row < end, 0) // F.top_k
            x_ptrs = row_ptrs(x, expert, src_row)[:, None] + gl.arange(0, _K, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
        for depth in range(0, F.num_steps * _K, _K):
            stage = await_empty(stages.ring, step)
            sync_warps()  # one thread starts the copies, and must not leave a warp of its own a round behind
            full = stages.ring.full.index(stage)
            mbarrier.expect(full, 2 * _K * (_N if x_blocks is None else _N + _M))
            tma.async_copy_global_to_shared(weight_blocks, [expert, 0, first, depth], full, stages.weights.index(stage))
            if x_blocks is None:
                async_copy.async_copy_global_to_shared(stages.rows.index(stage), x_ptrs + depth, (row < end)[:, None])
                async_copy.mbarrier_arrive(full, increment_count=False)
            else:
                tma.async_copy_global_to_shared(x_blocks, [start, depth], full, stages.rows.index(stage))
            step += 1
    if x_blocks is None:
        async_copy.commit_group()
        async_copy.wait_group(0)


@gluon.jit
def _multiplier(
    stages, results, bias, out, out_blocks, table_ptr, num_jobs,
    HALF: gl.constexpr, F: gl.constexpr, GATING: gl.constexpr,
):  # fmt: skip
    step, tile = 0, _tile_of(table_ptr, gl.program_id(0), num_jobs, F)
    for job in range(gl.program_id(0), num_jobs, gl.num_programs(0)):
        expert, start, end = tile
        tile = _tile_of(table_ptr, job + gl.num_programs(0), num_jobs, F)
        start += HALF * ROWS
        first = job % F.num_blocks * F.columns
        if start < end:
            left, right = gl.split(_product(stages, step, HALF, F).reshape([ROWS, 2, _PART]).permute([0, 2, 1]))
            left = _with_bias(left, bias, expert, first, 0, F)
            if GATING is None:
                right = _with_bias(right, bias, expert, first + _PART, 0, F)
                _store(left, results.index(HALF), out, out_blocks, expert, start, end, first, F)
                _store(right, results.index(HALF), out, out_blocks, expert, start, end, first + _PART, F)
            else:
                result = gated(left, _with_bias(right, bias, expert, first, F.width, F), GATING)
                _store(result, results.index(HALF), out, out_blocks, expert, start, end, first, F)
        else:
            for idle in range(step, step + F.num_steps):
                await_full(stages.ring, idle)
                release(stages.ring, idle)
        step += F.num_steps
    if out_blocks is not None:
        tma.store_wait(0)


@gluon.jit
def _product(stages, first_step, HALF: gl.constexpr, F: gl.constexpr):
    """One step's product stays in flight while the next is issued."""
    total = warpgroup_mma_init(gl.zeros([ROWS, _N], gl.float32, sums_layout(_N)))
    for step in range(first_step, first_step + F.num_steps):
        stage = await_full(stages.ring, step)
        rows = stages.rows.index(stage).slice(HALF * ROWS, ROWS)
        weights = stages.weights.index(stage).reshape([_N, _K]).permute([1, 0])
        total = warpgroup_mma(rows, weights, total, is_async=True)
        total = warpgroup_mma_init(warpgroup_mma_wait(1, [total]))
        if step > first_step:
            release(stages.ring, step - 1)
    sums = warpgroup_mma_wait(0, [total])
    release(stages.ring, first_step + F.num_steps - 1)
    return sums


@gluon.jit
def _with_bias(sums, bias, expert, first, OFFSET: gl.constexpr, F: gl.constexpr):
    sums = gl.convert_layout(sums, sums_layout(_PART), assert_trivial=True)
    if bias.ptr is not None:
        column = gl.minimum(first + gl.arange(0, _PART, gl.SliceLayout(0, sums_layout(_PART))), F.width - 1)
        sums += gl.load(bias.ptr + expert.to(gl.int64) * bias.strides[0] + OFFSET + column).to(gl.float32)[None, :]
    return sums


@gluon.jit
def _store(result, buffer, out, out_blocks, expert, start, end, first, F: gl.constexpr):
    """Through shared memory. The copy engine can't stop at an expert's last row, so the threads store such a part."""
    rounded = result.to(buffer.dtype)
    if out_blocks is not None:
        tma.store_wait(0)
    sync_warps()
    buffer.store(rounded)
    if out_blocks is None:
        _store_rows(buffer, out, expert, start, end, first, F)
    elif start + ROWS > end:
        _store_rows(buffer, out, expert, start, end, first, F)
    else:
        fence_async_shared()
        sync_warps()
        tma.async_copy_shared_to_global(out_blocks, [start, first], buffer)


@gluon.jit
def _store_rows(buffer, out, expert, start, end, first, F: gl.constexpr):
    row = start + gl.arange(0, ROWS, gl.SliceLayout(1, COPY_LAYOUT))
    column = first + gl.arange(0, _PART, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
    sync_warps()
    mask = (row < end)[:, None] & (column < F.width)
    gl.store(row_ptrs(out, expert, row)[:, None] + column, buffer.load(COPY_LAYOUT), mask)
