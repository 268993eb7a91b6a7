"""The rule over many tokens, a chunk at a time, as matrix products.

Within a chunk that starts from the state S, let g be the running sum of log α, and E[i, j] = exp(g[i] - g[j]). Then

    (I + β E ∘ k kᵀ, below the diagonal) u = β (v - exp(g) k S)
    o = exp(g) q S + (E ∘ q kᵀ, up to the diagonal) u
    S ← exp(g[-1]) S + kᵀ (exp(g[-1] - g) u)

`_prepare` makes the two triangular matrices, which don't depend on S, for all chunks at once. `_scan` then walks each
sequence with a block of S's columns in registers. q and k enter the products as they are, and their norms go into
the factors around them.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from crossrank.kernels.delta.cuda import tiles
from crossrank.kernels.sequences.cuda import find_seat, find_tile, first_tile, max_tiles, token_range
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


@dataclass(frozen=True, repr=False)
class _Form(tiles.Form):
    chunk: int  # tokens
    normalize: bool


def delta_rule(q, k, v, beta, log_alpha, state, seats, starts, fresh, normalize, out):
    num_tokens, num_key_heads, key_size = q.shape
    num_seats, num_heads, _, value_size = state.shape
    tile = tiles.for_chunks(next_power_of_2(key_size), q.dtype, limits_of(q.device))
    num_chunks = max_tiles(num_tokens, len(seats), tile.tokens)
    matrices = q.new_empty((num_chunks, num_heads, 2, tile.tokens, tile.tokens))
    factors = q.new_empty((num_chunks, num_heads, 4, tile.tokens), dtype=torch.float32)
    # In float16, a tiny key's large factor would take u out of range, so there the scan gets normalised keys.
    keys = k.new_empty(k.shape) if normalize and k.dtype == torch.float16 else k
    form = _Form(num_key_heads, num_heads, key_size, value_size, tile.keys, tile.values, tile.tokens, normalize)
    _prepare[(num_chunks * num_heads,)](
        _fixed(q), _fixed(k), beta, beta.stride(0), log_alpha, log_alpha.stride(0), starts, matrices, factors,
        None if keys is k else keys, num_tokens, len(seats), key_size**-0.5,
        form, num_warps=4, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    _scan[(len(seats) * num_heads * cdiv(value_size, tile.values),)](
        _fixed(q), _fixed(keys), _fixed(v), matrices, factors, Strided.of(state), seats,
        starts, fresh, _fixed(out), num_tokens, num_seats, form,
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=True,
    )  # fmt: skip


def _fixed(x):
    """The token stride as a constant: a tile's rows then cost the scan no address arithmetic and no registers."""
    return Strided(x, (tl.constexpr(x.stride(0)), x.stride(1)))


