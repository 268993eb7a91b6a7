"""The rule over many tokens, a chunk at a time, as matrix products.

Within a chunk that starts from the state S, let g be the running sum of log α, and E[i, j] = exp(g[i] - g[j]). Then

    (I + β E ∘ k kᵀ, below the diagonal) u = β (v - exp(g) k S)
    o = exp(g) q S + (E ∘ q kᵀ, up to the diagonal) u
    S ← exp(g[-1]) S + kᵀ (exp(g[-1] - g) u)

`_prepare` makes the two triangular matrices, which don't depend on S, for all chunks at once. `_scan` then walks each
sequence with a block of S's columns in registers. q and k enter the products as they are, and their norms go into
the factors around them.
"""

import torch
import triton
import triton.language as tl

from crossrank.kernels.delta.cuda import tiles
from crossrank.kernels.sequences.cuda import find_slot, find_tile, first_tile, max_tiles, token_range
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import device_function


def delta_rule(q, k, v, beta, log_alpha, state, slots, starts, fresh, normalize, out):
    num_tokens, num_key_heads, key_size = q.shape
    num_slots, num_heads, _, value_size = state.shape
    tile = tiles.for_chunks(triton.next_power_of_2(key_size), q.dtype, limits_of(q.device))
    num_chunks = max_tiles(num_tokens, len(slots), tile.tokens)
    matrices = q.new_empty((num_chunks, num_heads, 2, tile.tokens, tile.tokens))
    factors = q.new_empty((num_chunks, num_heads, 4, tile.tokens), dtype=torch.float32)
    # In float16, a tiny key's large factor would take u out of range, so there the scan gets normalised keys.
    keys = k.new_empty(k.shape) if normalize and k.dtype == torch.float16 else k
    _prepare[(num_chunks * num_heads,)](
        q, _fixed(q), k, _fixed(k), beta, beta.stride(0), log_alpha, log_alpha.stride(0), starts, matrices, factors,
        None if keys is k else keys, num_tokens, len(slots), key_size**-0.5,
        num_key_heads, num_heads, key_size, normalize, tile.tokens, tile.keys, num_warps=4, num_stages=1,
        enable_fp_fusion=True,
    )  # fmt: skip
    _scan[(len(slots) * num_heads * triton.cdiv(value_size, tile.values),)](
        q, _fixed(q), keys, _fixed(keys), v, _fixed(v), matrices, factors, state, state.stride(), slots,
        starts, fresh, out, _fixed(out), num_tokens, num_slots,
        num_key_heads, num_heads, key_size, value_size, tile.tokens, tile.keys, tile.values,
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=True,
    )  # fmt: skip


def _fixed(x):
    """The token stride as a constant: a tile's rows then cost the scan no address arithmetic and no registers."""
    return tl.constexpr(x.stride(0)), x.stride(1)


@device_function
def _rows(ptr, strides, first, head, places, columns):
    return (
        ptr + (first * strides[0] + head * strides[1]) + (places.to(tl.int64)[:, None] * strides[0] + columns[None, :])
    )


@device_function
def _invert(negated, dtype: tl.constexpr):
    """(I - N)⁻¹ for N, the lower triangle `negated` less its diagonal, by substitution on blocks that double."""
    SIZE: tl.constexpr = negated.shape[0]
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    apart = rows ^ columns
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, negated, 0.0))
    for level in tl.static_range(1, 6):
        if 2 << level <= SIZE:
            known = narrow(inverse, dtype)
            corners = dot(narrow(dot(known, narrow(negated, dtype)), dtype), known)
            inverse = tl.where(apart < 1 << level, inverse, tl.where(apart < 2 << level, corners, 0.0))
    return inverse


