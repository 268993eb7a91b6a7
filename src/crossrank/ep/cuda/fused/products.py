"""An expert's two products, of which the first reads its rows from their sources and the second writes to them."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from crossrank.ep.cuda.context import int32s
from crossrank.ep.cuda.fused.arrange import Tables
from crossrank.kernels.cuda import add_bias, gated
from crossrank.numerics.cuda import dot, narrow
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import admit_next, await_previous, elements, pointer, words_at
from crossrank.toolchain.cuda.jit import Constants, device_function


@dataclass(frozen=True, repr=False)
class Product(Constants):
    dtype: Any
    n: int  # columns of the result
    k: int
    block_m: int
    block_n: int
    block_k: int
    gating: tuple[float, ...] | None  # None in the second product
    biased: bool

    @property
    def halves(self) -> int:
        return 1 if self.gating is None else 2

    @property
    def num_blocks(self) -> int:
        return -(-self.n // self.block_n)


@triton.jit
def product_kernel(link, signature, tables, weight, bias, F: tl.constexpr):
    tables, heap_ptr = Tables(*tables), pointer(link[0], F.dtype)
    inner_ptr = pointer(tables.inner, F.dtype)
    admit_next()
    await_previous()
    num_tiles = tl.load(int32s(tables.num_tiles))
    num_tiles = tl.where(signals.attach(link, signature).alive, num_tiles, 0)  # a failure leaves the tables unfinished
    for job in range(tl.program_id(0), num_tiles * F.num_blocks, tl.num_programs(0)):
        tile, block = job // F.num_blocks, job % F.num_blocks
        expert = tl.load(int32s(tables.tiles) + 2 * tile).to(tl.int64)
        exists = tl.arange(0, F.block_m) < tl.load(int32s(tables.tiles) + 2 * tile + 1)
        rows = tl.cast(tile, tl.int64) * F.block_m + tl.arange(0, F.block_m)
        if F.halves == 2:
            src_ptrs, dst_ptrs = heap_ptr + tl.load(words_at(tables.tokens) + rows) * 8, inner_ptr + rows * F.n
        else:
            src_ptrs, dst_ptrs = inner_ptr + rows * F.k, heap_ptr + tl.load(words_at(tables.terms) + rows) * 8
        result = _multiply(src_ptrs, exists, weight, bias, expert, block * F.block_n, F)
        columns = block * F.block_n + tl.arange(0, F.block_n)[None, :]
        inside = (columns < F.n) | (F.n % F.block_n == 0)
        tl.store(dst_ptrs[:, None] + columns, narrow(result, F.dtype), exists[:, None] & inside)


@device_function
def _multiply(src_ptrs, exists, weight, bias, expert, first, F: tl.constexpr):
    """With gating a weight tile is gate rows and then their up rows, so that one product serves both."""
    M: tl.constexpr = F.block_m
    N: tl.constexpr = F.block_n
    HALVES: tl.constexpr = F.halves
    lane, k = tl.arange(0, HALVES * N)[None, :], tl.arange(0, F.block_k)
    in_weight = (first + lane % N < F.n) | (F.n % N == 0)
    weight_rows = expert * (HALVES * F.n) + (first + lane % N + lane // N * F.n)
    weight_ptrs, row_ptrs = pointer(weight, F.dtype) + weight_rows * F.k + k[:, None], src_ptrs[:, None] + k[None, :]
    total = tl.full((M, HALVES * N), 0.0, tl.float32)
    for depth in range(0, F.k, F.block_k):
        inside = (depth + k < F.k) | (F.k % F.block_k == 0)
        rows = tl.load(row_ptrs + depth, exists[:, None] & inside[None, :], 0.0)
        total = dot(rows, tl.load(weight_ptrs + depth, in_weight & inside[:, None], 0.0), total)
    if F.biased:
        total = add_bias(total, tl.load(elements(bias, F.dtype, False) + weight_rows, in_weight, 0.0))
    if HALVES == 2:
        gate, up = tl.split(tl.permute(tl.reshape(total, (M, 2, N)), (0, 2, 1)))
        total = gated(gate, up, tl.constexpr(F.gating))
    return total
