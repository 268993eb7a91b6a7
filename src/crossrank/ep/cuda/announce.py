"""A dispatch's send: one kernel whose programs route or copy, and wait for nothing."""

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.ep.buffers import Lane
from crossrank.ep.cuda import context as c
from crossrank.ep.cuda.context import float32s, int32s
from crossrank.ep.cuda.tokens import quantize
from crossrank.ep.routing import Parts
from crossrank.kernels.grouped import reference as grouped
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import elements
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def announce_kernel(
    link, signature, lane, routing, constants, x, scales, ids, weights, kept, num_tokens, num_routers, round_scales,
    F: tl.constexpr,
):  # fmt: skip
    """The first `num_routers` programs route: one for each rank, then one for each tile of experts. The last takes
    the lane, and those between copy.

    Null addresses are skipped.
    """
    lane, routing, program = Lane(*lane), Parts(*routing), tl.program_id(0)
    SMALL: tl.constexpr = F.block // 8
    placement, next_serial, num_experts, num_redundant, bad_id = constants
    turns = c.open_lane(link, lane)
    turn = tl.load(turns + c.NEXT)
    call = c.attach(link, signature)
    num_tokens, half = num_tokens.to(tl.int32), c.half(call, lane, call.rank, turn)
    worker, num_workers = program - num_routers.to(tl.int32), tl.num_programs(0) - 1 - num_routers.to(tl.int32)
    if call.alive:
        if worker == num_workers:
            tl.store(turns + c.OF_DISPATCH, turn)
            tl.store(turns + c.OF_COMBINE, turn ^ 1)
            tl.store(turns + c.OWNER, _serial(call, lane, turn, routing, next_serial, F.id_dtype is None))
        elif worker >= 0:
            if F.stage == "quantize":
                _quantize(half + lane.rows, half + lane.scales, x, num_tokens, round_scales, worker, num_workers,
                          F.dtype, F.width, F.aligned, F.block // grouped.SCALE_GROUP, F.num_scales)  # fmt: skip
            elif F.stage == "copy":
                _copy(
                    half + lane.rows,
                    x,
                    num_tokens.to(tl.int64) * F.width,
                    worker,
                    num_workers,
                    F.dtype,
                    F.aligned,
                    F.block,
                )
            later = num_workers - 1 - worker  # the last workers have the least of the tokens
            if scales != 0:
                _copy(half + lane.scales, scales, num_tokens * F.num_scales, later, num_workers, tl.int32, False, SMALL)
            if weights != 0:
                dst = tl.where(kept != 0, kept, half + lane.slot_values)
                _copy(dst, weights, num_tokens * F.slots, later, num_workers, tl.int32, False, SMALL)
        elif F.id_dtype is not None:
            ids_ptr, placement_ptr = ids.to(tl.pointer_type(F.id_dtype)), int32s(placement)
            if program < call.size:
                _list_tokens(call, lane, turn, routing, ids_ptr, placement_ptr, num_tokens, num_experts, num_redundant,
                             bad_id, F.slots, F.low_latency, F.token_tile)  # fmt: skip
            else:
                _count_slots(call, lane, turn, ids_ptr, placement_ptr, num_tokens * F.slots, num_experts,
                             F.slots, F.by_expert, F.expert_tile, F.slot_tile)  # fmt: skip


@device_function
def _serial(call, lane, turn, routing, next_serial, CACHED: tl.constexpr):
    serial_ptr = int32s(routing.header) + words.SERIAL
    if CACHED:
        serial = tl.load(serial_ptr)
        c.tell_serial(call, lane, turn, serial)
    else:
        serial = tl.atomic_add(int32s(next_serial), 1, sem="relaxed") + 1
        tl.store(serial_ptr, serial)
    return serial


@device_function
def _list_tokens(
    call, lane, turn, routing, ids_ptr, placement_ptr, num_tokens, num_experts, num_redundant, bad_id,
    SLOTS: tl.constexpr, LOW_LATENCY: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Tell this program's rank which tokens have experts there. Program 0 also checks the ids and fills `sent`."""
    peer, slots = tl.program_id(0), tl.arange(0, triton.next_power_of_2(SLOTS))[None, :]
    half, first = c.half(call, lane, peer, turn), call.rank * lane.max_tokens.to(tl.int32)
    count = peer * 0
    worst = tl.zeros([TILE, triton.next_power_of_2(SLOTS)], ids_ptr.dtype.element_ty)
    for start in range(0, num_tokens, TILE):
        tokens = start + tl.arange(0, TILE)
        index, exists = tokens[:, None] * SLOTS + slots, (tokens[:, None] < num_tokens) & (slots < SLOTS)
        ids = tl.load(ids_ptr + index, exists, other=-1)
        filled = (ids >= 0) & (ids < num_experts)
        worst = tl.where(filled | (ids == -1), worst, ids)
        homes = tl.load(placement_ptr + ids, filled, other=0)
        local = tl.where(filled & (homes & 63 == peer), homes >> 6, -1)
        if LOW_LATENCY:
            goes, heads, present = tl.max(local, 1) >= 0, tokens * 64, filled
        else:
            peers = tl.reduce_or(tl.where(filled, tl.full([], 1, tl.int64) << (homes & 63), 0), 1)
            goes, present = peers >> peer & 1 != 0, slots < count_bits(peers)[:, None]
            heads = tokens * 64 + count_bits(peers & (tl.full([], 1, tl.int64) << peer) - 1)
        entries = first + count + tl.cumsum(goes.to(tl.int32), 0) - 1
        tl.store(int32s(half + lane.heads) + entries, heads, goes)
        tl.store(int32s(half + lane.experts) + entries[:, None] * SLOTS + slots, local, goes[:, None] & exists)
        sent = tl.where(filled, words.SLOT_FILLED, 0) + tl.where(present, words.TERM_PRESENT, 0)
        tl.store(int32s(routing.sent) + index, sent, exists & (peer == 0))
        count += tl.sum(goes.to(tl.int32), 0)
    tl.store(int32s(half + lane.counts) + (call.rank + 1) * lane.width - 1, count)
    if peer == 0:
        if tl.max((worst != 0).to(tl.int32)) != 0:
            signals.fail_routing(
                call, bad_id, tl.where(tl.max(worst) > 0, tl.max(worst) - num_redundant, tl.min(worst))
            )


@device_function
def count_bits(bits):
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return ((bits + (bits >> 4) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56).to(tl.int32)


@device_function
def _count_slots(
    call, lane, turn, ids_ptr, placement_ptr, num_slots, num_experts,
    SLOTS: tl.constexpr, BY_EXPERT: tl.constexpr, EXPERTS: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Tell some experts' ranks how many slots chose each, and BY_EXPERT each slot's position among those."""
    experts = (tl.program_id(0) - call.size) * EXPERTS + tl.arange(0, EXPERTS)
    exists = experts < num_experts
    homes = tl.load(placement_ptr + experts, exists, other=0)
    halves = c.half(call, lane, homes & 63, turn)
    positions_ptr = int32s(halves + lane.positions) + call.rank * lane.max_tokens * SLOTS
    counts = tl.zeros([EXPERTS], tl.int32)
    for start in range(0, num_slots, TILE):
        slots = start + tl.arange(0, TILE)[None, :]
        ids = tl.load(ids_ptr + slots, slots < num_slots, other=-1).to(tl.int32)
        chosen = (ids == experts[:, None]) & exists[:, None]
        if BY_EXPERT:
            tl.store(positions_ptr[:, None] + slots, counts[:, None] + tl.cumsum(chosen.to(tl.int32), 1) - 1, chosen)
        counts += tl.sum(chosen.to(tl.int32), 1)
    tl.store(int32s(halves + lane.counts) + call.rank * lane.width + (homes >> 6), counts, exists)


@device_function
def _copy(dst, src, count, worker, num_workers, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr):
    for block in range(worker, tl.cdiv(count, BLOCK), num_workers):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(elements(src, DTYPE, ALIGNED) + index, index < count)
        tl.store(elements(dst, DTYPE, ALIGNED) + index, values, index < count)


@device_function
def _quantize(
    codes, scales, x, num_tokens, round_scales, worker, num_workers,
    DTYPE: tl.constexpr, HIDDEN: tl.constexpr, ALIGNED: tl.constexpr, GROUPS: tl.constexpr, NUM_SCALES: tl.constexpr,
):  # fmt: skip
    for start in range(worker * GROUPS, num_tokens.to(tl.int64) * NUM_SCALES, num_workers * GROUPS):
        groups = tl.cast(start, tl.int64) + tl.arange(0, GROUPS)
        tokens = groups // NUM_SCALES
        columns = (groups % NUM_SCALES).to(tl.int32)[:, None] * grouped.SCALE_GROUP + tl.arange(0, grouped.SCALE_GROUP)
        index, exists = tokens[:, None] * HIDDEN + columns, (tokens[:, None] < num_tokens) & (columns < HIDDEN)
        values, scale = quantize(tl.load(elements(x, DTYPE, ALIGNED) + index, exists, other=0.0), round_scales)
        tl.store(float32s(scales) + groups, scale, tokens < num_tokens)
        tl.store(elements(codes, tl.int8, ALIGNED) + index, values, exists)
