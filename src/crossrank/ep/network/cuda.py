"""A source's work on a GPU. The host doesn't know the routing, so token t keeps row t of every island's section."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossrank.ep.cuda import context as c
from crossrank.ep.cuda import tiles
from crossrank.ep.cuda.announce import count_bits
from crossrank.ep.cuda.context import float32s, int32s
from crossrank.ep.cuda.form import Form
from crossrank.ep.cuda.launches import ID_TYPES
from crossrank.ep.cuda.tokens import read_piece, read_piece_as_fp8, write_piece
from crossrank.ep.exchange import Exchange
from crossrank.ep.jobs import Combine, Dispatch
from crossrank.ep.network import geography as g
from crossrank.ep.network.trips import Homeward, Outward, Trips
from crossrank.kernels.cuda import early_start
from crossrank.kernels.grouped import reference as grouped
from crossrank.numerics.cuda import narrow, widen
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import await_previous, elements, words_at
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.launch import Launch, address_of
from crossrank.toolchain.cuda.sizes import cdiv

_TILE = tiles.RowTile(2048, 4, 16)
_MOST_KEPT = 512


class Ends:
    sends_padding = True

    def __init__(self, exchange: Exchange, geography: g.Geography, trips: Trips, islands: list[list[int]]) -> None:
        island, units = exchange.group.internals.island, geography.unit_table()
        self._link: Any = island.link
        self._settings, self._keeps_terms = exchange.settings, not geography.sums_on_islands
        self._tables = [
            torch.tensor(table, device=island.device) for table in (geography.expert_table(), islands, units)
        ]
        experts, islands_at, units_at = (table.data_ptr() for table in self._tables)
        bad_id = island.sign(exchange.bad_id, for_good=True)
        id_range = self._settings.num_experts, self._settings.num_redundant, bad_id
        self._for_packing = experts, islands_at, len(islands), *id_range
        self._for_adding = experts, islands_at, units_at, len(units)
        self._packing = functools.lru_cache(_MOST_KEPT)(self._pack_launch)
        self._adding = functools.lru_cache(_MOST_KEPT)(self._add_launch)

    def pack(self, job: Dispatch, capacity: int, trip: Outward) -> None:
        routing, x, own_ids = job.routing, job.x.data_ptr(), job.routing.own_ids_address()
        ids, id_dtype = (own_ids, torch.int32) if job.ids is None else (job.ids.data_ptr(), job.ids.dtype)
        launch = self._packing(capacity, routing.num_slots, id_dtype, job.x.dtype, x % 16 == 0, job.quantize)
        self._link.run(
            launch, job.signature, *self._for_packing, x, address_of(job.scales), ids, own_ids, address_of(job.weights),
            int(trip.weights is not None), address_of(job.kept_weights), routing.num_sent, capacity,
            int(job.round_scales),
        )  # fmt: skip

    def place_terms(self, within: Combine, capacity: int, trip: Homeward) -> None:
        """They keep their tokens' rows."""

    def add(self, job: Combine, capacity: int, out: Tensor | None, values: Tensor | None) -> None:
        routing, address = job.routing, address_of(out)
        launch = self._adding(routing.num_sent, routing.num_slots, address % 16 == 0, job.weights is not None)
        self._link.run(
            launch, job.signature, *self._for_adding, routing.own_ids_address(), address_of(job.weights),
            address, address_of(values), routing.num_sent, capacity,
        )  # fmt: skip

    def _pack_launch(
        self, capacity: int, num_slots: int, ids: torch.dtype, dtype: torch.dtype, aligned: bool, quantize: bool
    ) -> Launch:
        settings = self._settings
        aligned &= not quantize or settings.hidden % 16 == 0
        rows = tiles.rows_of(dtype, settings.hidden, aligned, as_bits=not quantize, nbytes=_TILE.nbytes)
        num_scales = settings.num_scales if quantize or dtype == torch.float8_e4m3fn else 0
        form = Form(slots=num_slots, id_dtype=ID_TYPES[ids], quantize=quantize, num_scales=num_scales, **rows)
        return self._launch(pack_kernel, capacity, form)

    def _add_launch(self, num_tokens: int, num_slots: int, aligned: bool, weighted: bool) -> Launch:
        settings = self._settings
        rows = tiles.rows_of(settings.dtype, settings.hidden, aligned, as_bits=False, nbytes=_TILE.nbytes)
        kind: dict[str, Any] = {
            "low_latency": settings.low_latency,
            "weighted": weighted,
            "terms": num_slots if self._keeps_terms else 1,
        }
        return self._launch(add_kernel, num_tokens, Form(slots=num_slots, **kind, **rows))

    def _launch(self, kernel: Any, num_rows: int, form: Form) -> Launch:
        num_blocks = min(max(num_rows * cdiv(form.width, form.block), 1), tiles.most_blocks(self._link, _TILE.blocks))
        return Launch(kernel, num_blocks, _TILE.warps, F=form, **early_start(self._tables[0]))


