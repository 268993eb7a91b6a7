"""Triton dense layers: multiply-adds for one or two tokens, then cuBLAS, or matrix tiles where that doesn't suit."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import add_bias, await_inputs, launch_options, prefetch_rows
from crossrank.kernels.dense.cuda import library, tiles
from crossrank.kernels.weight.cuda import dense as quantized
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def linear(x: Tensor, weight: Tensor | Storage, bias: Tensor | None, invariant: bool, out: Tensor) -> None:
    if isinstance(weight, Storage):
        return quantized.linear(x, weight, bias, invariant, out)
    (num_tokens, depth), width = x.shape, weight.shape[0]
    suits_library = not invariant and out.dtype == x.dtype and tiles.suits_library(num_tokens, width, x.itemsize)
    if not invariant and tiles.suits_vectors(num_tokens, width, depth):
        tile = tiles.for_vectors(num_tokens, depth)
    elif suits_library and library.can_reach(x, weight, out):
        return library.multiply(x, weight.T, out, bias)
    else:
        choose = tiles.in_order if invariant else tiles.for_matrices
        tile = choose(num_tokens, width, x.itemsize, limits_of(x.device))
        tile = tile._replace(k=min(tile.k, next_power_of_2(max(depth, 64))))
    num_prefetching = tiles.PREFETCHED_BYTES // max(tile.n * depth * x.itemsize, 1) if num_tokens <= 2 else 0
    _linear[(cdiv(width, tile.n) * cdiv(num_tokens, tile.m),)](
        x, weight, bias, out, x.stride(0), weight.stride(0), out.stride(0), num_tokens, num_prefetching,
        N=width, K=depth, BLOCK_M=tile.m, BLOCK_N=tile.n, BLOCK_K=tile.k,
        num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(x),
    )  # fmt: skip


@device_function
def vector_products(x_ptrs, x_live, row_ptrs, row_live, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """The products [m, n] of the vectors at x_ptrs [m] with those at row_ptrs [n], without the matrix units."""
    total = tl.full((x_ptrs.shape[0], row_ptrs.shape[0]), 0.0, tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, None, :]
        inside = (k < K) | (K % BLOCK_K == 0)
        rows = tl.load(
            row_ptrs[None, :, None] + k, row_live[None, :, None] & inside, 0.0, eviction_policy="evict_first"
        )
        x = tl.load(x_ptrs[:, None, None] + k, x_live[:, None, None] & inside, 0.0)
        total += tl.sum(widen(rows) * widen(x), 2)
    return total


@device_function
def matrix_products(x_ptrs, x_live, row_ptrs, row_live, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """The same on the matrix units, which add along K in order."""
    total = tl.full((x_ptrs.shape[0], row_ptrs.shape[0]), 0.0, tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        inside = (k < K) | (K % BLOCK_K == 0)
        x = tl.load(x_ptrs[:, None] + k[None, :], x_live[:, None] & inside[None, :], 0.0)
        total = dot(x, tl.load(row_ptrs[None, :] + k[:, None], row_live[None, :] & inside[:, None], 0.0), total)
    return total


@triton.jit(do_not_specialize=["num_tokens", "num_prefetching"])
def _linear(
    x_ptr, weight_ptr, bias_ptr, out_ptr, x_stride, weight_stride, out_stride, num_tokens, num_prefetching,
    N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Up to 8 neighbouring programs take different tokens and the same weight rows, which are then read once.
    GROUP: tl.constexpr = 8 * ((N + BLOCK_N - 1) // BLOCK_N)
    first_block, place = tl.program_id(0) // GROUP * 8, tl.program_id(0) % GROUP
    num_blocks = 1 if BLOCK_M == 1 else tl.minimum((num_tokens + BLOCK_M - 1) // BLOCK_M - first_block, 8)
    token = (first_block + place % num_blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    first = (place // num_blocks).to(tl.int64) * BLOCK_N
    n = first + tl.arange(0, BLOCK_N)
    x_live, row_live = token < num_tokens, (n < N) | (N % BLOCK_N == 0)
    if tl.program_id(0) < num_prefetching:
        prefetch_rows(weight_ptr + first * weight_stride, weight_stride, tl.minimum(N - first, BLOCK_N), K)
    await_inputs()
    if BLOCK_M < 16:
        total = vector_products(x_ptr + token * x_stride, x_live, weight_ptr + n * weight_stride, row_live, K, BLOCK_K)
    else:
        total = matrix_products(x_ptr + token * x_stride, x_live, weight_ptr + n * weight_stride, row_live, K, BLOCK_K)
    if bias_ptr is not None:
        total = add_bias(total, tl.load(bias_ptr + n, row_live)[None, :])
    out_ptrs = out_ptr + token[:, None] * out_stride + n[None, :]
    tl.store(out_ptrs, narrow(total, out_ptr.dtype.element_ty), x_live[:, None] & row_live[None, :])
