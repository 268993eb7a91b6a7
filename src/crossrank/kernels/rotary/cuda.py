"""A program takes one token's block of query heads, or of key heads, or both."""

from dataclasses import dataclass

import triton
import triton.language as tl

from crossrank.kernels.cache.cuda import location_rows
from crossrank.kernels.cuda import await_inputs, early_start, prefetch_rows
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Constants, Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    heads: int
    kv_heads: int
    half: int  # pairs that a head rotates
    neox: bool
    block_q: int
    block_k: int
    block_half: int
    size: int = 0  # of a head; these three are for `rotary_and_cache` alone
    block_d: int = 0
    page: int = 0


def rotary_embedding(positions, q, k, cos_sin, neox):
    half = cos_sin.shape[1] // 2
    block_half = next_power_of_2(half)
    block_q, block_k = (_head_block(x, 2 * block_half, 2048) for x in (q, k))
    num_blocks = max(cdiv(q.shape[1], block_q), cdiv(k.shape[1], block_k))
    _rotary[(len(q), num_blocks)](
        positions, Strided.of(q), Strided.of(k), cos_sin, cos_sin.stride(0), len(cos_sin),
        _Form(q.shape[1], k.shape[1], half, neox, block_q, block_k, block_half),
        num_warps=max(1, block_q * block_half // 512), enable_fp_fusion=False, **early_start(q),
    )  # fmt: skip


def rotary_and_cache(positions, q, k, v, cos_sin, k_cache, v_cache, locations, q_weight, k_weight, eps, offset, neox):
    num_tokens, num_heads, size = q.shape
    num_pages, page_size, num_kv_heads, _ = k_cache.shape
    half = cos_sin.shape[1] // 2
    block_d, block_half = next_power_of_2(size), next_power_of_2(half)
    block_q, block_k = (_head_block(x, block_d, 1024) for x in (q, k))
    _rotary_and_cache[(num_tokens, cdiv(num_heads, block_q) + cdiv(num_kv_heads, block_k))](
        positions, Strided.of(q), Strided.of(k), Strided.of(v), cos_sin, cos_sin.stride(0), len(cos_sin),
        Strided.of(k_cache), Strided.of(v_cache), locations, num_pages * page_size, q_weight, k_weight, eps, offset,
        _Form(num_heads, num_kv_heads, half, neox, block_q, block_k, block_half, size, block_d, page_size),
        num_warps=1, enable_fp_fusion=False, **early_start(q),
    )  # fmt: skip


def _head_block(x, width, limit):
    return min(next_power_of_2(max(1, x.shape[1])), max(1, limit // width))


@device_function
def load_angles(table_ptr, stride, num_positions, position, HALF: tl.constexpr, BLOCK: tl.constexpr):
    pairs = tl.arange(0, BLOCK)[None, :]
    known = (pairs < HALF) & (position >= 0) & (position < num_positions)
    ptrs = table_ptr + position * stride + pairs
    return widen(tl.load(ptrs, known, float("nan"))), widen(tl.load(ptrs + HALF, known, float("nan")))


@device_function
def load_pairs(rows, mask, HALF: tl.constexpr, NEOX: tl.constexpr, BLOCK: tl.constexpr):
    """The two members of each pair, from a column of pointers to heads."""
    if NEOX:
        pairs = tl.arange(0, BLOCK)[None, :]
        first = widen(tl.load(rows + pairs, mask & (pairs < HALF), 0.0))
        second = widen(tl.load(rows + HALF + pairs, mask & (pairs < HALF), 0.0))
    else:
        dims = tl.arange(0, 2 * BLOCK)[None, :]
        both = widen(tl.load(rows + dims, mask & (dims < 2 * HALF), 0.0))
        first, second = tl.split(tl.reshape(both, [rows.shape[0], BLOCK, 2]))
    return first, second


@device_function
def store_rotated(rows, mask, first, second, cos, sin, HALF: tl.constexpr, NEOX: tl.constexpr):
    dtype: tl.constexpr = rows.dtype.element_ty
    first, second = narrow(tl.fma(first, cos, second * -sin), dtype), narrow(tl.fma(second, cos, first * sin), dtype)
    if NEOX:
        pairs = tl.arange(0, first.shape[1])[None, :]
        tl.store(rows + pairs, first, mask & (pairs < HALF))
        tl.store(rows + HALF + pairs, second, mask & (pairs < HALF))
    else:
        dims = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(rows + dims, tl.interleave(first, second), mask & (dims < 2 * HALF))


@device_function
def _head_rows(x, block, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    heads = block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    return x.ptr + tl.program_id(0).to(tl.int64) * x.strides[0] + heads * x.strides[1], heads < HEADS, heads


@triton.jit(do_not_specialize=["positions_ptr", "num_positions"])
def _rotary(positions_ptr, queries, keys, table_ptr, table_stride, num_positions, F: tl.constexpr):
    q_rows, q_mask, _ = _head_rows(queries, tl.program_id(1), F.heads, F.block_q)
    k_rows, k_mask, _ = _head_rows(keys, tl.program_id(1), F.kv_heads, F.block_k)
    await_inputs()
    position = tl.load(positions_ptr + tl.program_id(0))
    q_first, q_second = load_pairs(q_rows, q_mask, F.half, F.neox, F.block_half)
    k_first, k_second = load_pairs(k_rows, k_mask, F.half, F.neox, F.block_half)
    cos, sin = load_angles(table_ptr, table_stride, num_positions, position, F.half, F.block_half)
    store_rotated(q_rows, q_mask, q_first, q_second, cos, sin, F.half, F.neox)
    store_rotated(k_rows, k_mask, k_first, k_second, cos, sin, F.half, F.neox)


@device_function
def _norm_and_rotate(src_rows, src_mask, dst_rows, dst_mask, weight_ptr, eps, offset, cos, sin, F: tl.constexpr):
    first, second = load_pairs(src_rows, src_mask, F.half, F.neox, cos.shape[1])
    dims = tl.arange(0, F.block_d)[None, :]
    whole = widen(tl.load(src_rows + dims, src_mask & (dims < F.size), 0.0))
    if weight_ptr is not None:
        weights = load_pairs(weight_ptr + tl.zeros([1, 1], tl.int32), True, F.half, F.neox, cos.shape[1])
        inverse = tl.rsqrt(pairwise_sum(whole * whole) / F.size + eps)
        first, second = first * inverse * (weights[0] + offset), second * inverse * (weights[1] + offset)
        whole = whole * inverse * (widen(tl.load(weight_ptr + dims, dims < F.size, 0.0)) + offset)
    store_rotated(dst_rows, dst_mask, first, second, cos, sin, F.half, F.neox)
    if 2 * F.half < F.size:
        tl.store(
            dst_rows + dims, narrow(whole, dst_rows.dtype.element_ty), dst_mask & (dims >= 2 * F.half) & (dims < F.size)
        )


@triton.jit(do_not_specialize=["positions_ptr", "num_positions", "locations_ptr", "num_locations"])
def _rotary_and_cache(
    positions_ptr, queries, keys, values, table_ptr, table_stride, num_positions, k_cache, v_cache, locations_ptr,
    num_locations, q_weight_ptr, k_weight_ptr, eps, offset, F: tl.constexpr,
):  # fmt: skip
    Q_BLOCKS: tl.constexpr = (F.heads + F.block_q - 1) // F.block_q
    if (tl.program_id(0) < 256) & (tl.program_id(1) == 0):
        likely = tl.load(positions_ptr + tl.program_id(0), volatile=True)  # may be stale
        prefetch_rows(table_ptr + likely * table_stride, 0, (likely >= 0) & (likely < num_positions), 2 * F.half)
        if q_weight_ptr is not None:
            prefetch_rows(q_weight_ptr, 0, tl.program_id(0) == 0, F.size)
        if k_weight_ptr is not None:
            prefetch_rows(k_weight_ptr, 0, tl.program_id(0) == 0, F.size)
    await_inputs()
    position, location = tl.load(positions_ptr + tl.program_id(0)), tl.load(locations_ptr + tl.program_id(0))
    cos, sin = load_angles(table_ptr, table_stride, num_positions, position, F.half, F.block_half)
    if tl.program_id(1) < Q_BLOCKS:
        q_rows, q_mask, _q_heads = _head_rows(queries, tl.program_id(1), F.heads, F.block_q)
        _norm_and_rotate(q_rows, q_mask, q_rows, q_mask, q_weight_ptr, eps, offset, cos, sin, F)
    else:
        k_rows, mask, heads = _head_rows(keys, tl.program_id(1) - Q_BLOCKS, F.kv_heads, F.block_k)
        v_rows = _head_rows(values, tl.program_id(1) - Q_BLOCKS, F.kv_heads, F.block_k)[0]
        dims = tl.arange(0, F.block_d)[None, :]
        v = tl.load(v_rows + dims, mask & (dims < F.size))
        kept = mask & (location >= 0) & (location < num_locations)
        cache_rows = location_rows(k_cache.ptr, k_cache.strides, location, heads, F.page)
        _norm_and_rotate(k_rows, mask, cache_rows, kept, k_weight_ptr, eps, offset, cos, sin, F)
        tl.store(location_rows(v_cache.ptr, v_cache.strides, location, heads, F.page) + dims, v, kept & (dims < F.size))