@triton.jit(do_not_specialize=["starts_ptr", "num_tokens", "num_sequences"])
def _prepare(
    q_ptr, q_strides, k_ptr, k_strides, beta_ptr, beta_stride, log_alpha_ptr, log_alpha_stride, starts_ptr,
    matrices_ptr, factors_ptr, keys_ptr, num_tokens, num_sequences, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, NORMALIZE: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0) // HEADS, (tl.program_id(0) % HEADS).to(tl.int64)
    key_head = head // (HEADS // KEY_HEADS)
    _, start, count, first = find_tile(chunk, starts_ptr, num_sequences, num_tokens, 1, CHUNK)
    if first >= count:
        return
    places, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    tokens, used = start + first + places, first + places < count
    q = tl.load(
        _rows(q_ptr, q_strides, start + first, key_head, places, dims), used[:, None] & (dims < K)[None, :], 0.0
    )
    k = tl.load(
        _rows(k_ptr, k_strides, start + first, key_head, places, dims), used[:, None] & (dims < K)[None, :], 0.0
    )
    q_scale, k_scale = tl.full([CHUNK], 1.0, tl.float32) * scale, tl.full([CHUNK], 1.0, tl.float32)
    if NORMALIZE:
        q_scale *= tl.rsqrt(tl.sum(widen(q) * widen(q), 1) + 1e-6)
        k_scale *= tl.rsqrt(tl.sum(widen(k) * widen(k), 1) + 1e-6)
    beta = widen(tl.load(beta_ptr + tokens * beta_stride + head, used, 0.0))
    log_alpha = widen(tl.load(log_alpha_ptr + tokens * log_alpha_stride + head, used, 0.0))
    # A lower value forgets no more, but would cost the differences of g their precision.
    g = tl.cumsum(tl.where(log_alpha < -32, -32.0, log_alpha)) * 1.4426950408889634
    last = tl.sum(tl.where(places == CHUNK - 1, g, 0.0))
    scan_scale = k_scale
    if keys_ptr is not None:
        scan_scale = tl.full([CHUNK], 1.0, tl.float32)
        if head % (HEADS // KEY_HEADS) == 0:
            key_ptrs = keys_ptr + (tokens[:, None] * KEY_HEADS + key_head) * K + dims[None, :]
            tl.store(key_ptrs, narrow(widen(k) * k_scale[:, None], k.dtype), used[:, None] & (dims < K)[None, :])
    place = tl.program_id(0).to(tl.int64)
    factor_ptrs = factors_ptr + place * (4 * CHUNK) + places
    tl.store(factor_ptrs, tl.exp2(g) * scan_scale)
    tl.store(factor_ptrs + CHUNK, tl.exp2(g) * q_scale)
    tl.store(factor_ptrs + 2 * CHUNK, tl.exp2(last - g) * scan_scale)
    tl.store(factors_ptr + place * (4 * CHUNK) + 3 * CHUNK, tl.exp2(last))

    dtype: tl.constexpr = q_ptr.dtype.element_ty
    rows, columns = places[:, None], places[None, :]
    weights = tl.exp2(tl.where(rows >= columns, g[:, None] - g[None, :], -float("inf"))) * k_scale[None, :]
    matrix_ptrs = matrices_ptr + place * (2 * CHUNK * CHUNK) + rows * CHUNK + columns
    tl.store(matrix_ptrs + CHUNK * CHUNK, narrow(dot(q, tl.trans(k)) * weights * q_scale[:, None], dtype))
    # The inverse's entries are at most about 1, so float16 serves, and has three more bits than bfloat16.
    negated = dot(k, tl.trans(k)) * weights * (-beta * k_scale)[:, None]
    inverse = _invert(negated, tl.float32 if dtype == tl.float32 else tl.float16)
    tl.store(matrix_ptrs, narrow(inverse * beta[None, :], dtype))


@triton.jit(do_not_specialize=["slots_ptr", "starts_ptr", "fresh_ptr", "num_tokens", "num_slots"])
def _scan(
    q_ptr, q_strides, k_ptr, k_strides, v_ptr, v_strides, matrices_ptr, factors_ptr, state_ptr, state_strides,
    slots_ptr, starts_ptr, fresh_ptr, out_ptr, out_strides, num_tokens, num_slots,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    CHUNK: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    sequence, head = tl.program_id(0) // (BLOCKS * HEADS), (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    start, count = token_range(starts_ptr, sequence, num_tokens)
    if count <= 0:
        return
    slot, resumed, present, absent = find_slot(slots_ptr, fresh_ptr, sequence, num_slots)
    places, dims = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)
    values = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    state_ptr += slot * state_strides[0] + head * state_strides[1]
    state_ptrs = state_ptr + dims.to(tl.int64)[:, None] * state_strides[2] + values[None, :]
    in_state = (dims < K)[:, None] & (values < V)[None, :]
    state = tl.load(state_ptrs, in_state & resumed, 0.0)

    dtype: tl.constexpr = q_ptr.dtype.element_ty
    key_head = head // (HEADS // KEY_HEADS)
    first_place = first_tile(start, sequence, 1, CHUNK) * HEADS + head
    for first in range(0, count, CHUNK):
        used = (places < count - first)[:, None]
        q = tl.load(_rows(q_ptr, q_strides, start + first, key_head, places, dims), used & (dims < K)[None, :], 0.0)
        k = tl.load(_rows(k_ptr, k_strides, start + first, key_head, places, dims), used & (dims < K)[None, :], 0.0)
        v = tl.load(_rows(v_ptr, v_strides, start + first, head, places, values), used & (values < V)[None, :], 0.0)
        place = first_place + first // CHUNK * HEADS
        matrix_ptrs = matrices_ptr + place * (2 * CHUNK * CHUNK) + places[:, None] * CHUNK + places[None, :]
        solve, mix = tl.load(matrix_ptrs), tl.load(matrix_ptrs + CHUNK * CHUNK)
        factor_ptr = factors_ptr + place * (4 * CHUNK)
        read, query = tl.load(factor_ptr + places), tl.load(factor_ptr + CHUNK + places)
        write, decay = tl.load(factor_ptr + 2 * CHUNK + places), tl.load(factor_ptr + 3 * CHUNK)

        rounded = narrow(state, dtype)
        error = widen(v) - dot(k, rounded) * read[:, None]
        recalled = dot(q, rounded) * query[:, None]
        u = dot(solve, narrow(error, dtype))
        state = dot(tl.trans(k), narrow(u * write[:, None], dtype), state * decay)
        result = tl.where(present, dot(mix, narrow(u, dtype), recalled), absent)
        out_ptrs = _rows(out_ptr, out_strides, start + first, head, places, values)
        tl.store(out_ptrs, narrow(result, out_ptr.dtype.element_ty), used & (values < V)[None, :])
    tl.store(state_ptrs, state, in_state & present)
