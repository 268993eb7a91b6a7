"""The experts between a low-latency dispatch's send and its combine's receive, with no batch in between.

    three steps   announce   number    fetch   plan   gate and up   plan   down   [send]   add
    fused         announce   arrange                  gate and up          down            add

`arrange` makes the dispatch's call, and gives each row that is wanted here two addresses: its token, where the source
staged it, and its term, in the source's next half. The first product reads the one and the second writes the other, a
tile at a time, so the transfers hide behind the weights. Neither waits for a peer, so both may fill the GPU.

To its peers such a rank makes the two exchanges of `ep/exchange.py`, with their signatures, and combines a tensor that
isn't its view. So each rank decides alone whether to fuse, by its own batch and weights.

Why each buffer is free. Let the dispatch be the lane's exchange n, and the combine n + 1.

- Tokens are read from a source's half for n after it has posted n, and before this rank posts n + 1. The source next
  writes that half for n + 2, after it has seen that post.
- Terms, places and serials go into a source's half for n + 1 after it has posted n, which follows its receive of n - 1,
  the last use of that half. Peers that still read the source's tokens are in the other half.
- The tables and the inner rows are this call's own tensors. The view isn't touched.

The bits are the three steps': a product walks its depth in order whatever its tile, and rounds at the same places.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from crossrank.ep.cuda import tiles as route_tiles
from crossrank.ep.cuda.fused import arrange, products, tiles
from crossrank.ep.experts import Experts
from crossrank.ep.settings import Settings
from crossrank.kernels.cuda import early_start, launch_options
from crossrank.kernels.cuda.schedule import most_tiles
from crossrank.kernels.gating import gating_of
from crossrank.toolchain.cuda.cards import limits_of
from crossrank.toolchain.cuda.launch import TRITON_TYPES, Launch
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_MOST_KEPT = 512


class Plan(NamedTuple):
    arrange: Launch
    gate_and_up: Launch
    down: Launch
    max_tiles: int
    tile_rows: int


class Fusion:
    """Chooses the launches, once for each size of batch and kind of experts."""

    def __init__(self, link: Any, settings: Settings, max_tokens: int) -> None:
        self._link, self._settings, self._max_tokens = link, settings, max_tokens
        self._limits = limits_of(link.device)
        self._plans = functools.lru_cache(_MOST_KEPT)(self._plan)

    def suits(self, experts: Experts, num_tokens: int, num_slots: int) -> bool:
        """The products take plain 2-byte weights in vectors of 16 bytes, and are tiled for few rows an expert."""
        w13, w2 = experts.w13, experts.w2
        if not (isinstance(w13, Tensor) and isinstance(w2, Tensor) and w2.itemsize == 2 and w2.numel()):
            return False
        is_aligned = not (w13.data_ptr() % 16 or w2.data_ptr() % 16 or w2.shape[1] % 8 or w2.shape[2] % 8)
        is_dense = all(tensor.is_contiguous() for tensor in experts.tensors)
        is_few = self._rows_an_expert(num_tokens, num_slots) <= tiles.MOST_ROWS[self._link.interconnect]
        return is_aligned and is_dense and is_few

    def plan(self, experts: Experts, num_tokens: int, num_slots: int) -> Plan:
        biases = experts.up_bias is not None, experts.down_bias is not None
        return self._plans(num_tokens, num_slots, experts.w2.shape[2], gating_of(experts.activation), *biases)

    def _rows_an_expert(self, num_tokens: int, num_slots: int) -> float:
        """The host can't know its peers' batches, and expects them like its own."""
        return self._settings.size * num_tokens * num_slots / self._settings.num_experts

    def _plan(
        self, num_tokens: int, num_slots: int, width: int, gating: tuple[float, ...], up_bias: bool, down_bias: bool
    ) -> Plan:
        settings, link, limits = self._settings, self._link, self._limits
        hidden, num_local, dtype = settings.hidden, settings.num_local, TRITON_TYPES[settings.dtype]
        rows_an_expert, like = self._rows_an_expert(num_tokens, num_slots), torch.empty(0, device=link.device)
        rows, tile = tiles.for_products(rows_an_expert, limits)
        expected_tiles = most_tiles(min(settings.size, 2) * num_tokens * num_slots, num_local, rows)

        def product(height: int, depth: int, gating: tuple[float, ...] | None, biased: bool) -> Launch:
            columns = tile.n // (1 if gating is None else 2)
            form = products.Product(dtype, height, depth, rows, columns, tile.k, gating, biased)
            num_programs = tiles.num_programs(expected_tiles * cdiv(height, columns), limits)
            options = {"num_stages": tile.num_stages, **launch_options(like)}
            return Launch(products.product_kernel, num_programs, tile.num_warps, F=form, **options)

        route = route_tiles.route_tile(route_tiles.NUMBER_TILES, num_tokens, num_slots)
        num_routers = settings.size * cdiv(max(num_tokens, 1) * num_slots, route.slots)
        sources, experts = map(next_power_of_2, (settings.size, settings.most_local))
        form = arrange.Arrangement(num_slots, sources, experts, route.slots, rows, hidden)
        num_blocks = min(num_routers, link.num_blocks)
        return Plan(
            Launch(arrange.arrange_kernel, num_blocks, route.warps, F=form, **early_start(like)),
            product(width, hidden, gating, up_bias),
            product(hidden, width, None, down_bias),
            most_tiles(settings.size * self._max_tokens * num_slots, num_local, rows),
            rows,
        )


def scratch(plan: Plan, width: int, device: torch.device) -> tuple[Tensor, tuple[int, ...]]:
    """A tensor for one call, and the addresses of its `arrange.Tables`."""
    num_rows = plan.max_tiles * plan.tile_rows
    memory = torch.empty(num_rows * (2 * width + 16) + 8 * plan.max_tiles + 8, dtype=torch.uint8, device=device)
    tokens = memory.data_ptr() + num_rows * 2 * width
    terms = tokens + 8 * num_rows
    return memory, (memory.data_ptr(), tokens, terms, terms + 8 * num_rows, terms + 8 * (num_rows + plan.max_tiles))
