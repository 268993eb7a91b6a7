"""A paged cache as the record that a kernel takes."""

from typing import Any, NamedTuple

from torch import Tensor

from crossrank.numerics.pointers import floats, tagged
from crossrank.toolchain.cpu.jit import jit


class Cache(NamedTuple):
    tagged: int
    page_stride: int
    place_stride: int
    head_stride: int
    page_size: int

    @staticmethod
    def of(cache: Tensor | None) -> "Cache":
        if cache is None:
            return _NO_CACHE
        page_stride, place_stride, head_stride, _ = cache.stride()
        return Cache(tagged(cache), page_stride, place_stride, head_stride, cache.shape[1])


_NO_CACHE = Cache(0, 0, 0, 0, 1)


@jit
def cached_head(cache: Cache, page: int, place: int, head: int) -> Any:
    return floats(cache.tagged) + (page * cache.page_stride + place * cache.place_stride + head * cache.head_stride)
