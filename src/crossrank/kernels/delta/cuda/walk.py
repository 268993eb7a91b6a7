"""The rule token by token, with the state in registers. One kernel prepares what doesn't depend on the state, for all
tokens at once. In the other, a warp takes a few columns of one head's state through a sequence.

Every sum has a written order and every multiply-add is explicit, so no tile or layout changes a bit.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, early_start, prefetch_rows
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.kernels.delta.cuda import tiles
from crossrank.kernels.delta.cuda.inputs import load_gates
from crossrank.kernels.sequences.cuda import find_seat, token_range
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

# A state's rows come in bands of shape [2, 2, 2, 2, columns]. Sums run through the bands in order, then over each 2.
# A band has fewer rows than a warp has threads, so Triton loads its keys straight into the threads that use them.
_BAND = tl.constexpr(16)
_NUM_FACTORS = tl.constexpr(5)  # of a token's head: see `_find_factors`
_AHEAD = tl.constexpr(16)  # tokens between asking for a row and using it


@dataclass(frozen=True, repr=False)
class _Form(tiles.Form):
    block_h: int  # heads whose factors one program finds


def delta_rule_walk(qkv, b, a, a_log, dt_bias, state, seats, starts, fresh, out):
    num_seats, num_heads, key_size, value_size = state.shape
    num_key_heads = (qkv.shape[1] - num_heads * value_size) // (2 * key_size)
    block_k, block_v = next_power_of_2(key_size), tiles.for_walk(one_token=starts is None)
    form = _Form(num_key_heads, num_heads, key_size, value_size, block_k, block_v, max(1, 512 // block_k))
    factors = qkv.new_empty(len(qkv), num_heads, _NUM_FACTORS.value, dtype=torch.float32)
    options = {"num_warps": 1, "enable_fp_fusion": False, **early_start(out)}
    _find_factors[(len(qkv), cdiv(num_heads, form.block_h))](
        qkv, qkv.stride(0), b, b.stride(0), a, a.stride(0), a_log, dt_bias, factors, key_size**-0.5, form, **options
    )
    state_strides = state.stride(0), state.stride(1), tl.constexpr(state.stride(2))  # spares an address a row
    _walk[(len(seats) * num_heads * cdiv(value_size, block_v),)](
        qkv, qkv.stride(0), factors, Strided(state, state_strides), seats, starts, fresh, Strided.of(out),
        len(qkv), num_seats, form, **options,
    )  # fmt: skip


@triton.jit
def _find_factors(
    qkv_ptr, qkv_stride, b_ptr, b_stride, a_ptr, a_stride, a_log_ptr, dt_bias_ptr, factors_ptr, scale, F: tl.constexpr
):
    """α, then c₁ to c₄, for q and k as they are stored and the state S before the token:

    u = c₁(v + c₂Sᵀk);  o = c₃(αSᵀq + c₄u);  S ← αS + kuᵀ
    """
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * F.block_h + tl.arange(0, F.block_h)[:, None]
    dims, live = tl.arange(0, F.block_k)[None, :], heads < F.heads
    q_ptrs = qkv_ptr + token * qkv_stride + heads // (F.heads // F.key_heads) * F.key_size + dims
    await_inputs()
    q = widen(tl.load(q_ptrs, live & (dims < F.key_size), 0.0))
    k = widen(tl.load(q_ptrs + F.key_heads * F.key_size, live & (dims < F.key_size), 0.0))
    beta, log_alpha = load_gates(
        b_ptr + token * b_stride + heads, a_ptr + token * a_stride + heads, a_log_ptr + heads, dt_bias_ptr + heads, live
    )
    alpha = tl.exp(log_alpha)
    q_scale, k_scale = tl.rsqrt(pairwise_sum(q * q) + 1e-6), tl.rsqrt(pairwise_sum(k * k) + 1e-6)
    factors = alpha, beta * k_scale, -alpha * k_scale, q_scale * scale, pairwise_sum(q * k)
    for n in tl.static_range(_NUM_FACTORS):
        tl.store(factors_ptr + (token * F.heads + heads) * _NUM_FACTORS + n, factors[n], live)


@triton.jit(do_not_specialize=["seats_ptr", "starts_ptr", "fresh_ptr", "num_tokens", "num_seats"])
def _walk(
    qkv_ptr, qkv_stride, factors_ptr, states, seats_ptr, starts_ptr, fresh_ptr, outs, num_tokens, num_seats,
    F: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (F.value_size + F.block_v - 1) // F.block_v
    BANDS: tl.constexpr = (F.key_size + _BAND - 1) // _BAND
    sequence = (tl.program_id(0) // (BLOCKS * F.heads)).to(tl.int64)
    head, block = (tl.program_id(0) // BLOCKS % F.heads).to(tl.int64), tl.program_id(0) % BLOCKS
    bit = tl.arange(0, 2)
    rows = 8 * bit[:, None, None, None, None] + 4 * bit[None, :, None, None, None]
    rows += 2 * bit[None, None, :, None, None] + bit[None, None, None, :, None]
    columns = block * F.block_v + tl.arange(0, F.block_v)[None, None, None, None, :]
    await_inputs()
    if starts_ptr is None:
        start, count = sequence, 1
    else:
        start, count = token_range(starts_ptr, sequence, num_tokens)
        if count <= 0:
            return
    seat, resumed, present, absent = find_seat(seats_ptr, fresh_ptr, sequence, num_seats)
    q_ptr = qkv_ptr + start * qkv_stride + head // (F.heads // F.key_heads) * F.key_size
    v_ptr = qkv_ptr + start * qkv_stride + 2 * F.key_heads * F.key_size + head * F.value_size
    factors_ptr += (start * F.heads + head) * _NUM_FACTORS
    out_ptr = outs.ptr + start * outs.strides[0] + head * outs.strides[1]
    state_ptr = states.ptr + seat * states.strides[0] + head * states.strides[1]

    state = ()  # type: tuple
    for band in tl.static_range(BANDS):
        offsets, inside = _band(rows + band * _BAND, columns, states.strides[2], F)
        state += (tl.load(state_ptr + offsets, inside & resumed, 0.0),)
    following = _load_token(q_ptr, v_ptr, factors_ptr, rows, columns, BANDS, F)
    for token in range(count):
        current = following
        if starts_ptr is not None:
            step = tl.where(count > token + 1, 1, 0)
            q_ptr, v_ptr = q_ptr + step * qkv_stride, v_ptr + step * qkv_stride
            factors_ptr += step * (F.heads * _NUM_FACTORS)
            following = _load_token(q_ptr, v_ptr, factors_ptr, rows, columns, BANDS, F)
        # Few warps run at once, so nothing else would hide the wait for memory. A head's programs take turns to ask.
        # The branch also keeps ptxas from moving the loads above to the end of the loop.
        if (block == token % BLOCKS) & (count - _AHEAD > token + 1):
            prefetch_rows(q_ptr + _AHEAD * tl.cast(qkv_stride, tl.int64), F.key_heads * F.key_size, 2, F.key_size)
            prefetch_rows(v_ptr + _AHEAD * tl.cast(qkv_stride, tl.int64), 0, 1, F.value_size)
            prefetch_rows(factors_ptr + _AHEAD * F.heads * _NUM_FACTORS, 0, 1, _NUM_FACTORS)
        state, result = _advance(state, current)
        result = narrow(tl.where(present, result, absent), out_ptr.dtype.element_ty)
        tl.store(out_ptr + columns, result, columns < F.value_size)
        out_ptr += outs.strides[0]
    for band in tl.static_range(BANDS):
        offsets, inside = _band(rows + band * _BAND, columns, states.strides[2], F)
        tl.store(state_ptr + offsets, state[band], inside & present)


@device_function
def _band(rows, columns, pitch, F: tl.constexpr):
    """The offsets of a band in a head's state, and which of them exist."""
    return rows.to(tl.int64) * pitch + columns, (rows < F.key_size) & (columns < F.value_size)


