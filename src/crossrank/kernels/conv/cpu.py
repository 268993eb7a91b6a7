"""The convolution on the CPU. A task is one sequence's block of channels, with its taps and past inputs as float32."""

from typing import Any

from numba import types
from numba.extending import intrinsic
from torch import Tensor

from crossrank.kernels.cpu.rows import share
from crossrank.kernels.sequences.cpu import Batch, checked_batch, find_sequence
from crossrank.numerics.pointers import clear, float32s, floats, load, load_all, lowering, store, store_all, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

_BLOCK = 512
_PART_BYTES = 7 * _BLOCK * 4


def causal_conv_step(
    x: Tensor, weight: Tensor, state: Tensor, seats: Tensor, fresh: Tensor | None, out: Tensor
) -> None:
    causal_conv(x, weight, state, seats, None, fresh, out)


def causal_conv(
    x: Tensor, weight: Tensor, state: Tensor, seats: Tensor, starts: Tensor | None, fresh: Tensor | None, out: Tensor
) -> None:
    batch = checked_batch(seats, starts, fresh, len(state), len(x))
    num_parts = threads.num_parts(4 * x.numel())
    threads.run(
        _conv, num_parts, tagged(x), x.stride(0), tagged(weight), tagged(state), *state.stride(), batch,
        tagged(out), out.stride(0), len(seats), x.shape[1], tape.scratch("conv", num_parts * _PART_BYTES),
    )  # fmt: skip


@intrinsic
def _store_taps(typing_context: Any, taps: Any, weight: Any, count: Any) -> Any:
    """Spread the weights of up to 16 channels, `count` numbers in all, over the four rows of `taps`."""

    def emit(taps: Any, weight: Any, count: Any) -> None:
        a, b, c, d = ((weight + i).read(count=taps.builder.sub(count, count.type(i))) for i in range(0, 64, LANES))
        low, high = simd.shuffle(a, b, list(range(32))), simd.shuffle(c, d, list(range(32)))
        for tap in range(4):
            (taps + tap * _BLOCK).write(simd.shuffle(low, high, list(range(tap, 64, 4))))

    return types.none(taps, weight, count), lowering(emit)


@jit
def _copy_strided(dst: Any, dst_stride: int, src: Any, src_stride: int, count: int) -> None:
    if dst_stride == 1 and src_stride == 1:
        for i in range(0, count, LANES):
            store(dst, i, count, load(src, i, count))
    else:
        for i in range(count):
            dst[i * dst_stride] = src[i * src_stride]


@jit
def _conv(
    part: int, num_parts: int, x_ptr: int, x_stride: int, weight_ptr: int,
    state_ptr: int, state_seat: int, state_channel: int, state_age: int,
    batch: Batch,
    out_ptr: int, out_stride: int, num_sequences: int, num_channels: int, scratch_ptr: int,
) -> None:  # fmt: skip
    taps = float32s(scratch_ptr + part * _PART_BYTES)
    past, num_blocks = taps + 4 * _BLOCK, (num_channels + _BLOCK - 1) // _BLOCK
    for task in range(*share(num_blocks * num_sequences, part, num_parts)):
        seat, start, end, fresh = find_sequence(batch, task % num_sequences)
        first = task // num_sequences * _BLOCK
        width = min(_BLOCK, num_channels - first)
        if seat < 0 or start == end:
            for token in range(start, end):
                clear(floats(out_ptr) + (token * out_stride + first), width)
            continue
        for i in range(0, width, LANES):
            _store_taps(taps + i, floats(weight_ptr) + 4 * (first + i), 4 * (width - i))
        state = floats(state_ptr) + (seat * state_seat + first * state_channel)
        clear(past, 3 * _BLOCK)
        for age in range(0 if fresh else 3):
            _copy_strided(past + age * _BLOCK, 1, state + age * state_age, state_channel, width)
        for token in range(start, end):
            x, out = floats(x_ptr) + (token * x_stride + first), floats(out_ptr) + (token * out_stride + first)
            for i in range(0, width, LANES):
                total = load_all(past, i) * load_all(taps, i)
                for age in range(1, 4):
                    value = load(x, i, width) if age == 3 else load_all(past, age * _BLOCK + i)
                    total = simd.fma(value, load_all(taps, age * _BLOCK + i), total)
                    store_all(past, (age - 1) * _BLOCK + i, value)
                store(out, i, width, simd.silu(total))
        for age in range(3):
            _copy_strided(state + age * state_age, state_channel, past + age * _BLOCK, 1, width)
