"""Prepares the fused Triton kernels. A function that returns None has no kernel for the call, or a slower one."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossrank.collectives.choice import thresholds
from crossrank.fused.calls import Gathering, Norm, NormPlan, ProductPlan, Reduction
from crossrank.fused.cuda import tiles
from crossrank.fused.cuda.forms import NormForm, ProductForm, Tile
from crossrank.fused.cuda.packets import norm_in_packets, product_in_packets
from crossrank.fused.cuda.ring import product_in_ring
from crossrank.fused.cuda.stripes import norm_in_stripes, product_in_stripes
from crossrank.kernels.cuda import early_start
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.cuda.link import CudaLink
from crossrank.toolchain.cuda.launch import TRITON_TYPES, Launch
from crossrank.toolchain.cuda.sizes import cdiv


def prepare_reduction(link: CudaLink, signature: int, call: Reduction) -> ProductPlan | None:
    m, n = call.m, call.n
    tile = tiles.for_packets(call, link.size, link.multiprocessors)
    if tile and m * n * call.partials.itemsize <= thresholds(link).fused_packet:
        kernel, num_tiles, constants = product_in_packets, cdiv(n, tile.n), _order(link)
    elif call.algorithm is None and link.interconnect is Interconnect.SAME_GPU and tiles.suits_library(call):
        return None
    else:
        tile = tiles.for_stripes(call, link.multiprocessors, link.shared_memory)
        num_tiles = _num_striped_tiles(m, tile, link.size) * cdiv(n, tile.n)
        kernel, constants = product_in_stripes, {"SCATTER": call.scatter}
    num_blocks = cdiv(num_tiles, cdiv(num_tiles, link.multiprocessors))
    launch_for = _launches(link, kernel, num_blocks, call.dtype, call.partials, **constants)

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        left, k, address = (a.data_ptr(), a.stride(0)), a.shape[1], out.data_ptr()
        right, *traits = _inspect(left, b, address, n, k)
        link.run(launch_for(tile, *traits), signature, left, right, address, m, n, k)

    return run


def prepare_gathering(link: CudaLink, signature: int, call: Gathering) -> ProductPlan | None:
    if call.algorithm is None and call.m * call.k * call.dtype.itemsize <= thresholds(link).ring:
        return None  # there is too little of a link's time to hide, and each launch reads b again
    m, k, text = call.m, call.k, call.text
    launch_for = _launches(link, product_in_ring, link.multiprocessors, call.dtype, call.dtype)

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        a, received, n = a.contiguous(), a.new_empty(min(2, link.size - 1), m, k), b.shape[1]
        mine = current = a.data_ptr()
        right, *traits = _inspect((mine, k), b, out.data_ptr(), n, k)
        launch = launch_for(tiles.for_ring(call, n, link.multiprocessors, link.shared_memory), *traits)
        with link.health.guard(text):  # the launches have one signature, so peers can't tell if some are left out
            for distance in range(link.size):
                incoming = received.data_ptr() + distance % 2 * a.nbytes
                link.run(launch, signature, mine, current, incoming, right, out.data_ptr(), m, n, k, distance)
                current = incoming

    return run


def prepare_norm(link: CudaLink, signature: int, call: Norm) -> NormPlan | None:
    num_rows, width, dtype = math.prod(call.shape[:-1]), call.shape[-1], TRITON_TYPES[call.dtype]
    tile = tiles.for_norm_in_packets(call, link.size, link.multiprocessors)
    if tile and num_rows * width * call.dtype.itemsize <= thresholds(link).fused_packet:
        kernel, num_tiles, constants = norm_in_packets, cdiv(num_rows, tile.m), _order(link)
    elif tile := tiles.for_norm_in_stripes(call, link.size, link.multiprocessors):
        kernel, num_tiles, constants = norm_in_stripes, _num_striped_tiles(num_rows, tile, link.size), {}
    else:
        return None

    @functools.cache
    def launch_for(weight_dtype: torch.dtype) -> Launch:
        form = NormForm(tile.m, tile.n, link.size, dtype, dtype, width, TRITON_TYPES[weight_dtype])
        return _launch(link, kernel, min(num_tiles, link.multiprocessors), tile.num_warps, F=form, **constants)

    def run(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, normed: Tensor, total: Tensor
    ) -> None:
        inputs = x.data_ptr(), residual.data_ptr(), weight.data_ptr()
        if (inputs[0] | inputs[1] | inputs[2]) & 15:
            return run(x.clone(), residual.clone(), weight.clone(), eps, offset, normed, total)
        link.run(
            launch_for(weight.dtype), signature, *inputs, normed.data_ptr(), total.data_ptr(), num_rows, eps, offset
        )

    return run


def _order(link: CudaLink) -> dict[str, bool]:
    return {"OVER_LINKS": link.interconnect is not Interconnect.SAME_GPU}


def _num_striped_tiles(num_rows: int, tile: Tile, size: int) -> int:
    return cdiv(cdiv(num_rows, size), tile.m // size)


def _inspect(a: tuple[int, int], b: Tensor, out: int, n: int, k: int) -> tuple[tuple[int, int], bool, bool, bool]:
    """b's address and stride, and the fields of a `ProductForm` that depend on this rank's tensors."""
    address, (row_stride, column_stride) = b.data_ptr(), b.stride()
    by_columns = row_stride == 1
    stride, lengths = (column_stride, k) if by_columns else (row_stride, k | n)
    aligned = not ((a[0] | address) & 15 or (a[1] | stride | lengths) & 7)
    return (address, stride), by_columns, aligned, not (out & 15 or n & 7)


def _launches(
    link: CudaLink, kernel: Any, num_blocks: int, dtype: torch.dtype, partials: torch.dtype, **constants: Any
) -> Callable[..., Launch]:
    @functools.cache
    def launch_for(tile: Tile, *traits: bool) -> Launch:
        types = TRITON_TYPES[dtype], TRITON_TYPES[partials]
        form = ProductForm(tile.m, tile.n, link.size, *types, tile.k, 32 * tile.num_warps, *traits)
        num_stages = min(tile.num_stages, tiles.most_stages(tile, dtype.itemsize, link.shared_memory))
        return _launch(link, kernel, num_blocks, tile.num_warps, num_stages=num_stages, F=form, **constants)

    return launch_for


def _launch(link: CudaLink, kernel: Any, num_blocks: int, num_warps: int, **constants: Any) -> Launch:
    return Launch(kernel, num_blocks, num_warps, **early_start(torch.empty(0, device=link.device)), **constants)
