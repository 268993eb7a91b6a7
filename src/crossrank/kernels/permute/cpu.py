"""Sorting, expanding and combining rows on the CPU."""

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, share
from crossrank.numerics.pointers import clear, copy, float32s, floats, int32s, load, store, tagged
from crossrank.toolchain.cpu import simd, tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def expert_index(ids: Tensor, slot_to_row: Tensor, row_to_slot: Tensor, sizes: Tensor) -> None:
    outputs = tape.address(slot_to_row), tape.address(row_to_slot), tape.address(sizes)
    tape.run(sort_slots, tape.address(ids), 0, 1, ids.shape[0], 0, sizes.shape[0], *outputs)


@jit
def sort_slots(
    ids_ptr: int, ids_stride: int, num_tokens: int, top_k: int, first_expert: int, num_experts: int,
    slot_to_row_ptr: int, row_to_slot_ptr: int, sizes_ptr: int,
) -> None:  # fmt: skip
    slot_to_row, row_to_slot, sizes = int32s(slot_to_row_ptr), int32s(row_to_slot_ptr), int32s(sizes_ptr)
    clear(sizes, num_experts)
    for token in range(num_tokens):
        for choice in range(top_k):
            slot, expert = token * top_k + choice, int32s(ids_ptr)[token * ids_stride + choice] - first_expert
            slot_to_row[slot] = row_to_slot[slot] = -1
            if 0 <= expert < num_experts:
                slot_to_row[slot] = expert
                sizes[expert] += 1
    # `sizes` serves as each expert's next row, and so ends as the running totals.
    row = 0
    for expert in range(num_experts):
        size = sizes[expert]
        sizes[expert] = row
        row += size
    for slot in range(num_tokens * top_k):
        expert = slot_to_row[slot]
        if expert >= 0:
            row = sizes[expert]
            slot_to_row[slot], row_to_slot[row], sizes[expert] = row, slot, row + 1
    for expert in range(num_experts - 1, 0, -1):
        sizes[expert] -= sizes[expert - 1]


def expand_rows(x: Tensor, row_to_slot: Tensor, top_k: int, out: Tensor) -> None:
    gather(x[:, None], row_to_slot, top_k, out[:, None])


def gather(source: Tensor, indices: Tensor, divisor: int, out: Tensor) -> None:
    """out[i] ← source[indices[i] // divisor], or zeros if there is none, for three dimensions."""
    tensors = *Rows.of(source), *Rows.of(out), tape.address(indices)
    threads.run(_gather, threads.num_parts(out.numel()), *tensors, divisor, source.shape[0], *out.shape)


@jit
def _gather(
    part: int, num_parts: int, src_ptr: int, src_stride: int, src_group: int, out_ptr: int, out_stride: int,
    out_group: int, indices_ptr: int, divisor: int, num_sources: int, count: int, height: int, width: int,
) -> None:  # fmt: skip
    for index in range(*share(count * height, part, num_parts)):
        group, row = index // height, index % height
        source, out = int32s(indices_ptr)[group] // divisor, floats(out_ptr) + (group * out_group + row * out_stride)
        if 0 <= source < num_sources:
            copy(out, floats(src_ptr) + (source * src_group + row * src_stride), width)
        else:
            clear(out, width)


def combine_rows(rows: Tensor, slot_to_row: Tensor | None, weights: Tensor, out: Tensor) -> None:
    stride = 0 if slot_to_row is None else slot_to_row.stride(0)
    combine(Rows.of(rows), rows.shape[0], tape.address(slot_to_row), stride, weights, out)


def combine(rows: Rows, num_rows: int, slot_to_row: int, slots_stride: int, weights: Tensor, out: Tensor) -> None:
    top_k = weights.shape[1]
    threads.run(
        _combine, threads.num_parts(out.numel() * top_k), rows.tagged, rows.stride, num_rows, slot_to_row, slots_stride,
        tape.address(weights), weights.stride(0), tagged(out), out.stride(0), *out.shape, top_k,
    )  # fmt: skip


@jit
def _combine(
    part: int, num_parts: int, rows_ptr: int, rows_stride: int, num_rows: int, slots_ptr: int, slots_stride: int,
    weights_ptr: int, weights_stride: int, out_ptr: int, out_stride: int, num_tokens: int, width: int, top_k: int,
) -> None:  # fmt: skip
    for token in range(*share(num_tokens, part, num_parts)):
        weights, out = float32s(weights_ptr) + token * weights_stride, floats(out_ptr) + token * out_stride
        for i in range(0, width, 2 * LANES):
            first = second = simd.splat(0.0)
            for choice in range(top_k):
                index = int32s(slots_ptr)[token * slots_stride + choice] if slots_ptr else token * top_k + choice
                if 0 <= index < num_rows:
                    row = floats(rows_ptr) + index * rows_stride
                    first += load(row, i, width) * weights[choice]
                    second += load(row, i + LANES, width) * weights[choice]
            store(out, i, width, first)
            store(out, i + LANES, width, second)
