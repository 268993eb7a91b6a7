"""A program holds a few whole rows of the weight, and loads them while the kernels ahead still run.

L2 is little faster than Hopper's memory, so a weight that is only prefetched still takes most of its time to read.
The rows wait in registers, or in the invariant form in shared memory, from where the matrix units take them in order.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import add_bias, await_inputs, early_start, prefetch_rows
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.kernels.dense.cuda import tiles
from crossrank.kernels.projection import AddedNorm
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Constants, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_UPCOMING_BYTES = 6 << 20
_PIECE_BYTES = 4096
_NUM_FETCHERS = 128
_STEPS = tl.constexpr(8)  # of the invariant form: as many as the matrix units' narrowest operand has columns


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    height: int
    depth: int
    rows: int  # in a program
    block: int  # the depth, padded
    step: int  # of the depth
    invariant: bool
    pieces: int  # of the upcoming weight, for each further program
    piece: int  # in elements


def fits_in_order(weight: Tensor) -> bool:
    """Whether all programs can hold their rows at once. Those of a second wave would load and add in turn."""
    (height, depth), limits = weight.shape, limits_of(weight.device)
    tile = tiles.for_whole_rows_in_order(_padded(depth))
    num_bytes = (tile.n + 2) * tile.k * weight.itemsize  # with the token, and room for its norm
    return weight.itemsize == 2 and cdiv(height, tile.n) <= limits.shared_memory // num_bytes * limits.multiprocessors


def _padded(depth: int) -> int:
    return next_power_of_2(max(depth, 128))


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: AddedNorm | None, upcoming: Tensor | None, invariant: bool,
    out: Tensor,
) -> None:  # fmt: skip
    (height, depth), limits = weight.shape, limits_of(x.device)
    block = _padded(depth)
    tile = (
        tiles.for_whole_rows_in_order(block) if invariant else tiles.for_whole_rows(height, block, x.itemsize, limits)
    )
    num_programs = cdiv(height, tile.n)
    # Further programs ask for pieces from all over the upcoming weight, whose product then reads L2 and memory at once.
    pieces = piece = spacing = 0
    if upcoming is not None and upcoming.is_contiguous():
        piece, count = _PIECE_BYTES // upcoming.itemsize, upcoming.nbytes // _PIECE_BYTES
        pieces = min(min(count, _UPCOMING_BYTES // _PIECE_BYTES) // _NUM_FETCHERS, 32 * tile.num_warps)
        spacing = count // max(pieces * _NUM_FETCHERS, 1) * piece
    _project[(num_programs + (_NUM_FETCHERS if pieces else 0),)](
        x, weight, weight.stride(0), bias, out, norm, upcoming if pieces else None, spacing,
        _Form(height, depth, tile.n, block, block // _STEPS.value if invariant else block, invariant, pieces, piece),
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=not invariant, **early_start(x),
    )  # fmt: skip


@triton.jit
def _project(x_ptr, weight_ptr, weight_stride, bias_ptr, out_ptr, norm, upcoming_ptr, spacing, F: tl.constexpr):
    program = tl.program_id(0).to(tl.int64)
    if upcoming_ptr is not None:
        fetcher = program - (F.height + F.rows - 1) // F.rows
        if fetcher >= 0:
            await_inputs()  # until then the memory is busy
            prefetch_rows(upcoming_ptr + fetcher * F.pieces * spacing, spacing, F.pieces, F.piece)
            return
    n, k = program * F.rows + tl.arange(0, F.rows), tl.arange(0, F.block)[None, :]
    live, inside = (n < F.height) | (F.height % F.rows == 0), (k < F.depth) | (F.depth == F.block)
    steps = _load_steps(weight_ptr + n * weight_stride, live, F.depth, F.step)
    if norm is not None:
        factor = tl.load(norm.weight + k, inside, 0.0)
    await_inputs()

    x = tl.load(x_ptr + k, inside, 0.0)
    if norm is not None:
        x = _add_and_norm(x, norm, factor, k, inside, F)
    if F.invariant:
        total = _products_in_order(steps, x)
    else:
        total = tl.sum(widen(steps[0]) * widen(x), 1)
    if bias_ptr is not None:
        total = add_bias(total, tl.load(bias_ptr + n, live))
    tl.store(out_ptr + n, narrow(total, out_ptr.dtype.element_ty), live)


@device_function
def _load_steps(row_ptrs, live, DEPTH: tl.constexpr, STEP: tl.constexpr):
    steps = ()  # type: tuple
    for start in tl.static_range(0, DEPTH, STEP):
        k = start + tl.arange(0, STEP)[None, :]
        mask = live[:, None] & ((k < DEPTH) | (DEPTH % STEP == 0))
        steps += (tl.load(row_ptrs[:, None] + k, mask, 0.0, eviction_policy="evict_first"),)
    return steps


@device_function
def _products_in_order(steps, x):
    """The token lies in columns, one for each step, and the sums move on from column to column.

    As a single column it would be held eight times over, in more registers than there are.
    """
    ROWS: tl.constexpr = steps[0].shape[0]
    columns, column = tl.reshape(x, (_STEPS, steps[0].shape[1])).T, tl.arange(0, _STEPS)[None, :]
    total = tl.full((ROWS,), 0.0, tl.float32)
    for step in tl.static_range(len(steps)):
        sums = dot(steps[step], columns, tl.broadcast_to(total[:, None], (ROWS, _STEPS)))
        total = tl.sum(tl.where(column == step, sums, 0.0), 1)
    return total


@device_function
def _add_and_norm(x, norm, factor, k, inside, F: tl.constexpr):
    DTYPE: tl.constexpr = x.dtype
    total = narrow(widen(x) + widen(tl.load(norm.residual + k, inside, 0.0)), DTYPE)
    x = widen(total)
    # Triton would repeat a sum that isn't a scalar in the layout of the matrix units.
    squares = tl.sum(pairwise_sum(x * x)) if F.invariant else tl.sum(x * x, 1, keep_dims=True)
    normed = narrow(x * tl.rsqrt(squares * (1.0 / F.depth) + norm.eps) * (widen(factor) + norm.offset), DTYPE)
    tl.store(norm.total + k, total, inside & (tl.program_id(0) == 0))
    tl.store(norm.normed + k, normed, inside & (tl.program_id(0) == 0))
    return normed
