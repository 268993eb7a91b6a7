"""Moves a dispatch's tokens. A program takes a block of one token at a time."""

# Kernels grow their tuples one element at a time.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from crossrank.ep import routing as words
from crossrank.ep.buffers import Lane
from crossrank.ep.cuda import context as c
from crossrank.ep.cuda.context import float32s, int32s
from crossrank.ep.routing import Parts
from crossrank.kernels.grouped import reference as grouped
from crossrank.numerics.cuda import encode, widen
from crossrank.runtime.cuda import signals
from crossrank.runtime.cuda.machine import elements, fence, words_at
from crossrank.toolchain.cuda.jit import device_function


@triton.jit
def fetch_kernel(link, signature, lane, routing, tokens, scales, zero_copy, outputs, F: tl.constexpr):
    """Read each entry once from its source's half, and write it to its rows."""
    lane, routing = Lane(*lane), Parts(*routing)
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    turns = c.open_lane(link, lane)
    turn, num_entries = tl.load(turns + c.OF_DISPATCH), tl.load(int32s(routing.header) + words.NUM_ENTRIES)
    call = c.attach(link, signature)
    if (zero_copy != 0) & (tl.program_id(0) == tl.num_programs(0) - 1):
        fence()  # for the places: here, in a program that is often idle, instead of ahead of the combine's header
    if call.alive:
        for item in range(tl.program_id(0), num_entries * BLOCKS, tl.num_programs(0)):
            entry, block = item // BLOCKS, item % BLOCKS
            origin, rows = tl.load(int32s(routing.origins) + entry), ()
            for slot in tl.static_range(tl.constexpr(F.slots if F.by_expert else 1)):
                rows += (tl.load(int32s(routing.spots) + entry * F.slots + slot) if F.by_expert else entry,)
            half, token = c.half(call, lane, origin & 63, turn), origin >> 6
            piece = read_piece(
                half + lane.rows, half + lane.scales, token, block, F.dtype, F.width, F.aligned, F.block, F.num_scales
            )
            for slot in tl.static_range(len(rows)):
                if rows[slot] >= 0:
                    write_piece(tokens, scales, rows[slot], piece, F.width, F.aligned, F.num_scales)
    else:
        c.spoil(outputs)


@triton.jit
def deliver_kernel(link, signature, lane, routing, x, scales, num_tokens, round_scales, F: tl.constexpr):
    """Write each token straight into its receivers' views."""
    lane, routing = Lane(*lane), Parts(*routing)
    BLOCKS: tl.constexpr = triton.cdiv(F.width, F.block)
    turn = tl.load(c.open_lane(link, lane) + c.OF_DISPATCH)
    call = c.attach(link, signature)
    places_ptr = words_at(c.half(call, lane, call.rank, turn ^ 1) + lane.places)
    for item in range(tl.program_id(0), tl.where(call.alive, num_tokens.to(tl.int32) * BLOCKS, 0), tl.num_programs(0)):
        token, block, places = item // BLOCKS, item % BLOCKS, ()
        for term in tl.static_range(tl.constexpr(F.terms)):
            present = tl.load(int32s(routing.sent) + token * F.slots + term) & words.TERM_PRESENT != 0
            places += (tl.where(present, tl.load(places_ptr + token * F.terms + term), -1),)
        if F.quantize:
            piece = read_piece_as_fp8(
                x, token, block, round_scales, F.dtype, F.width, F.aligned, F.block // grouped.SCALE_GROUP
            )
        else:
            piece = read_piece(x, scales, token, block, F.dtype, F.width, F.aligned, F.block, F.num_scales)
        for term in tl.static_range(tl.constexpr(F.terms)):
            if places[term] >= 0:
                window, row = signals.window(call, places[term] & 63), places[term] >> 6
                write_piece(window + lane.view, window + lane.view_scales, row, piece, F.width, F.aligned, F.num_scales)


@device_function
def quantize(groups, round_scales):
    """The e4m3fn codes, as int8, and the scales of a 2-D tile with a group in each row."""
    values = widen(groups)
    # As integers, magnitudes keep their order and NaN is the largest.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1).to(tl.float32, bitcast=True)
    scales = tl.div_rn(tl.where(largest < 1e-4, 1e-4, largest), 448.0)
    powers = ((scales.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    scales = tl.where((round_scales != 0) & (scales == scales), powers, scales)
    quotients = tl.div_rn(values, tl.broadcast_to(scales[:, None], values.shape))
    return encode(quotients, "e4m3fn").to(tl.int8), scales


@device_function
def read_piece(
    rows, scales, row, block,
    DTYPE: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr, NUM_SCALES: tl.constexpr,
):  # fmt: skip
    """A piece of a row: columns and their values, then any scales in the same way. A row's blocks share those out."""
    columns, row = block * BLOCK + tl.arange(0, BLOCK), tl.cast(row, tl.int64)
    piece = columns, tl.load(elements(rows, DTYPE, ALIGNED) + row * WIDTH + columns, columns < WIDTH)
    if NUM_SCALES > 0:
        SHARE: tl.constexpr = triton.next_power_of_2(triton.cdiv(NUM_SCALES, triton.cdiv(WIDTH, BLOCK)))
        groups = block * SHARE + tl.arange(0, SHARE)
        piece += (groups, tl.load(float32s(scales) + row * NUM_SCALES + groups, groups < NUM_SCALES))
    return piece


@device_function
def read_piece_as_fp8(
    rows, row, block, round_scales,
    DTYPE: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    groups = block * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * grouped.SCALE_GROUP + tl.arange(0, grouped.SCALE_GROUP)
    row_ptr = elements(rows, DTYPE, ALIGNED) + tl.cast(row, tl.int64) * WIDTH
    codes, scales = quantize(tl.load(row_ptr + columns, columns < WIDTH, other=0.0), round_scales)
    return columns, codes, groups, scales


@device_function
def write_piece(rows, scales, row, piece, WIDTH: tl.constexpr, ALIGNED: tl.constexpr, NUM_SCALES: tl.constexpr):
    row = tl.cast(row, tl.int64)
    tl.store(elements(rows, piece[1].dtype, ALIGNED) + row * WIDTH + piece[0], piece[1], piece[0] < WIDTH)
    if NUM_SCALES > 0:
        tl.store(float32s(scales) + row * NUM_SCALES + piece[2], piece[3], piece[2] < NUM_SCALES)
