"""Triton top-k: a warp holds a token's scores as ordered integers, whose maximum is one instruction."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, early_start, sigmoid
from crossrank.kernels.cuda.pairwise import pairwise_sum
from crossrank.kernels.dense.cuda import linear
from crossrank.kernels.router import reference
from crossrank.numerics.cuda import widen
from crossrank.toolchain import target
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

# The interpreter's time goes by the number of programs.
_ROWS = 32 if target.INTERPRETED else 1
_TAKEN = tl.constexpr(-(2**31))


def router_topk(
    logits: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, num_shared: int,
    num_groups: int, top_groups: int, scale: float, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    num_tokens, num_slots = ids.shape
    num_experts = logits.shape[1] - num_shared
    block_groups = next_power_of_2(num_groups)
    block = block_groups * next_power_of_2(num_experts // num_groups)
    _topk[(cdiv(num_tokens, _ROWS),)](
        logits, bias, weights, ids, logits.stride(0), weights.stride(0), ids.stride(0), num_tokens, scale,
        E=num_experts, TOP_K=num_slots - num_shared, SLOTS=num_slots, SIGMOID=sigmoid, RENORMALIZE=renormalize,
        GROUPS=num_groups, TOP_GROUPS=top_groups,
        ROWS=_ROWS, BLOCK_E=block, BLOCK_GROUPS=block_groups, BLOCK_SLOTS=next_power_of_2(num_slots),
        num_warps=min(max(block // 1024, 1), 16), enable_fp_fusion=False, **early_start(logits),
    )  # fmt: skip


def route(
    x: Tensor, gate: Tensor, logit_bias: Tensor | None, sigmoid: bool, renormalize: bool, bias: Tensor | None,
    num_shared: int, num_groups: int, top_groups: int, scale: float, invariant: bool, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    # Aligned rows, for vector loads and stores.
    logits = x.new_empty(len(x), cdiv(len(gate), 16) * 16, dtype=torch.float32)[:, : len(gate)]
    linear(x, gate, logit_bias, invariant, logits)
    router_topk(logits, sigmoid, renormalize, bias, num_shared, num_groups, top_groups, scale, weights, ids)


@triton.jit(do_not_specialize=["num_tokens"])
def _topk(
    logits_ptr, bias_ptr, weights_ptr, ids_ptr, logits_stride, weights_stride, ids_stride, num_tokens, scale,
    E: tl.constexpr, TOP_K: tl.constexpr, SLOTS: tl.constexpr, SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_E: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SLOTS: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert, slot = tl.arange(0, BLOCK_E)[None, :], tl.arange(0, BLOCK_SLOTS)[None, :]
    if GROUPS > 1:  # each group is padded to a power of two, with ids of E
        SIZE: tl.constexpr = E // GROUPS
        PADDED: tl.constexpr = BLOCK_E // BLOCK_GROUPS
        if SIZE < PADDED:
            expert = tl.where(expert % PADDED < SIZE, expert // PADDED * SIZE + expert % PADDED, E)
    logits_ptr += tl.minimum(token, num_tokens - 1) * logits_stride
    await_inputs()
    logits = tl.where(expert < E, widen(tl.load(logits_ptr + expert, expert < E)), float("-inf"))
    largest = tl.max(logits, 1, keep_dims=True)
    total = pairwise_sum(tl.exp(logits - largest))
    if bias_ptr is not None:
        logits = _score(logits, largest, total, SIGMOID) + widen(tl.load(bias_ptr + expert, expert < E))
    elif GROUPS > 1:
        logits = _score(logits, largest, total, SIGMOID)
    keys = tl.where(expert < E, _ordered(logits), _TAKEN)
    if GROUPS > 1:
        keys = _in_best_groups(keys, GROUPS, TOP_GROUPS, BLOCK_GROUPS)

    ids = tl.broadcast_to(E - TOP_K + slot, (ROWS, BLOCK_SLOTS))
    for place in tl.range(TOP_K, loop_unroll_factor=min(TOP_K, 8)):
        best = tl.min(tl.where(keys == tl.max(keys, 1, keep_dims=True), expert, BLOCK_E), 1, keep_dims=True)
        keys = tl.where(expert == best, _TAKEN, keys)
        ids = tl.where(slot == place, best, ids)

    chosen = widen(tl.load(logits_ptr + ids, slot < SLOTS))
    weights = tl.where(slot < TOP_K, _score(chosen, largest, total, SIGMOID), 0.0)
    if RENORMALIZE:
        weights, weights_sum = _shares_and_sum(weights, chosen, slot < TOP_K)
        weights = tl.div_rn(weights, weights_sum)
    weights *= scale
    mask = (token < num_tokens) & (slot < SLOTS)
    tl.store(weights_ptr + token * weights_stride + slot, tl.where(slot < TOP_K, weights, sigmoid(chosen)), mask)
    tl.store(ids_ptr + token * ids_stride + slot, ids, mask)


@device_function
def _in_best_groups(keys, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, BLOCK_GROUPS: tl.constexpr):
    """The keys [rows, experts], with _TAKEN for those outside the best groups."""
    ROWS: tl.constexpr = keys.shape[0]
    PADDED: tl.constexpr = keys.shape[1] // BLOCK_GROUPS
    by_group = tl.reshape(keys, [ROWS, BLOCK_GROUPS, PADDED])
    best = tl.max(by_group, 2)
    is_best = by_group == best[:, :, None]
    second = tl.where(tl.sum(is_best.to(tl.int32), 2) > 1, best, tl.max(tl.where(is_best, _TAKEN, by_group), 2))
    group = tl.arange(0, BLOCK_GROUPS)[None, :]
    sums = tl.where(group < GROUPS, _ordered(_as_float(best) + _as_float(second)), _TAKEN)
    for _ in tl.range(TOP_GROUPS, loop_unroll_factor=min(TOP_GROUPS, 8)):
        first = tl.min(tl.where(sums == tl.max(sums, 1, keep_dims=True), group, BLOCK_GROUPS), 1, keep_dims=True)
        sums = tl.where(group == first, _TAKEN, sums)
    return tl.reshape(tl.where((sums == _TAKEN)[:, :, None], by_group, _TAKEN), [ROWS, BLOCK_GROUPS * PADDED])


@device_function
def _score(logits, largest, total, SIGMOID: tl.constexpr):
    if SIGMOID:
        return sigmoid(logits)
    else:
        return tl.exp(logits - largest) / total


@device_function
def _shares_and_sum(weights, logits, routed):
    total = pairwise_sum(weights)
    if tl.max((total < reference.SMALLEST_SUM).to(tl.int32)) != 0:
        logits = tl.where(routed, tl.maximum(logits, reference.LOWEST_LOGIT), float("-inf"))
        shares = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
        weights = tl.where(total < reference.SMALLEST_SUM, shares, weights)
        total = pairwise_sum(weights)
    return weights, total


@device_function
def _ordered(x):
    """Integers above _TAKEN in the order of the floats, with NaN as -inf and both zeros as one."""
    bits = tl.where(x != x, float("-inf"), x).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@device_function
def _as_float(keys):
    """The reverse of `_ordered`."""
    return tl.where(keys < 0, -keys | _TAKEN, keys).to(tl.float32, bitcast=True)
