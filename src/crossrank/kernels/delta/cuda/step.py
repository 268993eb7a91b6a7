"""One token of each sequence. The state's columns don't interact, so a program takes a block of one head's."""

from dataclasses import dataclass

import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, launch_options, prefetch_rows
from crossrank.kernels.delta.cuda import tiles
from crossrank.kernels.delta.cuda.inputs import load_gates
from crossrank.kernels.sequences.cuda import find_seat, peek_seat
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Strided
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


@dataclass(frozen=True, repr=False)
class _Form(tiles.Form):
    prefetching: int  # the first programs, which ask for their state early


def delta_rule_step(qkv, b, a, a_log, dt_bias, state, seats, fresh, out):
    num_seats, num_heads, key_size, value_size = state.shape
    num_key_heads = (qkv.shape[1] - num_heads * value_size) // (2 * key_size)
    block_k = next_power_of_2(key_size)
    block_v, num_warps = tiles.for_step(block_k)
    state_strides = state.stride(0), state.stride(1), tl.constexpr(state.stride(2))  # spares an address a row
    _step[(len(qkv) * num_heads * cdiv(value_size, block_v),)](
        qkv, qkv.stride(0), b, b.stride(0), a, a.stride(0), a_log, dt_bias, Strided(state, state_strides),
        seats, fresh, Strided.of(out), num_seats, key_size**-0.5,
        _Form(num_key_heads, num_heads, key_size, value_size, block_k, block_v, tiles.PREFETCHING),
        num_warps=num_warps, **launch_options(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["seats_ptr", "fresh_ptr", "num_seats"])
def _step(
    qkv_ptr, qkv_stride, b_ptr, b_stride, a_ptr, a_stride, a_log_ptr, dt_bias_ptr, states, seats_ptr, fresh_ptr, outs,
    num_seats, scale, F: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (F.value_size + F.block_v - 1) // F.block_v
    sequence = (tl.program_id(0) // (BLOCKS * F.heads)).to(tl.int64)
    head = (tl.program_id(0) // BLOCKS % F.heads).to(tl.int64)
    rows = tl.arange(0, F.block_k)[:, None]
    columns = tl.program_id(0) % BLOCKS * F.block_v + tl.arange(0, F.block_v)[None, :]
    inside = (rows < F.key_size) & (columns < F.value_size)
    if tl.program_id(0) < F.prefetching:
        ROWS: tl.constexpr = F.key_size // BLOCKS
        likely, exists = peek_seat(seats_ptr, sequence, num_seats)
        own_rows = head * states.strides[1] + (tl.program_id(0) % BLOCKS * ROWS).to(tl.int64) * states.strides[2]
        prefetch_rows(
            states.ptr + likely * states.strides[0] + own_rows, states.strides[2], exists * ROWS, F.value_size
        )
    await_inputs()
    seat, resumed, present, absent = find_seat(seats_ptr, fresh_ptr, sequence, num_seats)
    qkv_ptr += sequence * qkv_stride
    q_ptrs = qkv_ptr + head // (F.heads // F.key_heads) * F.key_size + rows
    q, k = (
        widen(tl.load(q_ptrs, rows < F.key_size, 0.0)),
        widen(tl.load(q_ptrs + F.key_heads * F.key_size, rows < F.key_size, 0.0)),
    )
    v = widen(
        tl.load(qkv_ptr + 2 * F.key_heads * F.key_size + head * F.value_size + columns, columns < F.value_size, 0.0)
    )
    state_ptrs = (
        states.ptr
        + seat * states.strides[0]
        + head * states.strides[1]
        + rows.to(tl.int64) * states.strides[2]
        + columns
    )
    state = tl.load(state_ptrs, inside & resumed, 0.0)
    beta, log_alpha = load_gates(
        b_ptr + sequence * b_stride + head,
        a_ptr + sequence * a_stride + head,
        a_log_ptr + head,
        dt_bias_ptr + head,
        None,
    )

    # Sums that cross warps are slow, so these are independent of each other and joined into two.
    squares, products = tl.split(tl.sum(tl.join(tl.join(q * q, k * k), tl.join(q * k, q * k)), 0))
    q_scale, k_scale = tl.split(tl.rsqrt(squares + 1e-6))
    read, recalled = tl.split(tl.sum(tl.join(state * k, state * q), 0))
    alpha = tl.exp(log_alpha)
    u = (beta * k_scale)[None, :] * (v - (alpha * k_scale * read)[None, :])
    tl.store(state_ptrs, alpha * state + k * u, inside & present)
    result = ((alpha * recalled)[None, :] + tl.split(products)[0][None, :] * u) * (q_scale * scale)[None, :]
    result = tl.where(present, result, absent)
    out_ptrs = outs.ptr + sequence * outs.strides[0] + head * outs.strides[1] + columns
    tl.store(out_ptrs, narrow(result, outs.ptr.dtype.element_ty), columns < F.value_size)
