"""The delta rule on the CPU. Prefill takes the tokens one by one too: a head's state stays in the cache, and the
recurrence needs fewer operations than the chunked form does.
"""

import math
from typing import Any

import torch
from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, round_up, share
from crossrank.kernels.delta.reference import split_packed
from crossrank.kernels.sequences.cpu import checked_batch, find_sequence
from crossrank.numerics.pointers import clear, float32s, floats, load, store, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def delta_gates(b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, log: bool, out: Tensor) -> None:
    tensors = tagged(b), b.stride(0), tagged(a), a.stride(0), tagged(a_log), tagged(dt_bias), tape.address(out)
    threads.run(_gates, threads.num_parts(64 * b.numel()), *tensors, *b.shape, int(log))


def qk_map(q: Tensor, k: Tensor, out: Tensor) -> None:
    for x, mapped, scale in (q, out[0], q.shape[2] ** -0.5), (k, out[1], 1.0):
        threads.run(
            _map, threads.num_parts(mapped.numel()), *Rows.of(x), tagged(mapped), *mapped.shape, q.shape[1], scale
        )


def delta_rule_step(
    qkv: Tensor,
    b: Tensor,
    a: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    slots: Tensor,
    fresh: Tensor | None,
    out: Tensor,
) -> None:
    gates = torch.empty(2, *b.shape, dtype=torch.float32, device="cpu")
    delta_gates(b, a, a_log, dt_bias, True, gates)
    delta_rule(*split_packed(qkv, state), gates[0], gates[1], state, slots, None, fresh, True, out)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_alpha: Tensor,
    state: Tensor,
    slots: Tensor,
    starts: Tensor | None,
    fresh: Tensor | None,
    normalize: bool,
    out: Tensor,
) -> None:
    num_slots, num_heads, key_size, value_size = state.shape
    batch = checked_batch(slots, starts, fresh, num_slots, len(q))
    num_parts, part_bytes = threads.num_parts(v.numel() * key_size), round_up(2 * key_size * 4, 64)
    threads.run(
        _rule, num_parts, *Rows.of(q), *Rows.of(k), *Rows.of(v), *Rows.of(out),
        tagged(beta), beta.stride(0), tagged(log_alpha), log_alpha.stride(0), tape.address(state), *state.stride()[:3],
        *batch, len(slots), num_heads, num_heads // q.shape[1], key_size, value_size, int(normalize),
        tape.scratch("delta", num_parts * part_bytes), part_bytes,
    )  # fmt: skip


@jit
def _gates(
    part: int, num_parts: int, b_ptr: int, b_stride: int, a_ptr: int, a_stride: int, a_log_ptr: int, dt_bias_ptr: int,
    out_ptr: int, num_tokens: int, num_heads: int, log: int,
) -> None:  # fmt: skip
    out = float32s(out_ptr)
    for token in range(*share(num_tokens, part, num_parts)):
        for head in range(num_heads):
            x = floats(a_ptr)[token * a_stride + head] + floats(dt_bias_ptr)[head]
            log_alpha = -math.exp(floats(a_log_ptr)[head]) * (max(x, 0.0) + math.log1p(math.exp(-abs(x))))
            out[token * num_heads + head] = 1.0 / (1.0 + math.exp(-floats(b_ptr)[token * b_stride + head]))
            out[(num_tokens + token) * num_heads + head] = log_alpha if log else math.exp(log_alpha)


@jit
def _scale_row(dst: Any, src: Any, size: int, scale: float, normalize: int) -> None:
    if normalize:
        squares = simd.splat(0.0)
        for i in range(0, size, LANES):
            values = load(src, i, size)
            squares = simd.fma(values, values, squares)
        scale /= math.sqrt(simd.total(squares) + 1e-6)
    for i in range(0, size, LANES):
        store(dst, i, size, load(src, i, size) * scale)


