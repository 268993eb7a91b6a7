"""The delta rule on the CPU. Prefill takes the tokens one by one too: a head's state stays in the cache, and the
recurrence needs fewer operations than the chunked form does.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, Scratch, round_up, row_at, scratch_of, share
from crossrank.kernels.delta.reference import split_packed
from crossrank.kernels.sequences.cpu import Batch, checked_batch, find_sequence
from crossrank.numerics.pointers import clear, float32s, floats, load, store, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


class _States(NamedTuple):
    address: int
    seat_stride: int
    head_stride: int
    pitch: int  # between a state's rows


class _RuleShape(NamedTuple):
    num_sequences: int
    num_heads: int
    group_size: int  # value heads that share a key head
    key_size: int
    value_size: int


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
    seats: Tensor,
    fresh: Tensor | None,
    out: Tensor,
) -> None:
    delta_rule_walk(qkv, b, a, a_log, dt_bias, state, seats, None, fresh, out)


def delta_rule_walk(
    qkv: Tensor, b: Tensor, a: Tensor, a_log: Tensor, dt_bias: Tensor, state: Tensor,
    seats: Tensor, starts: Tensor | None, fresh: Tensor | None, out: Tensor,
) -> None:  # fmt: skip
    gates = torch.empty(2, *b.shape, dtype=torch.float32, device="cpu")
    delta_gates(b, a, a_log, dt_bias, True, gates)
    delta_rule(*split_packed(qkv, state), gates[0], gates[1], state, seats, starts, fresh, True, out)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_alpha: Tensor,
    state: Tensor,
    seats: Tensor,
    starts: Tensor | None,
    fresh: Tensor | None,
    normalize: bool,
    out: Tensor,
) -> None:
    num_seats, num_heads, key_size, value_size = state.shape
    batch = checked_batch(seats, starts, fresh, num_seats, len(q))
    num_parts = threads.num_parts(v.numel() * key_size)
    shape = _RuleShape(len(seats), num_heads, num_heads // q.shape[1], key_size, value_size)
    threads.run(
        _rule, num_parts, *map(Rows.of, (q, k, v, out, beta, log_alpha)),
        _States(tape.address(state), *state.stride()[:3]), batch, shape, int(normalize),
        Scratch.of("delta", num_parts, round_up(2 * key_size * 4, 64)),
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
    part: int, num_parts: int, qs: Rows, ks: Rows, vs: Rows, outs: Rows, betas: Rows, log_alphas: Rows,
    states: _States, batch: Batch, shape: _RuleShape, normalize: int, scratch: Scratch,
) -> None:  # fmt: skip
    num_sequences, num_heads, group_size, key_size, value_size = shape
    q, pitch = float32s(scratch_of(scratch, part)), states.pitch
    k = q + key_size
    for task in range(*share(num_heads * num_sequences, part, num_parts)):
        seat, start, end, fresh = find_sequence(batch, task % num_sequences)
        head = task // num_sequences
        state = float32s(states.address) + (seat * states.seat_stride + head * states.head_stride)
        for token in range(start, end):
            out = row_at(outs, token, head)
            if seat < 0:
                clear(out, value_size)
                continue
            for i in range(key_size if fresh and token == start else 0):
                clear(state + i * pitch, value_size)
            key_head = head // group_size
            _scale_row(q, row_at(qs, token, key_head), key_size, key_size**-0.5, normalize)
            _scale_row(k, row_at(ks, token, key_head), key_size, 1.0, normalize)
            v = row_at(vs, token, head)
            alpha = math.exp(row_at(log_alphas, 0, token)[head])
            beta = row_at(betas, 0, token)[head]
            for first in range(0, value_size, 64):
                _step(state + first, pitch, q, k, v + first, out + first, alpha, beta, key_size, value_size - first)
