"""The router on the CPU."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu.products import Groups, multiply
from crossrank.kernels.cpu.rows import Rows, round_up, share
from crossrank.kernels.router.reference import LOWEST_LOGIT, SMALLEST_SUM
from crossrank.numerics.pointers import float32s, floats, int32s, load, load_all, store, store_all, tag, tagged, widen
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


class _Rule(NamedTuple):
    sigmoid: int
    renormalize: int
    num_shared: int
    num_groups: int
    top_groups: int


def router_topk(
    logits: Tensor, sigmoid: bool, renormalize: bool, bias: Tensor | None, num_shared: int,
    num_groups: int, top_groups: int, scale: float, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    rule = _Rule(int(sigmoid), int(renormalize), num_shared, num_groups, top_groups)
    _launch(Rows.of(logits), logits.shape[1], rule, bias, scale, weights, ids)


def route(
    x: Tensor, gate: Tensor, logit_bias: Tensor | None, sigmoid: bool, renormalize: bool, bias: Tensor | None,
    num_shared: int, num_groups: int, top_groups: int, scale: float, invariant: bool, weights: Tensor, ids: Tensor,
) -> None:  # fmt: skip
    num_tokens, width = x.shape[0], gate.shape[0]
    logits = Rows(tag(tape.scratch("router logits", 4 * num_tokens * width), torch.float32), width)
    multiply(Rows.of(x), gate, logits, Groups(num_tokens), bias=logit_bias, invariant=invariant)
    rule = _Rule(int(sigmoid), int(renormalize), num_shared, num_groups, top_groups)
    _launch(logits, width, rule, bias, scale, weights, ids)


def _launch(
    logits: Rows, width: int, rule: _Rule, bias: Tensor | None, scale: float, weights: Tensor, ids: Tensor
) -> None:
    num_tokens, num_slots = ids.shape
    num_parts, pitch = threads.num_parts(num_tokens * width * LANES), round_up(width, LANES)
    threads.run(
        _choose, num_parts, logits.tagged, logits.stride, tagged(bias),
        tape.address(weights), weights.stride(0), tape.address(ids), ids.stride(0),
        num_tokens, width - rule.num_shared, num_slots - rule.num_shared, rule, scale,
        tape.scratch("router", num_parts * 12 * pitch), pitch,
    )  # fmt: skip


@jit
def _choose(
    part: int, num_parts: int, logits_ptr: int, logits_stride: int, bias_ptr: int,
    weights_ptr: int, weights_stride: int, ids_ptr: int, ids_stride: int,
    num_tokens: int, num_experts: int, top_k: int, rule: _Rule, scale: float, scratch_ptr: int, pitch: int,
) -> None:  # fmt: skip
    sigmoid, renormalize, num_shared, num_groups, top_groups = rule
    keys = float32s(scratch_ptr) + 3 * part * pitch
    scores = keys + pitch
    group_keys, group_size = scores + pitch, num_experts // num_groups
    for token in range(*share(num_tokens, part, num_parts)):
        logits = floats(logits_ptr) + token * logits_stride
        weights, ids = float32s(weights_ptr) + token * weights_stride, int32s(ids_ptr) + token * ids_stride

        widen(keys, logits, num_experts)
        peaks = simd.splat(-math.inf)
        for i in range(0, num_experts, LANES):
            peaks = simd.maximum(peaks, simd.where(simd.lane_numbers() < num_experts - i, load_all(keys, i), peaks))
        peak, sums = simd.largest(peaks), simd.splat(0.0)
        for i in range(0, num_experts, LANES):
            values = simd.sigmoid(load_all(keys, i)) if sigmoid else simd.exp(load_all(keys, i) - peak)
            sums += simd.where(simd.lane_numbers() < num_experts - i, values, 0.0)
            store_all(scores, i, values)
        divisor = 1.0 if sigmoid else simd.total(sums)
        for i in range(0, num_experts, LANES):
            values = load_all(scores, i) / divisor
            store_all(scores, i, values)
            if bias_ptr:
                values += load(floats(bias_ptr), i, num_experts)
            elif num_groups == 1:
                values = load_all(keys, i)
            store_all(keys, i, simd.maximum(-math.inf, values))  # NaN ranks as -inf
        for group in range(num_groups if num_groups > 1 else 0):
            group_keys[group] = _sum_of_best_two(keys + group * group_size, group_size)

        # An insertion sort that keeps the best keys in `weights`. An equal key never passes an earlier one.
        num_seen = 0
        for group in range(num_groups):
            if num_groups > 1 and _num_better(group_keys, num_groups, group) >= top_groups:
                continue
            for expert in range(group * group_size, (group + 1) * group_size):
                key, slot = keys[expert], min(num_seen, top_k - 1)
                if num_seen < top_k or key > weights[slot]:
                    while slot and key > weights[slot - 1]:
                        weights[slot], ids[slot] = weights[slot - 1], ids[slot - 1]
                        slot -= 1
                    weights[slot], ids[slot] = key, expert
                num_seen += 1

        chosen = 0.0
        for slot in range(top_k):
            chosen += scores[ids[slot]]
        if renormalize and chosen < SMALLEST_SUM:
            widen(keys, logits, num_experts)
            best, chosen = LOWEST_LOGIT, 0.0
            for slot in range(top_k):
                best = max(best, keys[ids[slot]])
            for slot in range(top_k):
                scores[ids[slot]] = math.exp(max(LOWEST_LOGIT, keys[ids[slot]]) - best)
                chosen += scores[ids[slot]]
        for slot in range(top_k):
            weights[slot] = scores[ids[slot]] / (chosen if renormalize else 1.0) * scale
        for i in range(0, num_shared, LANES):
            store(weights + top_k, i, num_shared, simd.sigmoid(load(logits + num_experts, i, num_shared)))
        for i in range(num_shared):
            ids[top_k + i] = num_experts + i


@jit
def _sum_of_best_two(keys: Any, count: int) -> float:
    best = second = -math.inf
    for i in range(count):
        best, second = max(best, keys[i]), max(second, min(best, keys[i]))
    return -math.inf if second == -math.inf else best + second


@jit
def _num_better(keys: Any, count: int, index: int) -> int:
    total = 0
    for other in range(count):
        total += keys[other] >= keys[index] if other < index else keys[other] > keys[index]
    return total
