"""An attention layer's kernels: 16 query and 2 KV heads of 256, with rotary on the first 64 dimensions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.case import Case, normal, rotation, sizes
from crossrank.kernels.attention import reference as attention_reference
from crossrank.kernels.cache import reference as cache_reference
from crossrank.kernels.rotary import reference as rotary_reference

HEADS, KV_HEADS, SIZE, ROTATED = 16, 2, 256, 64
TOKEN_BYTES = 2 * KV_HEADS * SIZE * 2  # of keys and values


def rotary(options: Options) -> Iterator[Case]:
    return (_rotary(options, count) for count in sizes(options, (16, 65536), (16, 4096), (3,)))


def cache_write(options: Options) -> Iterator[Case]:
    return (_cache_write(options, count) for count in sizes(options, (16, 65536), (16, 4096), (3,)))


def decode(options: Options) -> Iterator[Case]:
    shapes = [(1, 8192, 16), (64, 8192, 16), (1, 8192, 64), (64, 8192, 64), (16, 1024, 64)]
    return (_decode(options, *shape) for shape in sizes(options, shapes, [(1, 8192, 16), (8, 1024, 16)], [(2, 32, 16)]))


def prefill(options: Options) -> Iterator[Case]:
    shapes = [(8192, 16), (8192, 64), (2048, 64), (8192, 64, 32, 4, 128)]  # the last has Qwen3-30B-A3B's heads
    return (_prefill(options, *shape) for shape in sizes(options, shapes, [(1024, 16)], [(32, 16)]))


def _rotary(options: Options, num_tokens: int) -> Case:
    positions = torch.arange(num_tokens, device=options.device)
    angles = normal(options, num_tokens, ROTATED // 2, dtype=torch.float32)
    cos_sin = torch.cat([angles.cos(), angles.sin()], 1)
    num_bytes = num_tokens * (HEADS + KV_HEADS + 1) * ROTATED * 4

    def reference(q: Tensor, k: Tensor) -> Tensor:
        rotary_reference.rotary_embedding(positions, q, k, cos_sin, True)
        return q

    def make() -> list[Tensor]:
        return [normal(options, num_tokens, heads, SIZE) for heads in (HEADS, KV_HEADS)]

    def ours(q: Tensor, k: Tensor) -> Tensor:
        return kernels.rotary_embedding(positions, q, k, cos_sin)[0]

    case = Case(f"{num_tokens} tokens", rotation(options, make, num_bytes // 2), ours, reference, num_bytes)
    if flashinfer := case.library("FlashInfer"):

        def peer(q: Tensor, k: Tensor) -> Tensor:
            flashinfer.apply_rope_with_cos_sin_cache_inplace(positions, q.flatten(1), k.flatten(1), SIZE, cos_sin)
            return q

        case.peers["FlashInfer"] = peer
    return case


def _cache_write(options: Options, num_tokens: int, page_size: int = 16) -> Case:
    length = -(-num_tokens // page_size) * page_size
    table = shuffled_pages(options, 1, length, page_size)
    places = torch.arange(num_tokens, dtype=torch.int32, device=options.device)
    locations = (table[0, places // page_size] * page_size + places % page_size).long()

    def reference(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        cache_reference.cache_write(k, v, k_cache, v_cache, locations)
        return v_cache

    def make() -> list[Tensor]:
        return [*normal(options, 2, num_tokens, KV_HEADS, SIZE), *_caches(options, length, page_size)]

    def ours(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        return kernels.cache_write(k, v, k_cache, v_cache, locations)[1]

    num_bytes = 2 * num_tokens * TOKEN_BYTES
    case = Case(f"{num_tokens} tokens", rotation(options, make, num_bytes), ours, reference, num_bytes)
    if flashinfer := case.library("FlashInfer"):
        (page_starts, pages, last_lengths), sequences = _flashinfer_pages(table, page_size), torch.zeros_like(places)

        def peer(k: Tensor, v: Tensor, *caches: Tensor) -> Tensor:
            flashinfer.append_paged_kv_cache(k, v, sequences, places, caches, pages, page_starts, last_lengths)
            return caches[1]

        case.peers["FlashInfer"] = peer
    return case


def _decode(options: Options, batch: int, length: int, page_size: int) -> Case:
    table = shuffled_pages(options, batch, length, page_size)
    lengths = table.new_full((batch,), length)

    def reference(q: Tensor, *caches: Tensor) -> Tensor:
        out = torch.empty_like(q[:1])
        attention_reference.paged_decode(
            q[:1], caches[0], caches[1], table[:1], lengths[:1], SIZE**-0.5, None, out, None, 0, None
        )
        return out

    def make() -> list[Tensor]:
        return [normal(options, batch, HEADS, SIZE), *_caches(options, batch * length, page_size)]

    num_bytes = batch * length * TOKEN_BYTES
    ours = partial(kernels.paged_decode, page_table=table, lengths=lengths)
    name = f"batch {batch}, context {length}, pages of {page_size}"
    case = Case(name, rotation(options, make, num_bytes), ours, reference, num_bytes)
    if flashinfer := case.library("FlashInfer"):
        for peer, tensor_cores in (("FlashInfer", True), ("FlashInfer, no tensor cores", False)):
            wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_workspace(table), use_tensor_cores=tensor_cores)
            pages = _flashinfer_pages(table, page_size)
            wrapper.plan(*pages, HEADS, KV_HEADS, SIZE, page_size, q_data_type=torch.bfloat16)
            case.peers[peer] = partial(_run_wrapper, wrapper)
    return case


def _prefill(
    options: Options, length: int, page_size: int, heads: int = HEADS, kv_heads: int = KV_HEADS, size: int = SIZE
) -> Case:
    table = shuffled_pages(options, 1, length, page_size)
    starts = table.new_tensor([0, length])

    def reference(q: Tensor, k_cache: Tensor, v_cache: Tensor) -> Tensor:
        out, first = torch.empty_like(q[:512]), starts.clamp(max=512)
        attention_reference.paged_prefill(
            q, k_cache, v_cache, table, first[1:], first, size**-0.5, None, out, None, 0, None
        )
        return out

    q, caches = normal(options, length, heads, size), normal(options, 2, length // page_size, page_size, kv_heads, size)
    ours = partial(kernels.paged_prefill, page_table=table, lengths=starts[1:], starts=starts)
    num_bytes, flops = 2 * q.nbytes + caches.nbytes, 2 * length**2 * heads * size
    case = Case(
        f"{length} tokens, heads of {size}, pages of {page_size}", [[q, *caches]], ours, reference, num_bytes, flops
    )
    if flashinfer := case.library("FlashInfer"):
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(_workspace(table))
        pages = _flashinfer_pages(table, page_size)
        wrapper.plan(starts, *pages, heads, kv_heads, size, page_size, causal=True, q_data_type=torch.bfloat16)
        case.peers["FlashInfer"] = partial(_run_wrapper, wrapper)
    keys, values = (cache[table[0]].flatten(0, 1) for cache in caches)
    if not q.is_cuda or can_use_cudnn_attention(
        SDPAParams(_by_head(q), _by_head(keys), _by_head(values), None, 0.0, True, True)
    ):
        case.peers["cuDNN, dense" if q.is_cuda else "PyTorch, dense"] = lambda q, *_: _dense_attention(q, keys, values)
    else:
        case.missing.append("cuDNN doesn't take this shape here")
    return case


def _by_head(x: Tensor) -> Tensor:
    return x[None].transpose(1, 2)


def _dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = map(_by_head, (q, k, v))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)


def shuffled_pages(options: Options, batch: int, length: int, page_size: int) -> Tensor:
    return torch.randperm(batch * length // page_size, dtype=torch.int32, device=options.device).view(batch, -1)


def _caches(options: Options, num_locations: int, page_size: int) -> tuple[Tensor, ...]:
    return normal(options, 2, num_locations // page_size, page_size, KV_HEADS, SIZE).unbind()


def _flashinfer_pages(table: Tensor, page_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Where each sequence's pages start in the list, the list, and the tokens on each last page."""
    starts = table.new_tensor(range(0, table.numel() + 1, table.shape[1]))
    return starts, table.flatten(), table.new_full((len(table),), page_size)


def _workspace(like: Tensor) -> Tensor:
    return like.new_zeros(128 << 20, dtype=torch.uint8)


def _run_wrapper(wrapper: Any, q: Tensor, *caches: Tensor) -> Tensor:
    return wrapper.run(q, caches)
