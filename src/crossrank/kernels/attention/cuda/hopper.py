"""Prefill attention on Hopper. A tile's rows are 128 (token, query head) pairs that share one KV head.

The loader copies keys and values row by row, so pages may have any size and the unused tail of one is never read. Each
multiplier takes 64 rows, and computes a step's softmax while the previous step's weights multiply its values:

    matrix units    Q K[s]  |  P[s - 1] V[s - 1]  |
    other units             |  P[s] = softmax     |  rescale the sums

Steps go from the last places to the first, so that the masked ones come first. The invariant form goes forwards, and
rounds as `softmax` does.
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

from crossrank.kernels.attention.cuda.roles import (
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
from crossrank.kernels.attention.cuda.softmax import LOG2_E, Form, Outputs, as_cache, fold, normalise, store_lse
from crossrank.kernels.attention.cuda.splits import begins_a_later_split
from crossrank.kernels.cuda import await_inputs, early_start
from crossrank.kernels.cuda.pairwise import sum_in_pairs
from crossrank.kernels.sequences.cuda import find_tile, max_tiles
from crossrank.toolchain.cuda.bounded_waits import bounded_jit
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.gluon_private import (
    async_copy,
    async_load,
    fence_async_shared,
    gl,
    gluon,
    sync_warps,
    warpgroup_mma,
    warpgroup_mma_wait,
)

# In a step, by the size of a head and invariance, which needs decode's places and registers for a second set of sums.
PLACES = {(128, False): 128, (256, False): 64, (128, True): 64}
_RING_ELEMENTS = gl.constexpr(32 << 10)
_M = gl.constexpr(128)


class _Stages(NamedTuple):
    ring: Any
    tiles: Any


class _Rows(NamedTuple):
    """A tile's queries."""

    start: Any  # the sequence's first token in the batch
    first: Any  # row within the sequence
    limit: Any  # the sequence's number of rows
    kv_head: Any
    context: Any  # places before the sequence's first new token


class _Places(NamedTuple):
    """What a tile attends to."""

    table_ptr: Any
    num_pages: Any
    end: Any  # within the table
    in_table: Any  # false if `end` was cut for that
    num_steps: Any  # at least 1


def paged_prefill(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, starts: Tensor, scale: float,
    outputs: Outputs, invariant: bool,
) -> None:  # fmt: skip
    """For aligned 2-byte heads of a size in PLACES, and a positive scale."""
    (num_tokens, num_heads, size), (num_pages, page_size, num_kv_heads, _) = q.shape, k_cache.shape
    group, places = num_heads // num_kv_heads, PLACES[size, invariant]
    form = Form(num_kv_heads, group, size, page_size, _M.value, places, size, 0, invariant)
    _prefill_by_roles[(max_tiles(num_tokens * group, len(lengths), _M.value) * num_kv_heads,)](
        Strided.of(q), as_cache(k_cache), as_cache(v_cache), page_table, lengths, starts, outputs, num_tokens,
        len(lengths), page_table.shape[1], num_pages, scale * LOG2_E, form,
        num_warps=WARPS.value, enable_fp_fusion=not invariant, **early_start(q),
    )  # fmt: skip


