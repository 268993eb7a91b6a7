"""The gates and the q/k map."""

import triton
import triton.language as tl

from crossrank.kernels.cuda import sigmoid
from crossrank.numerics.cuda import widen
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def delta_gates(b, a, a_log, dt_bias, log, out):
    _gates[(cdiv(b.numel(), 512),)](
        b, b.stride(0), a, a.stride(0), a_log, dt_bias, out, len(b), b.shape[1], log, 512, enable_fp_fusion=True
    )


def qk_map(q, k, out):
    _, num_tokens, num_heads, size = out.shape
    block_k = next_power_of_2(size)
    block_h = max(1, 1024 // block_k)
    _qk_map[(num_tokens, cdiv(num_heads, block_h))](
        q, q.stride(), k, k.stride(), out, size**-0.5, num_heads, num_heads // q.shape[1], size, block_h, block_k,
        enable_fp_fusion=True,
    )  # fmt: skip


@device_function
def load_gates(b_ptrs, a_ptrs, a_log_ptrs, dt_bias_ptrs, mask):
    """Returns β and log α."""
    b, a_log = widen(tl.load(b_ptrs, mask)), widen(tl.load(a_log_ptrs, mask))
    x = widen(tl.load(a_ptrs, mask)) + widen(tl.load(dt_bias_ptrs, mask))
    small = tl.exp(-tl.abs(x))
    # 1 + small loses the low bits of a small number, so there the series gives log(1 + small).
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small / 5))))
    softplus = tl.maximum(x, 0.0) + tl.where(small < 0.06, series, tl.log(1 + small))
    return sigmoid(b), -tl.exp(a_log) * softplus


@triton.jit(do_not_specialize=["num_tokens"])
def _gates(
    b_ptr, b_stride, a_ptr, a_stride, a_log_ptr, dt_bias_ptr, out_ptr, num_tokens,
    HEADS: tl.constexpr, LOG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tokens, heads = offsets // HEADS, offsets % HEADS
    inside = tokens < num_tokens
    beta, log_alpha = load_gates(
        b_ptr + tokens * b_stride + heads,
        a_ptr + tokens * a_stride + heads,
        a_log_ptr + heads,
        dt_bias_ptr + heads,
        inside,
    )
    tl.store(out_ptr + offsets, beta, inside)
    tl.store(out_ptr + num_tokens.to(tl.int64) * HEADS + offsets, log_alpha if LOG else tl.exp(log_alpha), inside)


@triton.jit
def _qk_map(
    q_ptr, q_strides, k_ptr, k_strides, out_ptr, scale,
    HEADS: tl.constexpr, GROUP: tl.constexpr, K: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token, num_tokens = tl.program_id(0).to(tl.int64), tl.num_programs(0).to(tl.int64)
    heads, dims = (
        tl.program_id(1).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None],
        tl.arange(0, BLOCK_K)[None, :],
    )
    inside = (heads < HEADS) & (dims < K)
    q = widen(tl.load(q_ptr + token * q_strides[0] + heads // GROUP * q_strides[1] + dims, inside))
    k = widen(tl.load(k_ptr + token * k_strides[0] + heads // GROUP * k_strides[1] + dims, inside))
    out_ptrs = out_ptr + (token * HEADS + heads) * K + dims
    tl.store(out_ptrs, q * scale, inside)
    tl.store(out_ptrs + num_tokens * (HEADS * K), k, inside)
