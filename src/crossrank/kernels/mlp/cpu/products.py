"""Products whose second operand is [depth, width]: transposed weights, and both products of a backward pass.

That operand's columns lie along the lanes. A *panel* of it is packed as the register tiles want it, and the first
operand's elements are broadcast against the panel. Every sum runs along the depth in order, whatever the threads.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu import tiles
from crossrank.kernels.cpu.groups import Groups, group_rows
from crossrank.kernels.cpu.products import multiply
from crossrank.kernels.cpu.rows import Rows, Scratch, round_up, row_at, scratch_of, share
from crossrank.kernels.cpu.tiles import TILE_ROWS
from crossrank.kernels.mlp.cpu import lanes
from crossrank.numerics.pointers import clear, copy, float32s, int32s, load, load_all, prefetch, store, store_all, widen
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import HAS_BF16_DOT, LANES

_DEPTH, _COLUMNS, _ROWS = 128, 512, 128  # a panel and its sums then take half of a 1 MiB cache
_VECTOR = TILE_ROWS * LANES  # the sums lie as [tile of rows][vector][TILE_ROWS][16]
_PANEL_WORDS, _SUMS_WORDS = (_DEPTH + 1) * _COLUMNS, _ROWS * _COLUMNS
_FEW_ROWS = 3  # up to which packing costs more than it saves
_ROWS_AHEAD = 8


class _Shape(NamedTuple):
    num_experts: int
    height: int  # the first operand's columns
    width: int
    paired: int


def plan_products(sizes: Tensor, num_rows: int, itemsize: int, plan: Tensor) -> None:
    """The threads need none."""


def expert_product(
    x: Tensor, weight: Tensor, bias: Tensor | None, sizes: Tensor, plan: Tensor, row_to_slot: Tensor | None,
    top_k: int, transposed: bool, out: Tensor,
) -> None:  # fmt: skip
    groups, slots = Groups(len(out), tape.address(sizes)), tape.address(row_to_slot)
    if not transposed:
        return multiply(Rows.of(x), weight, Rows.of(out), groups, bias=bias, row_to_slot=slots, top_k=top_k)
    num_experts, depth, width = weight.shape
    num_parts, pitch = threads.num_parts(len(out) * depth * width), round_up(depth, 2 * LANES) + LANES
    threads.run(
        _product, num_parts, *map(Rows.of, (x, weight, bias, out)), groups,
        _Shape(num_experts, depth, width, _is_paired(x)), slots, top_k, pitch,
        Scratch.of("panels", num_parts, 4 * (_PANEL_WORDS + _SUMS_WORDS + _ROWS * pitch)),
    )  # fmt: skip


def expert_outer(a: Tensor, b: Tensor, sizes: Tensor, out: Tensor) -> None:
    num_parts = threads.num_parts(out.numel() + a.numel() * b.shape[1])
    threads.run(
        _outer, num_parts, *map(Rows.of, (a, b, out)), Groups(len(a), tape.address(sizes)),
        _Shape(len(out), a.shape[1], b.shape[1], _is_paired(a)),
        Scratch.of("panels", num_parts, 4 * (2 * _PANEL_WORDS + _SUMS_WORDS)),
    )  # fmt: skip


def _is_paired(x: Tensor) -> int:
    return int(HAS_BF16_DOT and x.dtype == torch.bfloat16)


@jit
def _pack(panel: Any, source: Any, stride: int, depth: int, width: int, paired: int) -> int:
    """Writes [vector][words + 1][16], where the spare word keeps the vectors in different cache sets; returns words."""
    words, zero = (depth + 3) // 4 * 2 if paired else depth, simd.splat(0.0)
    for word in range(words):
        k = word << paired
        first, second = source + k * stride, source + (k + 1) * stride
        for i in range(0, width, LANES):
            prefetch(first, _ROWS_AHEAD * stride + i)
            values = load(first, i, width) if k < depth else zero
            if paired:
                prefetch(second, _ROWS_AHEAD * stride + i)
                values = lanes.paired_words(values, load(second, i, width) if k + 1 < depth else zero)
            store_all(panel, i * (words + 1) + word * LANES, values)
    return words


@jit
def _tile(
    sums: Any, a: Any, a_row: int, a_step: int, num_rows: int, panel: Any, words: int, width: int, accumulate: bool,
    paired: int,
) -> None:  # fmt: skip
    last, pitch, count = min(num_rows, TILE_ROWS) - 1, (words + 1) * LANES, (width + LANES - 1) // LANES
    if paired:
        tiles.multiply_pairs(sums, _VECTOR, a, a_row, a_step, last, panel, pitch, count, words, accumulate, panel, 0)
    else:
        tiles.multiply(sums, _VECTOR, a, a_row, a_step, last, panel, pitch, count, words, accumulate, panel, 0)


@jit(forceinline=True)
def _sums_of(sums: Any, row: int) -> Any:
    """The row's column i, a multiple of 16, lies i · TILE_ROWS further on."""
    return sums + ((row - row % TILE_ROWS) * _COLUMNS + row % TILE_ROWS * LANES)