@bounded_jit(
    do_not_specialize=["table_ptr", "lengths_ptr", "starts_ptr", "num_tokens", "num_sequences", "width", "num_pages"]
)
def _prefill_by_roles(
    queries, k_cache, v_cache, table_ptr, lengths_ptr, starts_ptr, outputs, num_tokens, num_sequences, width, num_pages,
    scale, F: gl.constexpr,
):  # fmt: skip
    DTYPE: gl.constexpr = queries.ptr.dtype.element_ty
    buffers = gl.allocate_shared_memory(DTYPE, [2, ROWS, F.size], tile_layout(2))
    keys, values = _new_stages(DTYPE, F), _new_stages(DTYPE, F)
    await_inputs()
    # Late tokens see the most, so their tiles go first.
    program = gl.num_programs(0) - 1 - gl.program_id(0)
    sequence, start, count, first = find_tile(program // F.kv_heads, starts_ptr, num_sequences, num_tokens, F.group, _M)
    if first < count * F.group:
        length = gl.load(lengths_ptr + sequence)
        wanted = gl.minimum(length - count + (first + _M - 1) // F.group + 1, length)
        end = gl.maximum(gl.minimum(wanted, width.to(gl.int64) * F.page), 0).to(gl.int32)
        kv_head, num_steps = program % F.kv_heads, gl.maximum(end - 1, 0) // F.block_n + 1
        rows = _Rows(start, first.to(gl.int32), (count * F.group).to(gl.int32), kv_head, (length - count).to(gl.int32))
        places = _Places(table_ptr + sequence * width, num_pages, end, wanted <= end, num_steps)
        gl.warp_specialize(
            [
                (_multiplier, (keys, values, buffers, queries, outputs, rows, places, scale, 0, F)),
                (_multiplier, (keys, values, buffers, queries, outputs, rows, places, scale, 1, F)),
                (_loader, (keys, values, k_cache, v_cache, kv_head, places, F)),
            ],
            [WARPS, WARPS],
            [224, 56],  # registers
        )


@gluon.jit
def _new_stages(DTYPE: gl.constexpr, F: gl.constexpr):
    STAGES: gl.constexpr = _RING_ELEMENTS // (F.block_n * F.size)
    return _Stages(new_ring(STAGES), gl.allocate_shared_memory(DTYPE, [STAGES, F.block_n, F.size], tile_layout(2)))


@gluon.jit
def _first_place(places, step, F: gl.constexpr):
    return (step if F.invariant else places.num_steps - 1 - step) * F.block_n


@gluon.jit
def _loader(keys, values, k_cache, v_cache, kv_head, places, F: gl.constexpr):
    """In the order in which the multipliers wait: keys are a step ahead of values."""
    _load_step(keys, k_cache, kv_head, places, 0, F)
    for step in range(1, places.num_steps):
        _load_step(keys, k_cache, kv_head, places, step, F)
        _load_step(values, v_cache, kv_head, places, step - 1, F)
    _load_step(values, v_cache, kv_head, places, places.num_steps - 1, F)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_step(stages, cache, kv_head, places, step, F: gl.constexpr):
    """Places past the end, or on no page of the cache, become zeros."""
    first = _first_place(places, step, F)
    place = (first + gl.arange(0, F.block_n, gl.SliceLayout(1, COPY_LAYOUT))).to(gl.uint32)
    pages = gl.load(places.table_ptr + place // F.page, place < places.end, -1).to(gl.uint32)
    offsets = pages.to(gl.int64) * cache.strides[0] + (place % F.page).to(gl.int64) * cache.strides[1]
    dims = gl.arange(0, F.size, gl.SliceLayout(0, COPY_LAYOUT))
    ptrs = (cache.ptr + kv_head.to(gl.int64) * cache.strides[2] + offsets)[:, None] + dims[None, :]
    stage = await_empty(stages.ring, step)
    async_load(stages.tiles.index(stage), ptrs, (pages < places.num_pages)[:, None])
    async_copy.mbarrier_arrive(stages.ring.full.index(stage), increment_count=False)


@gluon.jit
def _multiplier(keys, values, buffers, queries, outputs, rows, places, scale, HALF: gl.constexpr, F: gl.constexpr):
    SCORES: gl.constexpr = sums_layout(F.block_n)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    q = buffers.index(HALF)
    _start_copy(q, queries, rows, HALF, F)
    valid = _pages_are_valid(places, F)
    visible = gl.minimum(
        rows.context + (rows.first + HALF * ROWS + gl.arange(0, ROWS, BY_ROW)) // F.group + 1, places.end
    )
    seen_by_all = gl.minimum(rows.context + (rows.first + HALF * ROWS) // F.group + 1, places.end)
    num_whole = gl.maximum(seen_by_all, 0) // F.block_n
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()

    await_full(keys.ring, 0)
    scores = warpgroup_mma_wait(0, [_start_scores(q, keys, 0, F)])
    release(keys.ring, 0)
    peak, total = gl.full([ROWS], -3e38, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
    weights, peak, total, _decay = _softmax(_masked(scores, visible, places, 0, F), peak, total, scale, F)
    no_sums = gl.full([ROWS, F.size], 0.0, gl.float32, sums_layout(F.size))
    state = no_sums, _as_operand(weights, q.dtype, F), peak, total  # type: tuple
    _await_next_keys(keys, places, 0)
    if F.invariant:
        no_total = _by_row_of(gl.zeros_like(total), no_sums)
        state += ((no_sums, no_total - 3e38, no_total),)
    turn = gl.maximum(num_whole if F.invariant else places.num_steps - num_whole, 1)
    for step in range(1, turn):
        state = _step(state, q, keys, values, None if F.invariant else visible, places, step, scale, F)
    for step in range(turn, places.num_steps):
        state = _step(state, q, keys, values, visible if F.invariant else None, places, step, scale, F)
    acc, operand, peak, total = state[:4]

    if outputs.gate.ptr is not None:
        _start_copy(q, outputs.gate, rows, HALF, F)
    v = values.tiles.index(await_full(values.ring, places.num_steps - 1))
    acc, operand = warpgroup_mma_wait(0, [warpgroup_mma(operand, v, acc, is_async=True), operand])
    peak, total = _by_row_of(peak, acc), _by_row_of(total, acc)
    if F.invariant:
        acc, peak, total = fold(state[4], (acc, peak, total))
    _store(acc, peak, gl.where(valid, total, float("nan")), q, outputs, rows, HALF, F)


@gluon.jit
def _step(state, q, keys, values, visible, places, step, scale, F: gl.constexpr):
    """An invariant state ends with the fold of the splits before the current one."""
    acc, operand, peak, total = state[:4]
    scores = _start_scores(q, keys, step, F)
    acc = warpgroup_mma(operand, values.tiles.index(await_full(values.ring, step - 1)), acc, is_async=True)
    scores = warpgroup_mma_wait(1, [scores])
    release(keys.ring, step)
    if visible is not None:
        scores = _masked(scores, visible, places, step, F)
    if F.invariant:
        is_new = begins_a_later_split(step * F.block_n)
        peak, total = gl.where(is_new, -3e38, peak), gl.where(is_new, 0.0, total)
    weights, peak, total, decay = _softmax(scores, peak, total, scale, F)
    _await_next_keys(keys, places, step)  # a branch, without which ptxas moves the next wait ahead of the softmax
    # The product reads the operand's registers until here.
    acc, operand, weights = warpgroup_mma_wait(0, [acc, operand, weights])
    release(values.ring, step - 1)
    operand = _as_operand(weights, q.dtype, F)
    rest = ()  # type: tuple
    if F.invariant:
        folded = state[4]
        if is_new:
            folded = fold(folded, (acc, _by_row_of(state[2], acc), _by_row_of(state[3], acc)))
            acc = gl.zeros_like(acc)
        rest = (folded,)
    return (acc * _by_row_of(decay, acc)[:, None], operand, peak, total) + rest


@gluon.jit
def _await_next_keys(keys, places, step):
    """After the last step this finds that step's keys again, since nothing replaces them."""
    await_full(keys.ring, gl.minimum(step + 1, places.num_steps - 1))


@gluon.jit
def _start_scores(q, keys, step, F: gl.constexpr):
    k = keys.tiles.index(step % keys.tiles.shape[0]).permute([1, 0])
    unused = gl.full([ROWS, F.block_n], 0.0, gl.float32, sums_layout(F.block_n))
    return warpgroup_mma(q, k, unused, use_acc=False, is_async=True)


@gluon.jit
def _masked(scores, visible, places, step, F: gl.constexpr):
    ahead = visible - _first_place(places, step, F)
    column = gl.arange(0, F.block_n, gl.SliceLayout(0, scores.type.layout))
    return gl.where(column[None, :] < ahead[:, None], scores, -float("inf"))


@gluon.jit
def _softmax(scores, peak, total, scale, F: gl.constexpr):
    """Rounding keeps the order of scaled scores, so their peak is the scaled peak."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    weights, decay = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
    if F.invariant:
        total = gl.fma(total, decay, gl.convert_layout(sum_in_pairs(weights), total.type.layout, assert_trivial=True))
    else:
        total = total * decay + gl.sum(weights, 1)
    return weights, new_peak, total, decay


@gluon.jit
def _as_operand(weights, DTYPE: gl.constexpr, F: gl.constexpr):
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, sums_layout(F.size), 2), assert_trivial=True)


@gluon.jit
def _by_row_of(vector, tile):
    return gl.convert_layout(vector, gl.SliceLayout(1, tile.type.layout), assert_trivial=True)


@gluon.jit
def _pages_are_valid(places, F: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [WARPS], [0])
    num_entries, highest = gl.cdiv(places.end, F.page), gl.zeros([4 * THREADS], gl.uint32, LAYOUT)
    for first in range(0, num_entries, 4 * THREADS):
        entry = first + gl.arange(0, 4 * THREADS, LAYOUT)
        highest = gl.maximum(highest, gl.load(places.table_ptr + entry, entry < num_entries, 0).to(gl.uint32))
    return places.in_table & ((places.end == 0) | (gl.max(highest, 0) < places.num_pages))


@gluon.jit
def _tokens_and_heads(rows, HALF: gl.constexpr, LAYOUT: gl.constexpr, F: gl.constexpr):
    """And which of a multiplier's rows exist."""
    row = rows.first + HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows.start + row // F.group, (rows.kv_head * F.group + row % F.group).to(gl.int64), row < rows.limit


@gluon.jit
def _head_ptrs(tensor, rows, HALF: gl.constexpr, F: gl.constexpr):
    tokens, heads, exists = _tokens_and_heads(rows, HALF, COPY_LAYOUT, F)
    dims = gl.arange(0, F.size, gl.SliceLayout(0, COPY_LAYOUT))[None, :]
    return (tensor.ptr + tokens * tensor.strides[0] + heads * tensor.strides[1])[:, None] + dims, exists[:, None]


@gluon.jit
def _start_copy(buffer, tensor, rows, HALF: gl.constexpr, F: gl.constexpr):
    ptrs, mask = _head_ptrs(tensor, rows, HALF, F)
    async_load(buffer, ptrs, mask)
    async_copy.commit_group()


@gluon.jit
def _sigmoid(x):
    """A division takes three times the instructions, and differs only below 2^-126."""
    divisor = 1.0 + gl.exp2(x * -1.4426950408889634)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _store(acc, peak, total, buffer, outputs, rows, HALF: gl.constexpr, F: gl.constexpr):
    """The gate arrives, and the result leaves, through the buffer that held the queries."""
    tokens, heads, exists = _tokens_and_heads(rows, HALF, sums_layout(F.size), F)
    result, peak, total = normalise(acc, peak, total, heads, exists, outputs.sinks)
    store_lse(peak, total, tokens, heads, exists, outputs.lse)
    if outputs.gate.ptr is not None:
        async_copy.wait_group(0)
        sync_warps()
        gate = buffer.load(acc.type.layout).to(gl.float32)
        result *= tl.sigmoid(gate) if F.invariant else _sigmoid(gate)
    sync_warps()
    buffer.store(result.to(buffer.dtype))
    sync_warps()
    ptrs, mask = _head_ptrs(outputs.out, rows, HALF, F)
    gl.store(ptrs, buffer.load(COPY_LAYOUT), mask)
