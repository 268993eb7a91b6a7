"""Counting and restoring routes on the CPU."""

from torch import Tensor

from crossrank.numerics.pointers import float32s, int32s, int64s
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cpu.jit import jit


def count_routes(ids: Tensor, num_experts: int, keys: Tensor, in_rank: Tensor, counts: Tensor) -> None:
    ids, flags = ids.long(), keys.new_zeros(in_rank.shape)
    outputs = tape.address(keys), tape.address(flags), tape.address(counts)
    tape.run(_count_routes, tape.address(ids), ids.stride(0), *outputs, *ids.shape, num_experts, in_rank.shape[1])
    in_rank.copy_(flags)


@jit
def _count_routes(
    ids_ptr: int, stride: int, keys_ptr: int, flags_ptr: int, counts_ptr: int, num_tokens: int, top_k: int,
    num_experts: int, num_ranks: int,
) -> None:  # fmt: skip
    keys, counts, num_local = int32s(keys_ptr), int32s(counts_ptr), num_experts // num_ranks
    for token in range(num_tokens):
        flags = int32s(flags_ptr) + token * num_ranks
        for place in range(top_k):
            expert, slot = min(int64s(ids_ptr)[token * stride + place], num_experts), token * top_k + place
            keys[slot] = min(expert * top_k + place, num_experts * top_k) if expert >= 0 else -1
            if expert >= 0:
                counts[num_ranks + expert] += 1
            if 0 <= expert < num_experts:
                flags[expert // num_local] = 1
        for rank in range(num_ranks):
            counts[rank] += flags[rank]
    counts[num_ranks + num_experts + 1] = num_tokens


def restore_slots(
    keys: Tensor, weights: Tensor | None, num_rows: Tensor, ids: Tensor, slot_weights: Tensor | None
) -> None:
    strides = keys.stride(0), 0 if weights is None else weights.stride(0)
    tape.run(_restore_slots, *map(tape.address, (keys, weights, num_rows, ids, slot_weights)), *strides, *keys.shape)


@jit
def _restore_slots(
    keys_ptr: int, weights_ptr: int, num_rows_ptr: int, ids_ptr: int, out_ptr: int, keys_stride: int,
    weights_stride: int, height: int, top_k: int,
) -> None:  # fmt: skip
    for row in range(height):
        ids, out = int64s(ids_ptr) + row * top_k, float32s(out_ptr) + row * top_k
        for place in range(top_k):
            ids[place] = -1
            if out_ptr:
                out[place] = 0.0
        for i in range(top_k if row < int32s(num_rows_ptr)[0] else 0):
            key = int32s(keys_ptr)[row * keys_stride + i]
            if key >= 0:
                ids[key % top_k] = key // top_k
                if out_ptr:
                    out[key % top_k] = float32s(weights_ptr)[row * weights_stride + i]
