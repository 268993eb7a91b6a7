"""DeepSeek-V3's latent attention: rows of 512 + 64 in pages of 64, for all 128 heads or for 16 on each of 8 ranks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.attention import shuffled_pages
from crossrank.bench.kernels.case import Case, normal, rotation, sizes
from crossrank.kernels.latent.reference import latent_decode, latent_prefill

LATENT, WIDTH, PAGE = 512, 512 + 64, 64
SCALE = WIDTH**-0.5
PAIR_FLOPS = 2 * (WIDTH + LATENT)  # of a head and a cached token


def decode(options: Options) -> Iterator[Case]:
    shapes = [(16, 1, 8192), (16, 16, 4096), (16, 64, 8192), (128, 1, 8192), (128, 64, 4096)]
    return (_decode(options, *shape) for shape in sizes(options, shapes, [(16, 1, 4096), (16, 8, 1024)], [(2, 2, 64)]))


def prefill(options: Options) -> Iterator[Case]:
    shapes = [(16, 8192), (128, 2048)]
    return (_prefill(options, *shape) for shape in sizes(options, shapes, [(16, 512)], [(2, 64)]))


def _decode(options: Options, num_heads: int, batch: int, length: int) -> Case:
    table = shuffled_pages(options, batch, length, PAGE)
    lengths = table.new_full((batch,), length)

    def reference(q: Tensor, cache: Tensor) -> Tensor:
        out = torch.empty_like(q[:1, :, :LATENT])
        latent_decode(q[:1], cache, table[:1], lengths[:1], SCALE, out, None)
        return out

    def ours(q: Tensor, cache: Tensor) -> Tensor:
        return kernels.latent_decode(q, cache, table, lengths, latent_size=LATENT, scale=SCALE)

    def make() -> list[Tensor]:
        return [normal(options, batch, num_heads, WIDTH), normal(options, table.numel(), PAGE, WIDTH)]

    num_bytes = 2 * batch * (length * WIDTH + num_heads * (WIDTH + LATENT))
    name, flops = f"{num_heads} heads, batch {batch}, context {length}", batch * length * num_heads * PAIR_FLOPS
    return Case(name, rotation(options, make, num_bytes), ours, reference, num_bytes, flops)


def _prefill(options: Options, num_heads: int, length: int) -> Case:
    table = shuffled_pages(options, 1, length, PAGE)
    starts = table.new_tensor([0, length])

    def reference(q: Tensor, cache: Tensor) -> Tensor:
        out, first = torch.empty_like(q[:256, :, :LATENT]), starts.clamp(max=256)
        latent_prefill(q, cache, table, first[1:], first, SCALE, out, None)
        return out

    def ours(q: Tensor, cache: Tensor) -> Tensor:
        return kernels.latent_prefill(q, cache, table, starts[1:], starts, latent_size=LATENT, scale=SCALE)

    inputs = [normal(options, length, num_heads, WIDTH), normal(options, table.numel(), PAGE, WIDTH)]
    work = 2 * length * (WIDTH + num_heads * (WIDTH + LATENT)), length * (length + 1) // 2 * num_heads * PAIR_FLOPS
    return Case(f"{num_heads} heads, {length} tokens", [inputs], ours, reference, *work)