@jit
def _few_rows(sums: Any, x: Any, pitch: int, count: int, weight: Any, stride: int, depth: int, width: int) -> None:
    """Reads the weight once, four rows at a time. x is float32, padded with zeros."""
    clear(sums, TILE_ROWS * _COLUMNS)
    zero = simd.splat(0.0)
    for k in range(0, depth, 4):
        w = weight + k * stride
        for i in range(0, width, LANES):
            for ahead in range(_ROWS_AHEAD, _ROWS_AHEAD + 4):
                prefetch(w, ahead * stride + i)
            w0, w1 = load(w, i, width), load(w + stride, i, width) if k + 1 < depth else zero
            w2 = load(w + 2 * stride, i, width) if k + 2 < depth else zero
            w3 = load(w + 3 * stride, i, width) if k + 3 < depth else zero
            for row in range(count):
                a, place = x + (row * pitch + k), i * TILE_ROWS + row * LANES
                total = simd.fma(w1, a[1], simd.fma(w0, a[0], load_all(sums, place)))
                store_all(sums, place, simd.fma(w3, a[3], simd.fma(w2, a[2], total)))


@jit
def _product(
    part: int, num_parts: int, xs: Rows, weights: Rows, biases: Rows, outs: Rows, groups: Groups, shape: _Shape,
    slots_ptr: int, top_k: int, pitch: int, scratch: Scratch,
) -> None:  # fmt: skip
    num_experts, depth, width, paired = shape
    panel = float32s(scratch_of(scratch, part))
    sums = panel + _PANEL_WORDS
    staged = sums + _SUMS_WORDS
    job = position = 0
    for expert in range(num_experts):
        start, end, position = group_rows(groups, expert, position)
        for first in range(start, end, _ROWS):
            count, is_staged = min(_ROWS, end - first), False
            for column in range(0, width, _COLUMNS):
                job += 1
                if job % num_parts != part:
                    continue
                for row in range(0 if is_staged else count):
                    source = row_at(xs, 0, int32s(slots_ptr)[first + row] // top_k if slots_ptr else first + row)
                    clear(staged + row * pitch, pitch)
                    if paired and count > _FEW_ROWS:
                        copy(staged + row * pitch, source, depth)
                    else:
                        widen(staged + row * pitch, source, depth)
                is_staged, columns = True, min(_COLUMNS, width - column)
                weight, stride = row_at(weights, expert, 0) + column, weights.stride
                if count <= _FEW_ROWS or not depth:
                    clear(sums, 0 if depth else _SUMS_WORDS)
                    _few_rows(sums, staged, pitch, count, weight, stride, depth, columns)
                for k in range(0, depth if count > _FEW_ROWS else 0, _DEPTH):
                    words = _pack(panel, weight + k * stride, stride, min(_DEPTH, depth - k), columns, paired)
                    for row in range(0, count, TILE_ROWS):
                        a = staged + (row * pitch + (k >> paired))
                        _tile(_sums_of(sums, row), a, pitch, 1, count - row, panel, words, columns, k > 0, paired)
                for row in range(count):
                    for i in range(0, columns, LANES):
                        total = load_all(_sums_of(sums, row), i * TILE_ROWS)
                        if biases.tagged:
                            total += load(row_at(biases, 0, expert) + column, i, columns)
                        store(row_at(outs, 0, first + row) + column, i, columns, total)


@jit
def _outer(
    part: int, num_parts: int, a: Rows, b: Rows, outs: Rows, groups: Groups, shape: _Shape, scratch: Scratch
) -> None:
    num_experts, height, width, paired = shape
    panel = float32s(scratch_of(scratch, part))
    left = panel + _PANEL_WORDS
    sums = left + _PANEL_WORDS
    low, high = share((height + _ROWS - 1) // _ROWS, part, num_parts)
    position = 0
    for expert in range(num_experts):
        start, end, position = group_rows(groups, expert, position)
        for column in range(0, width, _COLUMNS):
            columns = min(_COLUMNS, width - column)
            for first in range(low * _ROWS, min(high * _ROWS, height), _ROWS):
                count = min(_ROWS, height - first)
                for k in range(start, end, _DEPTH):
                    depth = min(_DEPTH, end - k)
                    words = _pack(left, row_at(a, 0, k) + first, a.stride, depth, count, paired)
                    if first == low * _ROWS or end - start > _DEPTH:  # else it is packed already
                        _pack(panel, row_at(b, 0, k) + column, b.stride, depth, columns, paired)
                    for row in range(0, count, TILE_ROWS):
                        rows = left + (row // LANES * LANES * (words + 1) + row % LANES)
                        place = _sums_of(sums, row)
                        _tile(place, rows, 1, LANES, count - row, panel, words, columns, k > start, paired)
                for row in range(count):
                    for i in range(0, columns, LANES):
                        total = load_all(_sums_of(sums, row), i * TILE_ROWS) if start < end else simd.splat(0.0)
                        store(row_at(outs, expert, first + row) + column, i, columns, total)
