"""The Numba kernels that read the ranks' stages. `runtime.cpu.signals` says why a stage may be read."""

from crossrank.kernels.cpu.rows import share
from crossrank.kernels.norm.cpu import inverse_rms
from crossrank.numerics.pointers import floats, load, store
from crossrank.runtime.cpu import machine
from crossrank.runtime.cpu.signals import RANK, SIZE, STAGE_BYTES, begin, meet, post, stage
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


@jit
def exchange(link: int, step: int, signature: int) -> None:
    post(link, step, signature)
    meet(link, step, signature)


@jit
def publish(link: int, signature: int, src: int, num_bytes: int) -> int:
    """A whole step, after which every rank's bytes are in its stage. Returns its number."""
    step = begin(link)
    machine.copy(stage(link, machine.load(link + RANK), step), src, num_bytes)
    exchange(link, step, signature)
    return step


@jit
def fold_rows(
    part: int, num_parts: int, link: int, step: int, fold: int,
    offset: int, row_bytes: int, num_rows: int, width: int, out: int, out_row_bytes: int,
) -> None:  # fmt: skip
    """Sum rows that start `offset` bytes into every rank's stage. `fold` is from `numerics.cpu.fold_address`."""
    size, sources = machine.load(link + SIZE), machine.stack_words()
    for row in range(*share(num_rows, part, num_parts)):
        for peer in range(size):
            machine.store(sources + 8 * peer, stage(link, peer, step) + offset + row * row_bytes)
        machine.call_address(fold, (out + row * out_row_bytes, sources, size, width, size))


@jit
def reduce_and_norm(
    link: int, signature: int, fold: int, num_rows: int, width: int, row_bytes: int,
    x: int, residual_ptr: int, weight_ptr: int, normed_ptr: int, total_ptr: int, total: int, eps: float, offset: float,
) -> None:  # fmt: skip
    """A step for each stageful of rows. A row stays in the first cache from its sum to its norm."""
    height = STAGE_BYTES // row_bytes
    for first in range(0, num_rows, height):
        count = min(height, num_rows - first)
        step = publish(link, signature, x + first * row_bytes, count * row_bytes)
        for row in range(first, first + count):
            fold_rows(0, 1, link, step, fold, (row - first) * row_bytes, 0, 1, width, total + row * row_bytes, 0)
            sums, residual = floats(total_ptr) + row * width, floats(residual_ptr) + row * width
            for i in range(0, width, LANES):
                store(sums, i, width, load(sums, i, width) + load(residual, i, width))
            scale, normed = inverse_rms(sums, width, eps), floats(normed_ptr) + row * width
            for i in range(0, width, LANES):
                store(normed, i, width, load(sums, i, width) * scale * (load(floats(weight_ptr), i, width) + offset))