@device_function
def _rows(x, first, head, places, columns):
    return (
        x.ptr
        + (first * x.strides[0] + head * x.strides[1])
        + (places.to(tl.int64)[:, None] * x.strides[0] + columns[None, :])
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
    queries, keys, beta_ptr, beta_stride, log_alpha_ptr, log_alpha_stride, starts_ptr, matrices_ptr, factors_ptr,
    keys_ptr, num_tokens, num_sequences, scale, F: tl.constexpr,
):  # fmt: skip
    chunk, head = tl.program_id(0) // F.heads, (tl.program_id(0) % F.heads).to(tl.int64)
    key_head = head // (F.heads // F.key_heads)
    _, start, count, first = find_tile(chunk, starts_ptr, num_sequences, num_tokens, 1, F.chunk)
    if first >= count:
        return
    places, dims = tl.arange(0, F.chunk), tl.arange(0, F.block_k)
    tokens, used = start + first + places, first + places < count
    q = tl.load(
        _rows(queries, start + first, key_head, places, dims), used[:, None] & (dims < F.key_size)[None, :], 0.0
    )
    k = tl.load(_rows(keys, start + first, key_head, places, dims), used[:, None] & (dims < F.key_size)[None, :], 0.0)
    q_scale, k_scale = tl.full([F.chunk], 1.0, tl.float32) * scale, tl.full([F.chunk], 1.0, tl.float32)
    if F.normalize:
        q_scale *= tl.rsqrt(tl.sum(widen(q) * widen(q), 1) + 1e-6)
        k_scale *= tl.rsqrt(tl.sum(widen(k) * widen(k), 1) + 1e-6)
    beta = widen(tl.load(beta_ptr + tokens * beta_stride + head, used, 0.0))
    log_alpha = widen(tl.load(log_alpha_ptr + tokens * log_alpha_stride + head, used, 0.0))
    # A lower value forgets no more, but would cost the differences of g their precision.
    g = tl.cumsum(tl.where(log_alpha < -32, -32.0, log_alpha)) * 1.4426950408889634
    last = tl.sum(tl.where(places == F.chunk - 1, g, 0.0))
    scan_scale = k_scale
    if keys_ptr is not None:
        scan_scale = tl.full([F.chunk], 1.0, tl.float32)
        if head % (F.heads // F.key_heads) == 0:
            key_ptrs = keys_ptr + (tokens[:, None] * F.key_heads + key_head) * F.key_size + dims[None, :]
            tl.store(
                key_ptrs, narrow(widen(k) * k_scale[:, None], k.dtype), used[:, None] & (dims < F.key_size)[None, :]
            )
    place = tl.program_id(0).to(tl.int64)
    factor_ptrs = factors_ptr + place * (4 * F.chunk) + places
    tl.store(factor_ptrs, tl.exp2(g) * scan_scale)
    tl.store(factor_ptrs + F.chunk, tl.exp2(g) * q_scale)
    tl.store(factor_ptrs + 2 * F.chunk, tl.exp2(last - g) * scan_scale)
    tl.store(factors_ptr + place * (4 * F.chunk) + 3 * F.chunk, tl.exp2(last))

    dtype: tl.constexpr = queries.ptr.dtype.element_ty
    rows, columns = places[:, None], places[None, :]
    weights = tl.exp2(tl.where(rows >= columns, g[:, None] - g[None, :], -float("inf"))) * k_scale[None, :]
    matrix_ptrs = matrices_ptr + place * (2 * F.chunk * F.chunk) + rows * F.chunk + columns
    tl.store(matrix_ptrs + F.chunk * F.chunk, narrow(dot(q, tl.trans(k)) * weights * q_scale[:, None], dtype))
    # The inverse's entries are at most about 1, so float16 serves, and has three more bits than bfloat16.
    negated = dot(k, tl.trans(k)) * weights * (-beta * k_scale)[:, None]
    inverse = _invert(negated, tl.float32 if dtype == tl.float32 else tl.float16)
    tl.store(matrix_ptrs, narrow(inverse * beta[None, :], dtype))


@triton.jit(do_not_specialize=["seats_ptr", "starts_ptr", "fresh_ptr", "num_tokens", "num_seats"])
def _scan(
    qs, ks, vs, matrices_ptr, factors_ptr, states, seats_ptr, starts_ptr, fresh_ptr, outs, num_tokens, num_seats,
    F: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (F.value_size + F.block_v - 1) // F.block_v
    sequence, head = tl.program_id(0) // (BLOCKS * F.heads), (tl.program_id(0) // BLOCKS % F.heads).to(tl.int64)
    start, count = token_range(starts_ptr, sequence, num_tokens)
    if count <= 0:
        return
    seat, resumed, present, absent = find_seat(seats_ptr, fresh_ptr, sequence, num_seats)
    places, dims = tl.arange(0, F.chunk), tl.arange(0, F.block_k)
    values = tl.program_id(0) % BLOCKS * F.block_v + tl.arange(0, F.block_v)
    state_ptr = states.ptr + seat * states.strides[0] + head * states.strides[1]
    state_ptrs = state_ptr + dims.to(tl.int64)[:, None] * states.strides[2] + values[None, :]
    in_state = (dims < F.key_size)[:, None] & (values < F.value_size)[None, :]
    state = tl.load(state_ptrs, in_state & resumed, 0.0)

    dtype: tl.constexpr = qs.ptr.dtype.element_ty
    key_head = head // (F.heads // F.key_heads)
    first_place = first_tile(start, sequence, 1, F.chunk) * F.heads + head
    for first in range(0, count, F.chunk):
        used = (places < count - first)[:, None]
        q = tl.load(_rows(qs, start + first, key_head, places, dims), used & (dims < F.key_size)[None, :], 0.0)
        k = tl.load(_rows(ks, start + first, key_head, places, dims), used & (dims < F.key_size)[None, :], 0.0)
        v = tl.load(_rows(vs, start + first, head, places, values), used & (values < F.value_size)[None, :], 0.0)
        place = first_place + first // F.chunk * F.heads
        matrix_ptrs = matrices_ptr + place * (2 * F.chunk * F.chunk) + places[:, None] * F.chunk + places[None, :]
        solve, mix = tl.load(matrix_ptrs), tl.load(matrix_ptrs + F.chunk * F.chunk)
        factor_ptr = factors_ptr + place * (4 * F.chunk)
        read, query = tl.load(factor_ptr + places), tl.load(factor_ptr + F.chunk + places)
        write, decay = tl.load(factor_ptr + 2 * F.chunk + places), tl.load(factor_ptr + 3 * F.chunk)

        rounded = narrow(state, dtype)
        error = widen(v) - dot(k, rounded) * read[:, None]
        recalled = dot(q, rounded) * query[:, None]
        u = dot(solve, narrow(error, dtype))
        state = dot(tl.trans(k), narrow(u * write[:, None], dtype), state * decay)
        result = tl.where(present, dot(mix, narrow(u, dtype), recalled), absent)
        out_ptrs = _rows(outs, start + first, head, places, values)
        tl.store(out_ptrs, narrow(result, outs.ptr.dtype.element_ty), used & (values < F.value_size)[None, :])
    tl.store(state_ptrs, state, in_state & present)
