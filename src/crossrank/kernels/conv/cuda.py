"""A program takes a few tokens of one sequence, for a block of channels. A step is the case of one token."""

import triton
import triton.language as tl

from crossrank.kernels.cuda import await_inputs, early_start, prefetch_rows, silu
from crossrank.kernels.sequences.cuda import find_seat, find_tile, max_tiles, peek_seat
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv

# Tokens, channels and warps, measured on an H200.
_STEP_TILE = 1, 256, 4
_TILE = 8, 512, 4


def causal_conv_step(x, weight, state, seats, fresh, out):
    _launch(x, weight, state, seats, None, fresh, out, len(x), *_STEP_TILE)


def causal_conv(x, weight, state, seats, starts, fresh, out):
    _launch(x, weight, state, seats, starts, fresh, out, max_tiles(len(x), len(seats), _TILE[0]), *_TILE)


def _launch(x, weight, state, seats, starts, fresh, out, num_tiles, block_t, block_c, num_warps):
    _conv[(num_tiles * cdiv(x.shape[1], block_c),)](
        x, x.stride(0), weight, state, state.stride(), seats, starts, fresh, out, out.stride(0),
        len(x), len(seats), len(state), x.shape[1], block_t, block_c, num_warps=num_warps,
        enable_fp_fusion=False, **early_start(x),
    )  # fmt: skip


@device_function
def _load_row(x_ptrs, x_stride, state_ptrs, state_stride, row, inside, resumed):
    """Rows -3 to -1 of a sequence are its state."""
    new = tl.load(x_ptrs + row * x_stride, inside & (row >= 0), 0.0)
    return tl.where(row < 0, tl.load(state_ptrs + (row + 3) * state_stride, inside & resumed & (row < 0), 0.0), new)


@triton.jit(do_not_specialize=["seats_ptr", "starts_ptr", "fresh_ptr", "num_tokens", "num_sequences", "num_seats"])
def _conv(
    x_ptr, x_stride, weight_ptr, state_ptr, state_strides, seats_ptr, starts_ptr, fresh_ptr, out_ptr, out_stride,
    num_tokens, num_sequences, num_seats, C: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    tile, first_channel = tl.program_id(0) // BLOCKS, (tl.program_id(0) % BLOCKS).to(tl.int64) * BLOCK_C
    age_stride = tl.cast(state_strides[2], tl.int64)
    if starts_ptr is None:
        if first_channel + BLOCK_C <= C:
            likely, exists = peek_seat(seats_ptr, tile, num_seats)
            prefetch_rows(weight_ptr + 4 * first_channel, 0, tile == 0, 4 * BLOCK_C)
            dense = exists * (state_strides[1] == 1)
            prefetch_rows(state_ptr + likely * state_strides[0] + first_channel, age_stride, 3 * dense, BLOCK_C)
        await_inputs()
        sequence, start, count, first = tile, tile.to(tl.int64), tl.cast(1, tl.int64), tl.cast(0, tl.int64)
    else:
        await_inputs()
        sequence, start, count, first = find_tile(tile, starts_ptr, num_sequences, num_tokens, 1, BLOCK_T)
        if first >= count:
            return
        count, first = count.to(tl.int64), first.to(tl.int64)
    seat, resumed, present, absent = find_seat(seats_ptr, fresh_ptr, sequence, num_seats)
    channels = first_channel + tl.arange(0, BLOCK_C)
    inside = channels < C
    x_ptrs = x_ptr + start * x_stride + channels
    state_ptrs = state_ptr + seat * state_strides[0] + channels * state_strides[1]

    # Every load comes before the first store, so that all are in flight together.
    rows, taps = (), ()  # type: tuple, tuple
    for row in tl.static_range(-3, 0):
        rows += (_load_row(x_ptrs, x_stride, state_ptrs, age_stride, first + row, inside, resumed),)
    for row in tl.static_range(BLOCK_T):
        rows += (tl.load(x_ptrs + (first + row) * x_stride, inside & (first + row < count)),)
    for tap in tl.static_range(4):
        taps += (widen(tl.load(weight_ptr + 4 * channels + tap, inside)),)
    for row in tl.static_range(BLOCK_T):
        total = widen(rows[row]) * taps[0]
        for tap in tl.static_range(1, 4):
            total = tl.fma(widen(rows[row + tap]), taps[tap], total)
        result = narrow(tl.where(present, silu(total), absent), out_ptr.dtype.element_ty)
        tl.store(out_ptr + (start + first + row) * out_stride + channels, result, inside & (first + row < count))

    # A sequence's first tile alone touches the state, so no other program can see it change.
    if first == 0:
        kept = ()  # type: tuple
        for age in tl.static_range(3):
            if starts_ptr is None:
                kept += (rows[age + 1],)
            else:
                kept += (_load_row(x_ptrs, x_stride, state_ptrs, age_stride, count - 3 + age, inside, resumed),)
        tl.debug_barrier()  # The loads and the stores may be laid out on different threads.
        for age in tl.static_range(3):
            tl.store(state_ptrs + age * age_stride, kept[age], inside & present)
