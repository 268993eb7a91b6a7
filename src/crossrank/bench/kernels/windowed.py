"""gpt-oss's windowed attention: 64 query and 8 KV heads of 64 with sinks, in pages of 64."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.attention import shuffled_pages
from crossrank.bench.kernels.case import Case, normal, rotation, sizes
from crossrank.kernels.attention.reference import paged_decode, paged_prefill

HEADS, KV_HEADS, SIZE, PAGE = 64, 8, 64, 64
TOKEN_BYTES = 2 * KV_HEADS * SIZE * 2  # of keys and values


def decode(options: Options) -> Iterator[Case]:
    shapes = [(1, 128), (64, 128), (64, 4096)]
    return (_decode(options, *shape) for shape in sizes(options, shapes, [(1, 128), (8, 128)], [(2, 32)]))


def prefill(options: Options) -> Iterator[Case]:
    shapes = [(8192, 128), (8192, 4096)]
    return (_prefill(options, *shape) for shape in sizes(options, shapes, [(1024, 128)], [(64, 32)]))


def _decode(options: Options, batch: int, window: int) -> Case:
    """As in the engine, only the pages in the window exist, and it begins within the first."""
    length, num_held = 16384 + PAGE // 2, window // PAGE + 1
    held = shuffled_pages(options, batch, num_held * PAGE, PAGE)
    table = torch.cat([held.new_full((batch, length // PAGE + 1 - num_held), -1), held], 1)
    lengths, sinks = table.new_full((batch,), length), normal(options, HEADS)

    def reference(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        out = torch.empty_like(q[:1])
        paged_decode(q[:1], k_cache, v_cache, table[:1], lengths[:1], SIZE**-0.5, None, out, None, window, sinks)
        return out

    def make() -> list[Tensor]:
        return [normal(options, batch, HEADS, SIZE), *normal(options, 2, held.numel(), PAGE, KV_HEADS, SIZE)]

    num_bytes = batch * (window * TOKEN_BYTES + 2 * HEADS * SIZE * 2)
    ours = partial(kernels.paged_decode, page_table=table, lengths=lengths, window=window, sinks=sinks)
    return Case(f"batch {batch}, window {window}", rotation(options, make, num_bytes), ours, reference, num_bytes)


def _prefill(options: Options, length: int, window: int) -> Case:
    table, sinks = shuffled_pages(options, 1, length, PAGE), normal(options, HEADS)
    starts = table.new_tensor([0, length])

    def reference(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        out, first = torch.empty_like(q[:512]), starts.clamp(max=512)
        paged_prefill(q, k_cache, v_cache, table, first[1:], first, SIZE**-0.5, None, out, None, window, sinks)
        return out

    q, caches = normal(options, length, HEADS, SIZE), normal(options, 2, table.numel(), PAGE, KV_HEADS, SIZE)
    ours = partial(
        kernels.paged_prefill, page_table=table, lengths=starts[1:], starts=starts, window=window, sinks=sinks
    )
    num_pairs = length * window - window * (window - 1) // 2
    work = 2 * q.nbytes + length * TOKEN_BYTES, 4 * num_pairs * HEADS * SIZE
    return Case(f"{length} tokens, window {window}", [[q, *caches]], ours, reference, *work)
