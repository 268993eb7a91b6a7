"""One token of each sequence. The state's columns don't interact, so a program takes a block of one head's."""

import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, launch_options, prefetch_rows
from crossrank.kernels.delta.cuda import tiles
from crossrank.kernels.delta.cuda.inputs import load_gates
from crossrank.kernels.sequences.cuda import find_slot, peek_slot
from crossrank.numerics.cuda import narrow, widen


def delta_rule_step(qkv, b, a, a_log, dt_bias, state, slots, fresh, out):
    num_slots, num_heads, key_size, value_size = state.shape
    num_key_heads = (qkv.shape[1] - num_heads * value_size) // (2 * key_size)
    block_k = triton.next_power_of_2(key_size)
    block_v, num_warps = tiles.for_step(block_k)
    state_strides = state.stride(0), state.stride(1), tl.constexpr(state.stride(2))  # spares an address a row
    _step[(len(qkv) * num_heads * triton.cdiv(value_size, block_v),)](
        qkv, qkv.stride(0), b, b.stride(0), a, a.stride(0), a_log, dt_bias, state, state_strides, slots, fresh,
        out, out.stride(), num_slots, key_size**-0.5, num_key_heads, num_heads, key_size, value_size, block_k, block_v,
        tiles.PREFETCHING, num_warps=num_warps, **launch_options(out),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots_ptr", "fresh_ptr", "num_slots"])
def _step(
    qkv_ptr, qkv_stride, b_ptr, b_stride, a_ptr, a_stride, a_log_ptr, dt_bias_ptr, state_ptr, state_strides,
    slots_ptr, fresh_ptr, out_ptr, out_strides, num_slots, scale,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PREFETCHING: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (V + BLOCK_V - 1) // BLOCK_V
    sequence = (tl.program_id(0) // (BLOCKS * HEADS)).to(tl.int64)
    head = (tl.program_id(0) // BLOCKS % HEADS).to(tl.int64)
    rows = tl.arange(0, BLOCK_K)[:, None]
    columns = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    inside = (rows < K) & (columns < V)
    if tl.program_id(0) < PREFETCHING:
        ROWS: tl.constexpr = K // BLOCKS
        likely, exists = peek_slot(slots_ptr, sequence, num_slots)
        own_rows = head * state_strides[1] + (tl.program_id(0) % BLOCKS * ROWS).to(tl.int64) * state_strides[2]
        prefetch_rows(state_ptr + likely * state_strides[0] + own_rows, state_strides[2], exists * ROWS, V)
    await_inputs()
    slot, resumed, present, absent = find_slot(slots_ptr, fresh_ptr, sequence, num_slots)
    qkv_ptr += sequence * qkv_stride
    q_ptrs = qkv_ptr + head // (HEADS // KEY_HEADS) * K + rows
    q, k = widen(tl.load(q_ptrs, rows < K, 0.0)), widen(tl.load(q_ptrs + KEY_HEADS * K, rows < K, 0.0))
    v = widen(tl.load(qkv_ptr + 2 * KEY_HEADS * K + head * V + columns, columns < V, 0.0))
    state_ptrs = (
        state_ptr + slot * state_strides[0] + head * state_strides[1] + rows.to(tl.int64) * state_strides[2] + columns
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
    out_ptrs = out_ptr + sequence * out_strides[0] + head * out_strides[1] + columns
    tl.store(out_ptrs, narrow(result, out_ptr.dtype.element_ty), columns < V)
