"""A program holds a few whole rows of the weight in registers, and loads them while the kernels ahead still run.

L2 is little faster than Hopper's memory, so a weight that is only prefetched still takes most of its time to read.
In the invariant form the rows go through the matrix units in order, and there they are only prefetched.
"""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import add_bias, await_inputs, early_start, prefetch_rows
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.kernels.dense.cuda import matrix_products, tiles
from crossrank.kernels.projection import AddedNorm
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Constants, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_UPCOMING_BYTES = 6 << 20
_PIECE_BYTES = 4096
_NUM_FETCHERS = 128


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    height: int
    depth: int
    rows: int  # in a program
    block: int  # the depth, padded
    step: int  # of the depth in the invariant form, else 0
    prefetching: int  # the first programs of the invariant form, which ask for their rows early
    pieces: int  # of the upcoming weight, for each further program
    piece: int  # in elements


def project(
    x: Tensor, weight: Tensor, bias: Tensor | None, norm: AddedNorm, upcoming: Tensor | None, invariant: bool,
    out: Tensor,
) -> None:  # fmt: skip
    (height, depth), limits = weight.shape, limits_of(x.device)
    block = next_power_of_2(max(depth, 64))
    if invariant:
        tile = tiles.in_order(1, height, x.itemsize, limits)
    else:
        tile = tiles.for_whole_rows(height, block, x.itemsize, limits)
    num_programs = cdiv(height, tile.n)
    # Further programs ask for pieces from all over the upcoming weight, whose product then reads L2 and memory at once.
    pieces = piece = spacing = 0
    if upcoming is not None and upcoming.is_contiguous():
        piece, count = _PIECE_BYTES // upcoming.itemsize, upcoming.nbytes // _PIECE_BYTES
        pieces = min(min(count, _UPCOMING_BYTES // _PIECE_BYTES) // _NUM_FETCHERS, 32 * tile.num_warps)
        spacing = count // max(pieces * _NUM_FETCHERS, 1) * piece
    form = _Form(
        height, depth, tile.n, block, min(tile.k, block) if invariant else 0,
        tiles.PREFETCHED_IN_ORDER // (tile.n * depth * x.itemsize) if invariant else 0, pieces, piece,
    )  # fmt: skip
    copies = x.new_empty(num_programs, block) if invariant else None
    _project[(num_programs + (_NUM_FETCHERS if pieces else 0),)](
        x, weight, weight.stride(0), bias, out, norm, copies, upcoming if pieces else None, spacing, form,
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=not invariant, **early_start(x),
    )  # fmt: skip


@triton.jit
def _project(
    x_ptr, weight_ptr, weight_stride, bias_ptr, out_ptr, norm, copies_ptr, upcoming_ptr, spacing, F: tl.constexpr
):
    program = tl.program_id(0).to(tl.int64)
    if upcoming_ptr is not None:
        fetcher = program - (F.height + F.rows - 1) // F.rows
        if fetcher >= 0:
            await_inputs()  # until then the memory is busy
            prefetch_rows(upcoming_ptr + fetcher * F.pieces * spacing, spacing, F.pieces, F.piece)
            return
    first, k = program * F.rows, tl.arange(0, F.block)[None, :]
    n = first + tl.arange(0, F.rows)
    live, inside = (n < F.height) | (F.height % F.rows == 0), (k < F.depth) | (F.depth == F.block)
    row_ptrs = weight_ptr + n * weight_stride
    if F.step == 0:
        rows = tl.load(row_ptrs[:, None] + k, live[:, None] & inside, 0.0, eviction_policy="evict_first")
    elif program < F.prefetching:
        prefetch_rows(weight_ptr + first * weight_stride, weight_stride, tl.minimum(F.height - first, F.rows), F.depth)
    factor = tl.load(norm.weight + k, inside, 0.0)
    await_inputs()

    x = _add_and_norm(x_ptr, norm, factor, k, inside, F)
    if F.step == 0:
        total = tl.sum(widen(rows) * widen(x), 1)
    else:
        x_ptr = copies_ptr + program * F.block  # the pipelined loop reads its operands from memory
        tl.store(x_ptr + k, x)
        tl.debug_barrier()
        token = tl.arange(0, 16)
        sums = matrix_products(x_ptr + 0 * token, token == 0, row_ptrs, live, F.depth, F.step)
        total = tl.sum(tl.where(token[:, None] == 0, sums, 0.0), 0)
    if bias_ptr is not None:
        total = add_bias(total, tl.load(bias_ptr + n, live))
    tl.store(out_ptr + n, narrow(total, out_ptr.dtype.element_ty), live)


@device_function
def _add_and_norm(x_ptr, norm, factor, k, inside, F: tl.constexpr):
    DTYPE: tl.constexpr = x_ptr.dtype.element_ty
    total = narrow(widen(tl.load(x_ptr + k, inside, 0.0)) + widen(tl.load(norm.residual + k, inside, 0.0)), DTYPE)
    x = widen(total)
    squares = tl.sum(x * x, 1, keep_dims=True) if F.step == 0 else pairwise_sum(x * x)
    normed = narrow(x * tl.rsqrt(squares * (1.0 / F.depth) + norm.eps) * (widen(factor) + norm.offset), DTYPE)
    tl.store(norm.total + k, total, inside & (tl.program_id(0) == 0))
    tl.store(norm.normed + k, normed, inside & (tl.program_id(0) == 0))
    return normed
