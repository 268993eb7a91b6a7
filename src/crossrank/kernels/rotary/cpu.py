"""Rotary embedding on the CPU: one kernel norms and rotates heads, in place or into the cache."""

from typing import Any

from torch import Tensor

from crossrank.kernels.cache.cpu import check_slots, write
from crossrank.kernels.cpu.paged import cache_numbers, cached_head
from crossrank.kernels.cpu.rows import Rows, check_indices, share
from crossrank.kernels.norm.cpu import inverse_rms
from crossrank.numerics.pointers import floats, int64s, load, store, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def rotary_embedding(positions: Tensor, q: Tensor, k: Tensor, cos_sin: Tensor, neox: bool) -> None:
    check_indices("positions", positions, cos_sin.shape[0])
    for x in q, k:
        _launch(positions, x, cos_sin, neox, None, 0.0, 0.0)


def rotary_and_cache(
    positions: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    eps: float,
    offset: float,
    neox: bool,
) -> None:
    check_indices("positions", positions, cos_sin.shape[0])
    check_slots(slots, k_cache)
    _launch(positions, q, cos_sin, neox, q_weight, eps, offset)
    _launch(positions, k, cos_sin, neox, k_weight, eps, offset, k_cache, slots)
    write(v, v_cache, slots)


def _launch(
    positions: Tensor, x: Tensor, cos_sin: Tensor, neox: bool, weight: Tensor | None, eps: float, offset: float,
    cache: Tensor | None = None, slots: Tensor | None = None,
) -> None:  # fmt: skip
    target = (0, 0, 0, 0, 1) if cache is None else (*cache_numbers(cache), cache.shape[1])
    threads.run(
        _rotate, threads.num_parts(x.numel()), *Rows.of(x), *x.shape, *target, tape.address(slots),
        tape.address(positions), tagged(cos_sin), cos_sin.stride(0), cos_sin.shape[1] // 2, int(neox),
        tagged(weight), eps, offset,
    )  # fmt: skip


@jit(forceinline=True)
def _normed(head: tuple[Any, Any, float, float], i: int, end: int) -> Any:
    x, weight, scale, offset = head
    values = load(x, i, end)
    return values * scale * (load(weight, i, end) + offset) if weight else values


@jit
def _rotate(
    part: int, num_parts: int, x_ptr: int, x_head: int, x_token: int, num_tokens: int, num_heads: int, size: int,
    cache_ptr: int, cache_page: int, cache_place: int, cache_head: int, page_size: int, slots_ptr: int,
    positions_ptr: int, table_ptr: int, table_stride: int, half: int, neox: int,
    weight_ptr: int, eps: float, offset: float,
) -> None:  # fmt: skip
    cache, width = (cache_ptr, cache_page, cache_place, cache_head), 2 * half
    signs = simd.lane_numbers() - simd.swap_neighbours(simd.lane_numbers())
    for token in range(*share(num_tokens, part, num_parts)):
        slot = int64s(slots_ptr)[token] if slots_ptr else 0
        cosines = floats(table_ptr) + int64s(positions_ptr)[token] * table_stride
        for index in range(num_heads if slot >= 0 else 0):
            x = floats(x_ptr) + (token * x_token + index * x_head)
            out = cached_head(cache, slot // page_size, slot % page_size, index) if slots_ptr else x
            head = x, floats(weight_ptr), inverse_rms(x, size, eps) if weight_ptr else 1.0, offset
            for i in range(0, half, LANES if neox else LANES // 2):
                cos, sin = load(cosines, i, half), load(cosines + half, i, half)
                if neox:
                    first, second = _normed(head, i, half), _normed(head, half + i, width)
                    store(out, i, half, first * cos - second * sin)
                    store(out, half + i, width, second * cos + first * sin)
                else:
                    pairs = _normed(head, 2 * i, width)
                    crossed = simd.swap_neighbours(pairs) * simd.each_twice(sin) * signs
                    store(out, 2 * i, width, pairs * simd.each_twice(cos) + crossed)
            for i in range(width, size if weight_ptr or slots_ptr else width, LANES):
                store(out, i, size, _normed(head, i, size))
