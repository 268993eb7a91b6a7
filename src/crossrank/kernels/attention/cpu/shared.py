"""What decode and prefill have in common on the CPU: the check of the page table, and a head's last step."""

import math
from typing import Any

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows
from crossrank.numerics.pointers import float32s, floats, int32s, load, load_all, store
from crossrank.toolchain.cpu import simd, tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

LOG2_E = math.log2(math.e)  # it joins the scale, so that a weight is 2 ** (score - peak)
LOWEST = -3.0e38  # the first peak: with -inf, score - peak would be NaN


def check_pages(page_table: Tensor, lengths: Tensor, cache: Tensor) -> None:
    (num_sequences, width), (num_pages, page_size) = page_table.shape, cache.shape[:2]

    def refuse(status: int) -> None:
        sequence, column = divmod(status - 1, width + 1)
        if column == width:
            length = int(lengths[sequence])
            raise ValueError(
                f"lengths[{sequence}] is {length}, but the page table holds 0 to {width * page_size} tokens"
            )
        page = int(page_table[sequence, column])
        raise ValueError(f"page_table[{sequence}, {column}] is {page}, but the cache has {num_pages} pages")

    numbers = tape.address(page_table), tape.address(lengths), num_sequences, width, num_pages, page_size
    tape.run(_first_bad_page, *numbers, on_status=refuse)


@jit
def _first_bad_page(
    table_ptr: int, lengths_ptr: int, num_sequences: int, width: int, num_pages: int, page_size: int
) -> int:
    for sequence in range(num_sequences):
        length = int32s(lengths_ptr)[sequence]
        if not 0 <= length <= width * page_size:
            return (sequence + 1) * (width + 1)
        for column in range((length + page_size - 1) // page_size):
            if not 0 <= int32s(table_ptr)[sequence * width + column] < num_pages:
                return sequence * (width + 1) + column + 1
    return 0


def output_numbers(out: Tensor, gate: Tensor | None, lse: Tensor | None) -> tuple[int, ...]:
    return *Rows.of(out), *Rows.of(gate), tape.address(lse), 0 if lse is None else lse.stride(0)


@jit
def finish_head(outputs: Any, token: int, head: int, size: int, values: Any, peak: float, total: float) -> None:
    """`values` and `total` are sums weighted by 2 ** (score - peak)."""
    out_ptr, out_head, out_token, gate_ptr, gate_head, gate_token, lse_ptr, lse_stride = outputs
    out = floats(out_ptr) + (token * out_token + head * out_head)
    gate = floats(gate_ptr) + (token * gate_token + head * gate_head)
    for i in range(0, size, LANES):
        result = load_all(values, i) / total if total != 0 else simd.splat(0.0)
        store(out, i, size, result * simd.sigmoid(load(gate, i, size)) if gate_ptr else result)
    if lse_ptr:
        float32s(lse_ptr)[token * lse_stride + head] = peak / LOG2_E + math.log(total)
