"""Rotary embedding on the CPU: one kernel norms and rotates heads, in place or into the cache."""

from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cache.cpu import check_locations, write
from crossrank.kernels.cpu.paged import Cache, cached_head
from crossrank.kernels.cpu.rows import Rows, check_indices, row_at, share
from crossrank.kernels.norm.cpu import inverse_rms
from crossrank.numerics.pointers import floats, int64s, load, store, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


class _Angles(NamedTuple):
    positions: int
    table: int  # for each position, `half` cosines and then as many sines
    table_stride: int
    half: int
    neox: int


def rotary_embedding(positions: Tensor, q: Tensor, k: Tensor, cos_sin: Tensor, neox: bool) -> None:
    check_indices("positions", positions, cos_sin.shape[0])
    for x in q, k:
        norm_and_rotate(positions, x, cos_sin, neox, None, 0.0, 0.0, x)


def rotary_and_cache(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    locations: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    offset: float,
    neox: bool,
) -> None:
    check_indices("positions", positions, cos_sin.shape[0])
    check_locations(locations, k_cache)
    norm_and_rotate(positions, q, cos_sin, neox, q_weight, eps, offset, q)
    norm_and_rotate(positions, k, cos_sin, neox, k_weight, eps, offset, k_cache, locations)
    write(v, v_cache, locations)


def norm_and_rotate(
    positions: Tensor, x: Tensor, cos_sin: Tensor, neox: bool, weight: Tensor | None, eps: float, offset: float,
    out: Tensor, locations: Tensor | None = None,
) -> None:  # fmt: skip
    """`out` is a cache if there are `locations`. Otherwise it is x, or like x where whole heads rotate."""
    outs, cache = (Rows.of(out), Cache.of(None)) if locations is None else (Rows.of(None), Cache.of(out))
    angles = _Angles(tape.address(positions), tagged(cos_sin), cos_sin.stride(0), cos_sin.shape[1] // 2, int(neox))
    threads.run(
        _rotate, threads.num_parts(x.numel()), Rows.of(x), *x.shape, outs, cache, tape.address(locations), angles,
        tagged(weight), eps, offset,
    )  # fmt: skip


@jit(forceinline=True)
def _normed(head: tuple[Any, Any, float, float], i: int, end: int) -> Any:
    x, weight, scale, offset = head
    values = load(x, i, end)
    return values * scale * (load(weight, i, end) + offset) if weight else values


@jit
def _rotate(
    part: int, num_parts: int, xs: Rows, num_tokens: int, num_heads: int, size: int, outs: Rows, cache: Cache,
    locations_ptr: int, angles: _Angles, weight_ptr: int, eps: float, offset: float,
) -> None:  # fmt: skip
    half, width, page_size = angles.half, 2 * angles.half, cache.page_size
    signs = simd.lane_numbers() - simd.swap_neighbours(simd.lane_numbers())
    for token in range(*share(num_tokens, part, num_parts)):
        location = int64s(locations_ptr)[token] if locations_ptr else 0
        cosines = floats(angles.table) + int64s(angles.positions)[token] * angles.table_stride
        for index in range(num_heads if location >= 0 else 0):
            x, out = row_at(xs, token, index), row_at(outs, token, index)
            if locations_ptr:
                out = cached_head(cache, location // page_size, location % page_size, index)
            head = x, floats(weight_ptr), inverse_rms(x, size, eps) if weight_ptr else 1.0, offset
            for i in range(0, half, LANES if angles.neox else LANES // 2):
                cos, sin = load(cosines, i, half), load(cosines + half, i, half)
                if angles.neox:
                    first, second = _normed(head, i, half), _normed(head, half + i, width)
                    store(out, i, half, first * cos - second * sin)
                    store(out, half + i, width, second * cos + first * sin)
                else:
                    pairs = _normed(head, 2 * i, width)
                    crossed = simd.swap_neighbours(pairs) * simd.each_twice(sin) * signs
                    store(out, 2 * i, width, pairs * simd.each_twice(cos) + crossed)
            for i in range(width, size if weight_ptr or locations_ptr else width, LANES):
                store(out, i, size, _normed(head, i, size))
