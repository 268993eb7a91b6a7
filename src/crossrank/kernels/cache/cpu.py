"""Cache writes and page copies on the CPU."""

import array

from torch import Tensor

from crossrank.kernels.cpu.paged import Cache, cached_head
from crossrank.kernels.cpu.rows import Rows, check_indices, row_at, share
from crossrank.numerics.pointers import copy, floats, int64s, tagged
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, locations: Tensor) -> None:
    check_locations(locations, k_cache)
    write(k, k_cache, locations)
    write(v, v_cache, locations)


def check_locations(locations: Tensor, cache: Tensor) -> None:
    check_indices("slots", locations, cache.shape[0] * cache.shape[1], locations)


def write(x: Tensor, cache: Tensor, locations: Tensor) -> None:
    threads.run(_write, threads.num_parts(x.numel()), Rows.of(x), Cache.of(cache), tape.address(locations), *x.shape)


@jit
def _write(
    part: int, num_parts: int, x: Rows, cache: Cache, locations_ptr: int, num_tokens: int, num_heads: int, size: int
) -> None:
    for token in range(*share(num_tokens, part, num_parts)):
        location = int64s(locations_ptr)[token]
        if location >= 0:
            page, place = location // cache.page_size, location % cache.page_size
            for head in range(num_heads):
                copy(cached_head(cache, page, place, head), row_at(x, token, head), size)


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