@jit
def _map(
    part: int, num_parts: int, x_ptr: int, x_head: int, x_token: int, out_ptr: int,
    num_tokens: int, num_heads: int, size: int, num_key_heads: int, scale: float,
) -> None:  # fmt: skip
    for row in range(*share(num_tokens * num_heads, part, num_parts)):
        x = floats(x_ptr) + (row // num_heads * x_token + row % num_heads // (num_heads // num_key_heads) * x_head)
        _scale_row(floats(out_ptr) + row * size, x, size, scale, 0)


@jit
def _step(
    state: Any, pitch: int, q: Any, k: Any, v: Any, out: Any, alpha: float, beta: float, rows: int, end: int
) -> None:
    """One token on up to 64 columns of the state. Four vectors side by side hide the latency of their sums."""
    u0 = u1 = u2 = u3 = o0 = o1 = o2 = o3 = simd.splat(0.0)
    for i in range(rows):
        row, key = state + i * pitch, simd.splat(k[i])
        u0, u1 = simd.fma(load(row, 0, end), key, u0), simd.fma(load(row, 16, end), key, u1)
        u2, u3 = simd.fma(load(row, 32, end), key, u2), simd.fma(load(row, 48, end), key, u3)
    u0, u1 = (load(v, 0, end) - u0 * alpha) * beta, (load(v, 16, end) - u1 * alpha) * beta
    u2, u3 = (load(v, 32, end) - u2 * alpha) * beta, (load(v, 48, end) - u3 * alpha) * beta
    for i in range(rows):
        row, key, query = state + i * pitch, simd.splat(k[i]), simd.splat(q[i])
        s0, s1 = simd.fma(key, u0, load(row, 0, end) * alpha), simd.fma(key, u1, load(row, 16, end) * alpha)
        s2, s3 = simd.fma(key, u2, load(row, 32, end) * alpha), simd.fma(key, u3, load(row, 48, end) * alpha)
        o0, o1, o2, o3 = (
            simd.fma(query, s0, o0),
            simd.fma(query, s1, o1),
            simd.fma(query, s2, o2),
            simd.fma(query, s3, o3),
        )
        _store_four(row, end, s0, s1, s2, s3)
    _store_four(out, end, o0, o1, o2, o3)


@jit(forceinline=True)
def _store_four(row: Any, end: int, first: Any, second: Any, third: Any, fourth: Any) -> None:
    store(row, 0, end, first)
    store(row, 16, end, second)
    store(row, 32, end, third)
    store(row, 48, end, fourth)


@jit
def _rule(
    part: int, num_parts: int, q_ptr: int, q_head: int, q_token: int, k_ptr: int, k_head: int, k_token: int,
    v_ptr: int, v_head: int, v_token: int, out_ptr: int, out_head: int, out_token: int,
    beta_ptr: int, beta_token: int, log_alpha_ptr: int, log_alpha_token: int,
    state_ptr: int, state_slot: int, state_head: int, pitch: int, slots_ptr: int, starts_ptr: int, fresh_ptr: int,
    num_sequences: int, num_heads: int, group_size: int, key_size: int, value_size: int, normalize: int,
    scratch_ptr: int, part_bytes: int,
) -> None:  # fmt: skip
    q = float32s(scratch_ptr + part * part_bytes)
    k = q + key_size
    for task in range(*share(num_heads * num_sequences, part, num_parts)):
        slot, start, end, fresh = find_sequence((slots_ptr, starts_ptr, fresh_ptr), task % num_sequences)
        head = task // num_sequences
        state = float32s(state_ptr) + (slot * state_slot + head * state_head)
        for token in range(start, end):
            out = floats(out_ptr) + (token * out_token + head * out_head)
            if slot < 0:
                clear(out, value_size)
                continue
            for i in range(key_size if fresh and token == start else 0):
                clear(state + i * pitch, value_size)
            key_head = head // group_size
            _scale_row(q, floats(q_ptr) + (token * q_token + key_head * q_head), key_size, key_size**-0.5, normalize)
            _scale_row(k, floats(k_ptr) + (token * k_token + key_head * k_head), key_size, 1.0, normalize)
            v = floats(v_ptr) + (token * v_token + head * v_head)
            alpha = math.exp(floats(log_alpha_ptr)[token * log_alpha_token + head])
            beta = floats(beta_ptr)[token * beta_token + head]
            for first in range(0, value_size, 64):
                _step(state + first, pitch, q, k, v + first, out + first, alpha, beta, key_size, value_size - first)