@device_function
def _load_token(q_ptr, v_ptr, factors_ptr, rows, columns, BANDS: tl.constexpr, F: tl.constexpr):
    """q and k in bands, v, and the factors."""
    q, k, factors = (), (), ()  # type: tuple, tuple, tuple
    for band in tl.static_range(BANDS):
        inside = rows + band * _BAND < F.key_size
        q += (tl.load(q_ptr + rows + band * _BAND, inside, 0.0),)
        k += (tl.load(q_ptr + rows + (F.key_heads * F.key_size + band * _BAND), inside, 0.0),)
    for n in tl.static_range(_NUM_FACTORS):
        factors += (tl.load(factors_ptr + n),)
    return q, k, tl.load(v_ptr + columns, columns < F.value_size, 0.0), factors


@device_function
def _advance(state, token):
    """The state after a token, and the token's result."""
    q, k, v, factors = token
    alpha, c1, c2, c3, c4 = factors
    by_key, by_query = state[0] * widen(k[0]), state[0] * widen(q[0])
    for band in tl.static_range(1, len(state)):
        by_key, by_query = tl.fma(state[band], widen(k[band]), by_key), tl.fma(state[band], widen(q[band]), by_query)
    u = c1 * tl.fma(_sum_rows(by_key), c2, widen(v))
    result = c3 * tl.fma(u, c4, alpha * _sum_rows(by_query))
    after = ()  # type: tuple
    for band in tl.static_range(len(state)):
        after += (tl.fma(widen(k[band]), u, alpha * state[band]),)
    return after, result


@device_function
def _sum_rows(band):
    """Not `pairwise_sum`: the layout of its result would spread to the state, and give every thread all of the rows."""
    for axis in tl.static_range(4):
        band = tl.sum(band, axis, keep_dims=True)
    return band
