"""Rows times a quantised weight, or each expert's. As the plain product does, it walks two halves at once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.cpu.groups import Gating, Groups, bias_rows, finish, group_rows
from crossrank.kernels.cpu.rows import Rows, Scratch, row_at, scratch_of, share
from crossrank.kernels.weight.cpu import dots
from crossrank.kernels.weight.cpu.decoders import USUAL_ZERO, Decoder
from crossrank.kernels.weight.cpu.staging import Staged, stage
from crossrank.kernels.weight.cpu.tiles import SUMS, TOKENS, tile_product
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import float32s, floats, int32s, int64s, is_float32, load_all, tag
from crossrank.numerics.quantized import CHUNK
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_STAGED_BYTES = 256 << 10  # of the tokens that meet a panel before the next, so that they stay in the cache
_MOST_TOKENS = 512


class Panels(NamedTuple):
    data: int
    scales: int  # tagged
    zeros: int
    num_panels: int  # in each matrix
    num_chunks: int
    block_chunks: int  # that share a scale
    num_blocks: int

    @staticmethod
    def of(weight: Storage) -> "Panels":
        (data, scales, *_), block = weight.codes.tensors, weight.codes.scheme.block[1]
        num_chunks = -(-weight.shape[-1] // CHUNK)
        tagged = tag(tape.address(scales), scales.dtype if scales.is_floating_point() else torch.float32)
        sizes = data.shape[1] // LANES, num_chunks, block // CHUNK or num_chunks, scales.shape[2]
        return Panels(tape.address(data), tagged, tape.address(weight.codes.zeros), *sizes)


def multiply(
    x: Rows,
    weight: Storage,
    out: Rows,
    groups: Groups,
    bias: Tensor | None,
    gating: Sequence[float],
    row_to_slot: int,
    top_k: int,
) -> None:
    format, _, _, has_zeros = weight.codes.scheme
    num_experts, (height, depth) = len(weight.codes.data), weight.shape[-2:]
    rounded = dots.HAS_INTEGER_DOT and weight.quantize_activations and format != "fp8" and not is_float32(x.tagged)
    number_bytes, factor = dots.operand_bytes(format) if rounded else 4, -1 if has_zeros else -USUAL_ZERO[format]
    if row_to_slot:
        staged = stage(x, Groups(groups.num_rows // top_k), 1, depth, number_bytes, factor)
    else:
        staged = stage(x, groups, num_experts, depth, number_bytes, factor)
    batch = max(min(_STAGED_BYTES // staged.pitch, _MOST_TOKENS) // TOKENS, 4) * TOKENS
    num_parts = threads.num_parts(height * depth * groups.num_rows // 2)
    threads.run(
        _kernel(Decoder(format, has_zeros), rounded), num_parts, staged, Panels.of(weight), out, groups, num_experts,
        height, batch, bias_rows(bias), Gating.of(gating), row_to_slot, top_k,
        Scratch.of("panel sums", num_parts, 4 * TOKENS * SUMS + 8 * _MOST_TOKENS),
    )  # fmt: skip


@functools.cache
def _kernel(decoder: Decoder, rounded: bool) -> Any:
    tile, chunk_bytes = tile_product(decoder, rounded), decoder.chunk_bytes

    @jit(variant=(decoder, rounded))
    def products(
        sums: Any, panels: Panels, first: int, second: int, tokens: Any, count: int, ahead: int
    ) -> None:  # fmt: skip
        data, scales, zeros, _, num_chunks, block_chunks, num_blocks = panels
        tile(
            sums, data, floats(scales), zeros, first, second, num_chunks, block_chunks, num_blocks, tokens, count, ahead
        )

    @jit(variant=(decoder, rounded))
    def multiply(
        part: int, num_parts: int, staged: Staged, panels: Panels, outs: Rows, groups: Groups, num_experts: int,
        height: int, batch: int, biases: Rows, gating: Gating, slots_ptr: int, top_k: int, scratch: Scratch,
    ) -> None:  # fmt: skip
        sums, slots = float32s(scratch_of(scratch, part)), int32s(slots_ptr)
        tokens = int64s(scratch_of(scratch, part) + 4 * TOKENS * SUMS)
        half = height // 2 if gating.alpha else min((panels.num_panels + 1) // 2 * LANES, height)
        num_pairs, shift, panel_bytes = (half + LANES - 1) // LANES, half % LANES, panels.num_chunks * chunk_bytes

        # A pair of panels costs one unit for each tile of tokens. A part takes the pairs that start in its share.
        units = position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            units += (end - start + TOKENS - 1) // TOKENS * num_pairs
        low, high = share(units, part, num_parts)

        position = 0
        for expert in range(num_experts):
            start, end, position = group_rows(groups, expert, position)
            bias, base, last = (
                row_at(biases, 0, expert),
                expert * panels.num_panels,
                (expert + 1) * panels.num_panels - 1,
            )
            for first in range(start, end, batch):
                count = min(batch, end - first)
                num_tiles = (count + TOKENS - 1) // TOKENS
                first_pair = max((low + num_tiles - 1) // num_tiles, 0)
                end_pair = min((high + num_tiles - 1) // num_tiles, num_pairs)
                low, high = low - num_tiles * num_pairs, high - num_tiles * num_pairs
                for token in range(count):
                    row = slots[first + token] // top_k if slots else first + token
                    tokens[token] = staged.address + expert * staged.group_pitch + row * staged.pitch
                for pair in range(first_pair, end_pair):
                    second = min(base + half // LANES + pair, last)
                    for token in range(0, count, TOKENS):
                        size = min(count - token, TOKENS)
                        ahead = panel_bytes + min(token // TOKENS * 64 * panels.num_chunks, panel_bytes)
                        products(sums, panels, base + pair, second, tokens + token, size, ahead)
                        if shift:  # the second half's 16 rows run on into the following panel
                            following = min(second + 1, last)
                            products(sums + 2 * LANES, panels, following, following, tokens + token, size, ahead)
                        for t in range(size):
                            left, right = load_all(sums, t * SUMS), load_all(sums, t * SUMS + LANES + shift)
                            out = row_at(outs, expert, first + token + t)
                            finish(out, left, right, bias, pair * LANES, half, height, gating)

    return multiply