@triton.jit
def pack_kernel(
    link, signature, experts, islands, num_islands, num_experts, num_redundant, bad_id, x, scales, ids, own_ids,
    weights, sends_weights, kept, num_tokens, capacity, round_scales, F: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one token at a time, and with the first its ids and weights. Padding has ids of -1."""
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    slots = tl.arange(0, triton.next_power_of_2(F.slots))
    await_previous()
    call = c.attach(link, signature)
    for item in range(tl.program_id(0), tl.where(call.alive, capacity.to(tl.int32) * BLOCKS, 0), tl.num_programs(0)):
        token, block = item // BLOCKS, item % BLOCKS
        index, exists = token * F.slots + slots, (slots < F.slots) & (token < num_tokens)
        chosen = tl.load(ids.to(tl.pointer_type(F.id_dtype)) + index, exists, other=-1)
        filled = (chosen >= 0) & (chosen < num_experts)
        homes = tl.load(words_at(experts) + chosen, filled, other=0)
        if block == 0:
            shares = tl.load(float32s(weights) + index, exists & (weights != 0), other=0.0)
            tl.store(float32s(kept) + index, shares, exists & (kept != 0))
            tl.store(int32s(own_ids) + index, tl.where(filled, chosen, -1).to(tl.int32), exists & (own_ids != ids))
            for island in range(num_islands):
                first = _row(islands, island, token, capacity) * F.slots
                numbers = tl.where(filled & (homes & 63 == island), homes >> 12, -1).to(tl.int32)
                tl.store(int32s(_word(islands, island, g.IDS)) + first + slots, numbers, slots < F.slots)
                tl.store(
                    float32s(_word(islands, island, g.WEIGHTS)) + first + slots, shares, exists & (sends_weights != 0)
                )
            worst = tl.where(filled | (chosen == -1), 0, chosen)
            if tl.max((worst != 0).to(tl.int32)) != 0:
                signals.fail_routing(
                    call, bad_id, tl.where(tl.max(worst) > 0, tl.max(worst) - num_redundant, tl.min(worst))
                )
        reached = tl.reduce_or(tl.where(filled, tl.full([], 1, tl.int64) << (homes & 63), 0), 0)
        if reached != 0:
            if F.quantize:
                piece = read_piece_as_fp8(
                    x, token, block, round_scales, F.dtype, F.width, F.aligned, F.block // grouped.SCALE_GROUP
                )
            else:
                piece = read_piece(x, scales, token, block, F.dtype, F.width, F.aligned, F.block, F.num_scales)
            for target in range(num_islands):
                if reached >> target & 1 != 0:
                    rows_at, scales_at = _word(islands, target, g.ROWS), _word(islands, target, g.SCALES)
                    row = _row(islands, target, token, capacity)
                    write_piece(rows_at, scales_at, row, piece, F.width, F.aligned, F.num_scales)


@triton.jit
def add_kernel(
    link, signature, experts, islands, units, num_units, own_ids, weights, out, values, num_tokens, capacity,
    F: tl.constexpr,
):  # fmt: skip
    """A program takes a block of one token at a time, and with the first its values. Null addresses are skipped."""
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    slots = tl.arange(0, triton.next_power_of_2(F.slots))
    await_previous()
    call = c.attach(link, signature)
    if call.alive:
        for item in range(tl.program_id(0), num_tokens.to(tl.int32) * BLOCKS, tl.num_programs(0)):
            token, columns = item // BLOCKS, item % BLOCKS * F.block + tl.arange(0, F.block)
            chosen = tl.load(int32s(own_ids) + token * F.slots + slots, slots < F.slots, other=-1)
            homes = tl.load(words_at(experts) + chosen, chosen >= 0, other=0)
            if (values != 0) & (item % BLOCKS == 0):
                at = _word(islands, homes & 63, g.VALUES) + 4 * (
                    _row(islands, homes & 63, token, capacity) * F.slots + slots
                )
                returned = tl.load(float32s(at), chosen >= 0, other=0.0)
                tl.store(float32s(values) + token * F.slots + slots, returned, slots < F.slots)
            if out != 0:
                if F.low_latency:
                    total = _sum_of_slots(experts, islands, own_ids, weights, token, capacity, columns, F)
                else:
                    reached = tl.reduce_or(tl.where(chosen >= 0, tl.full([], 1, tl.int64) << (homes >> 6 & 63), 0), 0)
                    total = _sum_of_units(islands, units, num_units, reached, token, capacity, columns, F)
                out_ptr = elements(out, F.dtype, F.aligned) + tl.cast(token, tl.int64) * F.width
                tl.store(out_ptr + columns, narrow(total, F.dtype), columns < F.width)
    else:
        c.fill(out, tl.where(out != 0, num_tokens * (F.width * F.dtype.primitive_bitwidth // 8), 0), -1)
        c.fill(values, tl.where(values != 0, num_tokens * F.slots * 4, 0), -1)


@device_function
def _sum_of_slots(experts, islands, own_ids, weights, token, capacity, columns, F: tl.constexpr):
    total = tl.full([F.block], 0, tl.float32)
    for slot in tl.static_range(tl.constexpr(F.slots)):
        expert = tl.load(int32s(own_ids) + token * F.slots + slot)
        island = tl.load(words_at(experts) + expert, expert >= 0, other=0) & 63
        row = _row(islands, island, token, capacity) * F.slots + slot
        row_ptr = elements(_word(islands, island, g.TERMS), F.dtype, F.aligned) + row * F.width
        term = widen(tl.load(row_ptr + columns, (expert >= 0) & (columns < F.width), other=0.0))
        if F.weighted:
            term *= tl.load(float32s(weights) + token * F.slots + slot, expert >= 0, other=0.0)
        total += term
    return total


@device_function
def _sum_of_units(islands, units, num_units, reached, token, capacity, columns, F: tl.constexpr):
    total, of_host = tl.full([F.block], 0, tl.float32), tl.full([F.block], 0, tl.float32)
    for unit in range(num_units):
        unit_ptr = words_at(units) + unit * g.UNIT_WORDS
        if reached >> unit & 1 != 0:
            island, term = tl.load(unit_ptr + g.ISLAND), count_bits(reached & tl.load(unit_ptr + g.EARLIER))
            terms, first = (
                _word(islands, island, g.TERMS),
                (_row(islands, island, token, capacity) * F.terms + term) * F.width,
            )
            if _word(islands, island, g.IS_WIDE) != 0:
                of_host += tl.load(
                    elements(terms, tl.float32, F.aligned) + first + columns, columns < F.width, other=0.0
                )
            else:
                of_host += widen(
                    tl.load(elements(terms, F.dtype, F.aligned) + first + columns, columns < F.width, other=0.0)
                )
        if tl.load(unit_ptr + g.ENDS_HOST) != 0:
            total, of_host = total + of_host, tl.full([F.block], 0, tl.float32)
    return total


@device_function
def _word(islands, island, WORD: tl.constexpr):
    return tl.load(words_at(islands) + island * g.ISLAND_WORDS + WORD)


@device_function
def _row(islands, island, token, capacity):
    return _word(islands, island, g.SECTION) * capacity + token
