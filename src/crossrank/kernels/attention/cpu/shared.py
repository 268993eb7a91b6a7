"""What decode and prefill have in common on the CPU: the check of the page table, and a head's last step."""

import math
from typing import Any, NamedTuple

from torch import Tensor

from crossrank.kernels.cpu.rows import Rows, round_up, row_at
from crossrank.numerics.pointers import floats, int32s, load, load_all, store, tagged
from crossrank.toolchain.cpu import simd, tape
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES

LOG2_E = math.log2(math.e)  # it joins the scale, so that a weight is 2 ** (score - peak)


class Contexts(NamedTuple):
    table: int  # the address of each sequence's pages
    width: int  # of the table
    lengths: int
    num_sequences: int
    window: int  # or 0


class Heads(NamedTuple):
    num_kv_heads: int
    group_size: int  # query heads that share a KV head
    size: int
    pitch: int  # the size, padded
    value_size: int  # at most the size
    value_pitch: int

    @staticmethod
    def of(q: Tensor, v_cache: Tensor, unit: int) -> "Heads":
        (_, num_heads, size), (_, _, num_kv_heads, value_size) = q.shape, v_cache.shape
        sizes = size, round_up(size, unit), value_size, round_up(value_size, unit)
        return Heads(num_kv_heads, num_heads // num_kv_heads, *sizes)


class Outputs(NamedTuple):
    out: Rows
    gate: Rows
    lse: Rows
    sinks: int

    @staticmethod
    def of(out: Tensor, gate: Tensor | None, lse: Tensor | None, sinks: Tensor | None) -> "Outputs":
        return Outputs(Rows.of(out), Rows.of(gate), Rows.of(lse), tagged(sinks))


def checked_contexts(
    page_table: Tensor, lengths: Tensor, cache: Tensor, window: int, starts: Tensor | None = None
) -> Contexts:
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

    contexts = Contexts(tape.address(page_table), width, tape.address(lengths), num_sequences, window)
    tape.run(_first_bad_page, contexts, tape.address(starts), num_pages, page_size, on_status=refuse)
    return contexts


@jit(forceinline=True)
def first_seen(position: int, window: int) -> int:
    return max(position + 1 - window, 0) if window else 0


@jit
def _first_bad_page(contexts: Contexts, starts_ptr: int, num_pages: int, page_size: int) -> int:
    table_ptr, width, lengths_ptr, num_sequences, window = contexts
    for sequence in range(num_sequences):
        length = int32s(lengths_ptr)[sequence]
        if not 0 <= length <= width * page_size:
            return (sequence + 1) * (width + 1)
        num_new = int32s(starts_ptr)[sequence + 1] - int32s(starts_ptr)[sequence] if starts_ptr else 1
        for column in range(first_seen(length - num_new, window) // page_size, (length + page_size - 1) // page_size):
            if not 0 <= int32s(table_ptr)[sequence * width + column] < num_pages:
                return sequence * (width + 1) + column + 1
    return 0


@jit
def finish_head(outputs: Outputs, token: int, head: int, size: int, values: Any, peak: float, total: float) -> None:
    """`values` and `total` are sums weighted by 2 ** (score - peak)."""
    outs, gates, lses, sinks_ptr = outputs
    divisor, log_total = total, peak / LOG2_E + math.log(total)
    sink = simd.total(load(floats(sinks_ptr) + head, 0, 1)) if sinks_ptr else -math.inf
    if sink != -math.inf:
        divisor += math.exp(sink - peak / LOG2_E)  # if this overflows, the result is rightly 0
        log_total = max(log_total, sink) + math.log1p(math.exp(-abs(log_total - sink)))
    out, gate = row_at(outs, token, head), row_at(gates, token, head)
    for i in range(0, size, LANES):
        # Adding 0 drops a zero's sign, which masked values can change.
        result = (load_all(values, i) + 0.0) / divisor if total != 0 else simd.splat(0.0)
        store(out, i, size, result * simd.sigmoid(load(gate, i, size)) if gates.tagged else result)
    if lses.tagged:
        row_at(lses, 0, token)[head] = log_total
