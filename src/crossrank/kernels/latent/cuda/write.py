"""A token's first program writes its row of the cache, and each further one rotates a block of its queries.

The rows' alignment, which follows the number of heads, changes the layouts. So the norm adds in a fixed order, and
nothing is contracted.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, early_start
from crossrank.kernels.cuda.pairwise import sum_in_pairs
from crossrank.kernels.rotary.cuda import load_angles, load_pairs, store_rotated
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Constants, Strided
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_HEADS_A_PROGRAM = 16


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    heads: int
    latent: int
    half: int  # pairs that a key rotates
    neox: bool
    page: int
    block_q: int
    block_l: int
    block_half: int


def latent_rotary_and_cache(positions, q, kv, cos_sin, cache, locations, weight, eps, neox, out):
    (num_tokens, num_heads, size), (num_pages, page_size, _) = q.shape, cache.shape
    blocks = _HEADS_A_PROGRAM, next_power_of_2(len(weight)), next_power_of_2(size // 2)
    _latent_write[(num_tokens, 1 + cdiv(num_heads, _HEADS_A_PROGRAM))](
        positions, Strided.of(q), Strided.of(out), kv, kv.stride(0), cos_sin, cos_sin.stride(0), len(cos_sin),
        Strided.of(cache), locations, num_pages * page_size, weight, eps,
        _Form(num_heads, len(weight), size // 2, neox, page_size, *blocks),
        num_warps=1, enable_fp_fusion=False, **early_start(q),
    )  # fmt: skip


@triton.jit(do_not_specialize=["positions_ptr", "num_positions", "locations_ptr", "num_locations"])
def _latent_write(
    positions_ptr, queries, outs, kv_ptr, kv_stride, table_ptr, table_stride, num_positions, cache, locations_ptr,
    num_locations, weight_ptr, eps, F: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    await_inputs()
    position, location = tl.load(positions_ptr + token), tl.load(locations_ptr + token)
    cos, sin = load_angles(table_ptr, table_stride, num_positions, position, F.half, F.block_half)
    if tl.program_id(1) == 0:
        one = tl.zeros([1, 1], tl.int32)
        kept = (one == 0) & (location >= 0) & (location < num_locations)
        src = kv_ptr + token * kv_stride + one
        dst = cache.ptr + location // F.page * cache.strides[0] + location % F.page * cache.strides[1] + one
        dims = tl.arange(0, F.block_l)[None, :]
        latent = widen(tl.load(src + dims, dims < F.latent, 0.0))
        weight = widen(tl.load(weight_ptr + dims, dims < F.latent, 0.0))
        key_first, key_second = load_pairs(src + F.latent, one == 0, F.half, F.neox, F.block_half)
        latent = latent * tl.rsqrt(sum_in_pairs(latent * latent)[:, None] / F.latent + eps) * weight
        tl.store(dst + dims, narrow(latent, cache.ptr.dtype.element_ty), kept & (dims < F.latent))
        store_rotated(dst + F.latent, kept, key_first, key_second, cos, sin, F.half, F.neox)
    else:
        heads = (tl.program_id(1) - 1).to(tl.int64) * F.block_q + tl.arange(0, F.block_q)[:, None]
        q_rows = queries.ptr + token * queries.strides[0] + heads * queries.strides[1]
        first, second = load_pairs(q_rows, heads < F.heads, F.half, F.neox, F.block_half)
        out_rows = outs.ptr + token * outs.strides[0] + heads * outs.strides[1]
        store_rotated(out_rows, heads < F.heads, first, second, cos, sin, F.half, F.neox)
