"""The paged cache, [pages, page size, KV heads, D]."""

import ctypes
from types import SimpleNamespace

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.checks import checking_memory

__all__ = ["block_copy", "reshape_paged_cache"]


@checking_memory
def reshape_paged_cache(slots: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> None:
    kernels.cache_write(k, v, k_cache, v_cache, slots)


@checking_memory
def block_copy(
    k_ptrs: Tensor, v_ptrs: Tensor, src: Tensor, dst: Tensor, cum_sum: Tensor, numel_per_block: int, dtype: torch.dtype
) -> None:
    """In every layer, copy page src[g] to the pages dst[cum_sum[g - 1] : cum_sum[g]].

    The int64 addresses are those of caches on the device of `src`, which must have every page named. The host reads
    the addresses and the page numbers, so this call waits for the device.
    """
    if k_ptrs.dtype != torch.int64 or v_ptrs.dtype != torch.int64:
        raise TypeError(f"the addresses must be torch.int64, not {k_ptrs.dtype} and {v_ptrs.dtype}")
    counts = cum_sum.diff(prepend=cum_sum.new_zeros(1))
    if src.shape != cum_sum.shape or (counts < 0).any() or counts.sum() > len(dst):
        raise ValueError(
            f"cum_sum must have an entry for each of the {len(src)} sources, and rise to at most {len(dst)}"
        )
    src = src.repeat_interleave(counts)
    dst = dst[: len(src)]
    if len(src) and len(k_ptrs):
        num_pages = max(int(src.max()), int(dst.max()), 0) + 1
        size = num_pages * numel_per_block * dtype.itemsize
        caches = [_bytes_at(address, size, src.device) for address in (*k_ptrs.tolist(), *v_ptrs.tolist())]
        kernels.block_copy([cache.view(dtype).view(num_pages, numel_per_block) for cache in caches], src, dst)


def _bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    if address <= 0:
        raise ValueError(f"{address} isn't the address of a cache")
    if device.type == "cpu":
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
