"""Counting and restoring routes in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_ROWS = tl.constexpr(64)


def count_routes(ids: Tensor, num_experts: int, keys: Tensor, in_rank: Tensor, counts: Tensor) -> None:
    (num_tokens, top_k), num_ranks = ids.shape, in_rank.shape[1]
    _count_routes[(cdiv(num_tokens, _ROWS.value),)](
        ids, keys, in_rank.view(torch.uint8), counts, ids.stride(0), num_tokens, num_experts, num_ranks, top_k,
        next_power_of_2(num_ranks), next_power_of_2(top_k), **launch_options(ids),
    )  # fmt: skip


def restore_slots(
    keys: Tensor, weights: Tensor | None, num_rows: Tensor, ids: Tensor, slot_weights: Tensor | None
) -> None:
    (height, top_k), strides = keys.shape, (keys.stride(0), 0 if weights is None else weights.stride(0))
    _restore_slots[(cdiv(height, _ROWS.value),)](
        keys, weights, num_rows, ids, slot_weights, *strides, height, top_k, next_power_of_2(top_k),
        **launch_options(keys),
    )  # fmt: skip


@triton.jit(do_not_specialize=["num_tokens"])
def _count_routes(
    ids_ptr, keys_ptr, in_rank_ptr, counts_ptr, stride, num_tokens,
    E: tl.constexpr, R: tl.constexpr, TOP_K: tl.constexpr, RANKS: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    """Sums of integers don't depend on the order of the atomics."""
    token = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    place, rank = tl.arange(0, SLOTS)[None, :], tl.arange(0, RANKS)
    mask = (token[:, None] < num_tokens) & (place < TOP_K)
    await_inputs()
    expert = tl.maximum(tl.minimum(tl.load(ids_ptr + token[:, None] * stride + place, mask, -1), E), -1).to(tl.int32)
    keys = tl.where(expert < 0, -1, tl.minimum(expert * TOP_K + place, E * TOP_K))
    tl.store(keys_ptr + token[:, None] * TOP_K + place, keys, mask)
    tl.atomic_add(counts_ptr + R + expert, 1, expert >= 0, sem="relaxed")
    home = tl.where(expert >= 0, expert // (E // R), R)
    flags = tl.max((home[:, :, None] == rank[None, None, :]).to(tl.int32), 1)
    inside = (token[:, None] < num_tokens) & (rank[None, :] < R)
    tl.store(in_rank_ptr + token[:, None] * R + rank[None, :], flags.to(tl.uint8), inside)
    tl.atomic_add(counts_ptr + rank, tl.sum(flags, 0), rank < R, sem="relaxed")
    tl.store(counts_ptr + R + E + 1, num_tokens, tl.program_id(0) == 0)


@triton.jit(do_not_specialize=["height"])
def _restore_slots(
    keys_ptr, weights_ptr, num_rows_ptr, ids_ptr, out_ptr, keys_stride, weights_stride, height,
    TOP_K: tl.constexpr, SLOTS: tl.constexpr,
):  # fmt: skip
    row, place = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS), tl.arange(0, SLOTS)[None, :]
    await_inputs()
    used = (row < height) & (row < tl.load(num_rows_ptr))
    ids, weights = tl.full((_ROWS, SLOTS), -1, tl.int32), tl.full((_ROWS, SLOTS), 0.0, tl.float32)
    for i in tl.static_range(TOP_K):
        key = tl.load(keys_ptr + row * keys_stride + i, used, -1)[:, None]
        here = (key >= 0) & (key % TOP_K == place)
        ids = tl.where(here, key // TOP_K, ids)
        if weights_ptr is not None:
            weights = tl.where(here, tl.load(weights_ptr + row * weights_stride + i, used, 0.0)[:, None], weights)
    offsets, mask = row[:, None] * TOP_K + place, (row[:, None] < height) & (place < TOP_K)
    tl.store(ids_ptr + offsets, ids.to(tl.int64), mask)
    if weights_ptr is not None:
        tl.store(out_ptr + offsets, weights, mask)
