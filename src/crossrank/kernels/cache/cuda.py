import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_WRITE_TILE = 2048  # elements of k, and of v


def cache_write(k, v, k_cache, v_cache, locations):
    num_tokens, num_heads, size = k.shape
    num_pages, page_size = k_cache.shape[:2]
    block_d = next_power_of_2(size)
    block_rows = max(1, _WRITE_TILE // block_d)
    _cache_write[(cdiv(num_tokens * num_heads, block_rows),)](
        k, k.stride(), v, v.stride(), k_cache, k_cache.stride(), v_cache, v_cache.stride(), locations,
        num_tokens, num_pages * page_size, num_heads, size, page_size, block_rows, block_d, **launch_options(k),
    )  # fmt: skip


@device_function
def location_rows(cache_ptr, strides, location, heads, PAGE: tl.constexpr):
    return cache_ptr + location // PAGE * strides[0] + location % PAGE * strides[1] + heads * strides[2]


@triton.jit(do_not_specialize=["locations_ptr", "num_tokens", "num_locations"])
def _cache_write(
    k_ptr, k_strides, v_ptr, v_strides, k_cache_ptr, k_cache_strides, v_cache_ptr, v_cache_strides, locations_ptr,
    num_tokens, num_locations,
    HEADS: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, heads, dims = rows // HEADS, rows % HEADS, tl.arange(0, BLOCK_D)[None, :]
    inside = (tokens < num_tokens)[:, None] & (dims < D)
    await_inputs()
    locations = tl.load(locations_ptr + tokens, tokens < num_tokens, -1)
    k = tl.load(k_ptr + (tokens * k_strides[0] + heads * k_strides[1])[:, None] + dims, inside)
    v = tl.load(v_ptr + (tokens * v_strides[0] + heads * v_strides[1])[:, None] + dims, inside)
    inside &= ((locations >= 0) & (locations < num_locations))[:, None]
    tl.store(location_rows(k_cache_ptr, k_cache_strides, locations, heads, PAGE)[:, None] + dims, k, inside)
    tl.store(location_rows(v_cache_ptr, v_cache_strides, locations, heads, PAGE)[:, None] + dims, v, inside)


def copy_pages(sources, src_pages, targets, dst_pages):
    # The tensors travel as arguments, not in a table on the device, so that a graph can capture the call.
    size = sources[0].shape[1:].numel()
    block = min(next_power_of_2(size), 4096)
    _copy_pages[(len(src_pages) * cdiv(size, block), len(sources))](
        tuple(sources), tuple(source.stride(0) for source in sources), src_pages, len(sources[0]),
        tuple(targets), tuple(target.stride(0) for target in targets), dst_pages, len(targets[0]), size, block,
        enable_fp_fusion=True,
    )  # fmt: skip


@device_function
def _page_of_layer(ptrs, strides, page):
    ptr = ptrs[0] + page * strides[0]
    for layer in tl.static_range(1, len(ptrs)):
        ptr = tl.where(tl.program_id(1) == layer, ptrs[layer] + page * strides[layer], ptr)
    return ptr


@triton.jit(do_not_specialize=["src_pages_ptr", "num_src_pages", "dst_pages_ptr", "num_dst_pages"])
def _copy_pages(
    src_ptrs, src_strides, src_pages_ptr, num_src_pages, dst_ptrs, dst_strides, dst_pages_ptr, num_dst_pages,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    pair = tl.program_id(0) // BLOCKS
    offsets = (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    src, dst = tl.load(src_pages_ptr + pair), tl.load(dst_pages_ptr + pair)
    if (dst >= 0) & (dst < num_dst_pages):
        found = (offsets < SIZE) & (src >= 0) & (src < num_src_pages)
        values = tl.load(_page_of_layer(src_ptrs, src_strides, src) + offsets, found, float("nan"))
        tl.store(_page_of_layer(dst_ptrs, dst_strides, dst) + offsets, values, offsets < SIZE)
