"""Cache writes and page copies on the CPU."""

import array

from torch import Tensor

from crossrank.kernels.cpu.paged import cache_numbers, cached_head
from crossrank.kernels.cpu.rows import Rows, check_indices, share
from crossrank.numerics.pointers import copy, floats, int64s, tagged
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    check_slots(slots, k_cache)
    write(k, k_cache, slots)
    write(v, v_cache, slots)


def check_slots(slots: Tensor, cache: Tensor) -> None:
    check_indices("slots", slots, cache.shape[0] * cache.shape[1], slots)


def write(x: Tensor, cache: Tensor, slots: Tensor) -> None:
    tensors = *Rows.of(x), *cache_numbers(cache), tape.address(slots)
    threads.run(_write, threads.num_parts(x.numel()), *tensors, cache.shape[1], *x.shape)


@jit
def _write(
    part: int, num_parts: int, x_ptr: int, x_head: int, x_token: int,
    cache_ptr: int, cache_page: int, cache_place: int, cache_head: int,
    slots_ptr: int, page_size: int, num_tokens: int, num_heads: int, size: int,
) -> None:  # fmt: skip
    cache = cache_ptr, cache_page, cache_place, cache_head
    for token in range(*share(num_tokens, part, num_parts)):
        slot = int64s(slots_ptr)[token]
        if slot >= 0:
            for head in range(num_heads):
                source = floats(x_ptr) + (token * x_token + head * x_head)
                copy(cached_head(cache, slot // page_size, slot % page_size, head), source, size)


def copy_pages(sources: list[Tensor], src_pages: Tensor, targets: list[Tensor], dst_pages: Tensor) -> None:
    check_indices("source pages", src_pages, sources[0].shape[0], dst_pages)
    check_indices("destination pages", dst_pages, targets[0].shape[0], dst_pages)
    layers = array.array("q")
    for source, target in zip(sources, targets, strict=True):
        layers.extend((tagged(source), source.stride(0), tagged(target), target.stride(0)))
    tape.keep(layers)
    count, size = src_pages.shape[0], sources[0].shape[1:].numel()
    numbers = layers.buffer_info()[0], len(sources), tape.address(src_pages), tape.address(dst_pages), count, size
    threads.run(_copy_pages, threads.num_parts(len(sources) * count * size), *numbers)


@jit
def _copy_pages(
    part: int, num_parts: int, layers_ptr: int, num_layers: int, src_ptr: int, dst_ptr: int, count: int, size: int
) -> None:
    for index in range(*share(num_layers * count, part, num_parts)):
        layer = int64s(layers_ptr) + index // count * 4
        src, dst = int64s(src_ptr)[index % count], int64s(dst_ptr)[index % count]
        if dst >= 0:
            copy(floats(layer[2]) + dst * layer[3], floats(layer[0]) + src * layer[1], size)
