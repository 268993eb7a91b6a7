"""What decode and prefill have in common on the CPU: the check of the page table, and a head's last step."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, row_at
from crossrank.numerics.pointers import int32s, load, load_all, store
from crossrank.toolchain.cpu import simd, tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

LOG2_E = math.log2(math.e)  # it joins the scale, so that a weight is 2 ** (score - peak)
LOWEST = -3.0e38  # the first peak: with -inf, score - peak would be NaN


class Contexts(NamedTuple):
    table: int  # the address of each sequence's pages
    width: int  # of the table
    lengths: int
    num_sequences: int


class Heads(NamedTuple):
    num_kv_heads: int
    group_size: int  # query heads that share a KV head
    size: int
    pitch: int  # the size, padded


def checked_contexts(page_table: Tensor, lengths: Tensor, cache: Tensor) -> Contexts:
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

    contexts = Contexts(tape.address(page_table), width, tape.address(lengths), num_sequences)
    tape.run(_first_bad_page, contexts, num_pages, page_size, on_status=refuse)
    return contexts


@jit
def _first_bad_page(contexts: Contexts, num_pages: int, page_size: int) -> int:
    table_ptr, width, lengths_ptr, num_sequences = contexts
    for sequence in range(num_sequences):
        length = int32s(lengths_ptr)[sequence]
        if not 0 <= length <= width * page_size:
            return (sequence + 1) * (width + 1)
        for column in range((length + page_size - 1) // page_size):
            if not 0 <= int32s(table_ptr)[sequence * width + column] < num_pages:
                return sequence * (width + 1) + column + 1
    return 0


@jit
def finish_head(
    outs: Rows, gates: Rows, lses: Rows, token: int, head: int, size: int, values: Any, peak: float, total: float
) -> None:
    """`values` and `total` are sums weighted by 2 ** (score - peak)."""
    out, gate = row_at(outs, token, head), row_at(gates, token, head)
    for i in range(0, size, LANES):
        result = load_all(values, i) / total if total != 0 else simd.splat(0.0)
        store(out, i, size, result * simd.sigmoid(load(gate, i, size)) if gates.tagged else result)
    if lses.tagged:
        row_at(lses, 0, token)[head] = peak / LOG2_E + math.log(total)
