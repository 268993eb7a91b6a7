"""A tile's rows are heads, or (token, head) pairs. They all share each tile of the cache, which is loaded once and
serves as keys and as values. Latent and rotary key are separate tiles, so that neither is padded.

The invariant form never splits a context: decode is a prefill of one token a sequence.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from crossrank.kernels.attention.cuda.parts import (
    Parts,
    find_part,
    merge,
    most_parts,
    part_range,
    store_part,
    store_span,
)
from crossrank.kernels.attention.cuda.softmax import (
    LOG2_E,
    Outputs,
    add_tile,
    as_cache,
    empty_softmax,
    load_pages,
    load_tile,
    pages_are_valid,
    store_result,
    tile_rows,
)
from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.kernels.latent.cuda import tiles
from crossrank.kernels.sequences.cuda import find_tile, max_tiles
from crossrank.numerics.cuda import dot
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.jit import Constants, Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


@dataclass(frozen=True, repr=False)
class _Form(Constants):
    heads: int
    latent: int
    rotary: int
    page: int
    block_m: int  # queries
    block_n: int  # places of the context
    block_l: int
    block_r: int
    invariant: bool


def _form(cache, out, tile, invariant=False):
    (_, num_heads, latent_size), (_, page_size, width) = out.shape, cache.shape
    sizes = latent_size, width - latent_size
    blocks = (max(16 if cache.element_size() == 4 else 64, next_power_of_2(size)) for size in sizes)
    return _Form(num_heads, *sizes, page_size, tile.rows, tile.places, *blocks, invariant)


def latent_decode(q, cache, page_table, lengths, scale, out, lse, invariant=False):
    if invariant:
        starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        latent_prefill(q, cache, page_table, lengths, starts, scale, out, lse, invariant)
        return
    limits = limits_of(q.device)
    tile = tiles.for_decode(q.shape[1], q.dtype, limits)
    form, num_head_tiles = _form(cache, out, tile), cdiv(q.shape[1], tile.rows)
    budget = max(1, tile.resident * limits.multiprocessors // num_head_tiles)
    parts = Parts.empty(q, form.block_l, most_parts(len(q), page_table.shape[1] * form.page, budget))
    _latent_parts[(len(parts.sums) * num_head_tiles,)](
        Strided.of(q), as_cache(cache), page_table, lengths, parts, len(q), page_table.shape[1], len(cache), budget,
        scale * LOG2_E, form, num_warps=tile.num_warps, num_stages=tile.num_stages, **launch_options(q),
    )  # fmt: skip
    merge(parts, Outputs.of(None, out, lse, None), budget)


def latent_prefill(q, cache, page_table, lengths, starts, scale, out, lse, invariant=False):
    tile = tiles.for_prefill(q.dtype, limits_of(q.device))
    _latent_prefill[(max_tiles(len(q) * q.shape[1], len(lengths), tile.rows),)](
        Strided.of(q), as_cache(cache), page_table, lengths, starts, Outputs.of(None, out, lse, None),
        len(q), len(lengths), page_table.shape[1], len(cache), scale * LOG2_E, _form(cache, out, tile, invariant),
        num_warps=tile.num_warps, num_stages=tile.num_stages, enable_fp_fusion=not invariant,
    )  # fmt: skip


@device_function
def _load_halves(row_ptrs, live, F: tl.constexpr):
    latent = load_tile(row_ptrs, live, F.latent, F.block_l, True)
    return latent, load_tile(row_ptrs + F.latent, live, F.rotary, F.block_r, True)


@device_function
def _attend(q_ptrs, q_live, cache, table_ptr, start, end, visible, scale, F: tl.constexpr):
    """The online softmax over the places from `start`, a multiple of a tile, up to `end`.

    A row sees those below `visible`. Beside a score's 1088 multiply-adds its mask is free, so there is one loop.
    """
    q_latent, q_rotary = _load_halves(q_ptrs, q_live, F)
    state = empty_softmax(F.block_m, F.block_l)
    # Page numbers are read a step early, so that the tile loads depend on no load of their own step and pipeline.
    pages = load_pages(table_ptr, start, end, F.page, F.block_n)
    for first in range(start, end, F.block_n):
        places = first + tl.arange(0, F.block_n)
        latent, key = _load_halves(tile_rows(cache.ptr, cache.strides, pages, first, F), places < end, F)
        pages = load_pages(table_ptr, first + F.block_n, end, F.page, F.block_n)
        scores = dot(q_rotary, tl.trans(key), tl.full([q_rotary.shape[0], F.block_n], 0, tl.float32))
        scores = dot(q_latent, tl.trans(latent), scores) * scale
        state = add_tile(state, tl.where(places[None, :] < visible, scores, -float("inf")), latent, F.invariant)
    return state


@triton.jit(do_not_specialize=["table_ptr", "lengths_ptr", "num_sequences", "table_width", "num_pages", "budget"])
def _latent_parts(
    queries, cache, table_ptr, lengths_ptr, parts, num_sequences, table_width, num_pages, budget, scale, F: tl.constexpr
):
    # A part's tiles of heads are neighbours, so that they find each other's loads in L2.
    TILES: tl.constexpr = (F.heads + F.block_m - 1) // F.block_m
    part, head_tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    await_inputs()
    sequence, length, first_part, num_parts = find_part(
        part, lengths_ptr, num_sequences, table_width * F.page, budget, 0
    )
    if num_parts == 0:
        return
    if (part == first_part) & (head_tile == 0):
        store_span(parts, sequence, first_part, num_parts)

    heads = head_tile.to(tl.int64) * F.block_m + tl.arange(0, F.block_m)
    q_ptrs = queries.ptr + sequence * queries.strides[0] + heads[:, None] * queries.strides[1]
    start, end = part_range(part - first_part, num_parts, 0, length, F.block_n)
    table_ptr += sequence * table_width
    valid = pages_are_valid(table_ptr, start, end, table_width, num_pages, F.page)
    end = tl.where(valid, end, 0)
    acc, peak, total = _attend(q_ptrs, heads < F.heads, cache, table_ptr, start, end, end, scale, F)
    store_part(parts, part * F.heads + heads, heads < F.heads, acc, peak, tl.where(valid, total, float("nan")))


@triton.jit(
    do_not_specialize=[
        "table_ptr",
        "lengths_ptr",
        "starts_ptr",
        "num_tokens",
        "num_sequences",
        "table_width",
        "num_pages",
    ]
)
def _latent_prefill(
    queries, cache, table_ptr, lengths_ptr, starts_ptr, outputs, num_tokens, num_sequences, table_width, num_pages,
    scale, F: tl.constexpr,
):  # fmt: skip
    # Late tokens see the most, so their tiles go first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    sequence, start, count, first_row = find_tile(program, starts_ptr, num_sequences, num_tokens, F.heads, F.block_m)
    if first_row >= count * F.heads:
        return
    rows = first_row + tl.arange(0, F.block_m)
    tokens, heads, live = start + rows // F.heads, (rows % F.heads).to(tl.int64), rows < count * F.heads
    q_ptrs = queries.ptr + (tokens * queries.strides[0] + heads * queries.strides[1])[:, None]

    length = tl.load(lengths_ptr + sequence)
    context = length - count
    end = tl.minimum(context + (first_row + F.block_m - 1) // F.heads + 1, length)
    table_ptr += sequence * table_width
    valid = pages_are_valid(table_ptr, 0, end, table_width, num_pages, F.page)
    end = tl.where(valid, tl.maximum(end, 0), 0).to(tl.int32)
    visible = tl.maximum(tl.minimum(context + rows // F.heads + 1, end), 0).to(tl.int32)[:, None]
    acc, peak, total = _attend(q_ptrs, live, cache, table_ptr, 0, end, visible, scale, F)
    total = tl.where(valid, total, float("nan"))
    store_result(acc, peak, total, tokens, heads, tl.arange(0, F.block_l), live, outputs, F.latent)
