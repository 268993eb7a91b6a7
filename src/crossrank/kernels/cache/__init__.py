"""The paged cache: [pages, page size, KV heads, D], for keys and for values. A location is page · page size + place.

A negative location or destination page is skipped. Any other index out of range is a ValueError on the CPU. On CUDA,
where the host doesn't see indices, such a destination is skipped and such a source reads as NaN.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.checks import FLOATS, INTEGERS, check, check_count, check_writable, output
from crossrank.kernels._dispatch import kernel
from crossrank.kernels.cache import reference

_cache_write = kernel(reference.cache_write, "k_cache", "v_cache")
_copy_pages = kernel(reference.copy_pages, "targets")


def cache_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
    """Put k and v [T, KV heads, D] in their locations [T], which must differ from each other. Returns the caches."""
    check_write(k, v, k_cache, v_cache, slots)
    if k.numel():
        _cache_write(k, v, k_cache, v_cache, slots.long())
    return k_cache, v_cache


def block_copy(caches: Sequence[Tensor], src_pages: Tensor, dst_pages: Tensor) -> Sequence[Tensor]:
    """cache[dst_pages[i]] ← cache[src_pages[i]] in each of `caches`, which share one shape [pages, ...], in one launch.

    A source may be repeated. No page may be a destination twice, or both a source and a destination.
    """
    _check_layers(caches, src_pages, "src_pages")
    check("dst_pages", dst_pages, src_pages.shape, INTEGERS)
    _copy(caches, src_pages, caches, dst_pages)
    return caches


def pack_pages(caches: Sequence[Tensor], pages: Tensor, *, out: Tensor | None = None) -> Tensor:
    """out[i, layer] ← caches[layer][pages[i]]: one dense buffer, to offload with a single copy."""
    out = output(out, pages, _check_layers(caches, pages, "pages"), caches[0].dtype)
    _copy(caches, pages, out.unbind(1), torch.arange(len(pages), device=pages.device))
    return out


def unpack_pages(staging: Tensor, caches: Sequence[Tensor], pages: Tensor) -> Sequence[Tensor]:
    """caches[layer][pages[i]] ← staging[i, layer]: the reverse of `pack_pages`."""
    check("staging", staging, _check_layers(caches, pages, "pages"), (caches[0].dtype,))
    _copy(staging.unbind(1), torch.arange(len(pages), device=pages.device), caches, pages)
    return caches


def paged_gather(k_cache: Tensor, v_cache: Tensor, pages: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """The first `length` keys and values of the sequence that holds `pages`, each as a new [length, KV heads, D]."""
    page_size = check_caches(k_cache, v_cache, FLOATS)[1]
    check_count("length", length, 0)
    if length > check("pages", pages, (None,), INTEGERS)[0] * page_size:
        raise ValueError(f"{len(pages)} pages of {page_size} don't hold {length} tokens")
    used = pages[: -(-length // page_size)]
    k, v = (k_cache.new_empty(len(used), *k_cache.shape[1:]) for _ in range(2))
    _copy((k_cache, v_cache), used, (k, v), torch.arange(len(used), device=pages.device))
    return k.flatten(0, 1)[:length], v.flatten(0, 1)[:length]


def check_caches(k_cache: Tensor, v_cache: Tensor, dtypes: Sequence[torch.dtype]) -> torch.Size:
    shape = check("k_cache", k_cache, (None, None, None, None), dtypes)
    check("v_cache", v_cache, shape, (k_cache.dtype,))
    if not (shape[1] and shape[2] and shape[3]):
        raise ValueError(f"a page of the cache can't be empty, but k_cache has shape {list(shape)}")
    return shape


def check_write(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    cache_shape = check_caches(k_cache, v_cache, FLOATS)
    dtypes = (k_cache.dtype,)
    if not (k_cache.is_contiguous() and v_cache.is_contiguous()):
        check_writable("k_cache", k_cache, cache_shape, dtypes)
        check_writable("v_cache", v_cache, cache_shape, dtypes)
    shape = check("k", k, (None, cache_shape[2], cache_shape[3]), dtypes)
    check("v", v, shape, dtypes)
    check("slots", slots, (shape[0],), INTEGERS)


def _check_layers(caches: Sequence[Tensor], pages: Tensor, name: str) -> tuple[int, ...]:
    """Returns the shape of a staging buffer for these pages."""
    if not len(caches):
        raise ValueError("caches must hold at least one tensor")
    shape = check("caches[0]", caches[0], None)
    for layer, cache in enumerate(caches):
        check(f"caches[{layer}]", cache, shape, (caches[0].dtype,))
    return check(name, pages, (None,), INTEGERS)[0], len(caches), *shape[1:]


def _copy(sources: Sequence[Tensor], src_pages: Tensor, targets: Sequence[Tensor], dst_pages: Tensor) -> None:
    """Both implementations get tensors on one device in which each page is dense."""
    for tensor in (*sources, *targets):
        if tensor.device != src_pages.device:
            raise ValueError(f"the page numbers are on {src_pages.device}, but a tensor to copy is on {tensor.device}")
    for target in targets:
        check_writable("a destination", target, target.shape, FLOATS)
    if len(src_pages) and sources[0].shape[1:].numel():
        dense = [_with_dense_pages(target) for target in targets]
        _copy_pages([_with_dense_pages(source) for source in sources], src_pages.long(), dense, dst_pages.long())
        for target, copy in zip(targets, dense, strict=True):
            if copy is not target:
                target.copy_(copy)


def _with_dense_pages(tensor: Tensor) -> Tensor:
    return tensor if tensor[:1].is_contiguous() else tensor.contiguous()
