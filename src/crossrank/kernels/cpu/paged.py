"""A paged cache as the numbers that a kernel takes."""

from typing import Any

from torch import Tensor

from crossrank.numerics.pointers import floats, tagged
from crossrank.toolchain.cpu.jit import jit

Cache = tuple[int, int, int, int]


def cache_numbers(cache: Tensor) -> Cache:
    page_stride, place_stride, head_stride, _ = cache.stride()
    return tagged(cache), page_stride, place_stride, head_stride


@jit
def cached_head(cache: Cache, page: int, place: int, head: int) -> Any:
    return floats(cache[0]) + (page * cache[1] + place * cache[2] + head * cache[3])
