"""The fused operations on the CPU. A function that returns None has no kernel for the call, or a slower one.

Each chunk of a call is one step of `runtime.cpu.signals`. A rank alone writes its stage, between `begin` and `post`;
peers read it between `meet` and their next `post`. For a reduction the product's own stores fill the stage, and every
rank folds the rows that it wants straight out of its peers' caches. For a gathering, `a` is staged and the products
read it there. The chunks follow from the call alone.

Which half a step uses is known only once it has begun, so a tape replays the products as Python calls.
"""

import functools
import itertools
import math

from torch import Tensor

from crossrank.fused.calls import Gathering, Norm, NormPlan, ProductPlan, Reduction, share_of_rows
from crossrank.fused.cpu import panels, stages
from crossrank.kernels.cpu.rows import Rows
from crossrank.numerics.cpu import fold_address
from crossrank.numerics.formats import rule_for
from crossrank.numerics.pointers import tag, tagged
from crossrank.runtime.cpu import signals
from crossrank.runtime.cpu.link import CpuLink
from crossrank.toolchain.cpu import tape, threads

_CHUNK_ROWS = 512
_LEAST_GATHERED_ROWS = 256  # each peer's rows are a product of their own, which reads b again
_MOST_NORM_BYTES = 256 << 10  # of all ranks together; past it, two shots move less than one


def prepare_reduction(link: CpuLink, signature: int, call: Reduction) -> ProductPlan | None:
    rule, itemsize, text = rule_for(call.dtype, "sum"), call.partials.itemsize, call.text
    fold = fold_address(rule if call.partials == call.dtype else rule.final())
    first, end = share_of_rows(call.m, link.rank, link.size) if call.scatter else (0, call.m)
    row_chunks = _even_chunks(call.m, _CHUNK_ROWS, 16)
    column_chunks = _even_chunks(call.n, signals.STAGE_BYTES // itemsize // len(row_chunks[0]), 32)
    halves = [tag(signals.stage(link.address, link.rank, half), call.partials) for half in (0, 1)]

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        with link.health.guard(text):
            for rows, columns in itertools.product(row_chunks, column_chunks):
                step, width = signals.begin(link.address), len(columns)
                right = b if width == call.n else b[:, columns.start : columns.stop]
                panels.multiply(_rows_from(a, rows.start), len(rows), right, Rows(halves[step & 1], width))
                stages.exchange(link.address, step, signature)
                low, row_bytes = max(rows.start, first), width * itemsize
                if (count := min(rows.stop, end) - low) > 0:
                    sums = out.data_ptr() + ((low - first) * call.n + columns.start) * out.itemsize
                    threads.run(
                        stages.fold_rows, threads.num_parts(count * width * link.size), link.address, step, fold,
                        (low - rows.start) * row_bytes, row_bytes, count, width, sums, call.n * out.itemsize,
                    )  # fmt: skip

    return functools.partial(tape.call, run)


def prepare_gathering(link: CpuLink, signature: int, call: Gathering) -> ProductPlan | None:
    row_bytes = call.k * call.dtype.itemsize
    height = signals.STAGE_BYTES // row_bytes
    if min(height, call.m) < (1 if call.algorithm else _LEAST_GATHERED_ROWS):
        return None
    chunks, text = _even_chunks(call.m, height, 1), call.text

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        a = a.contiguous()
        with link.health.guard(text):
            for rows in chunks:
                mine = a.data_ptr() + rows.start * row_bytes
                step = stages.publish(link.address, signature, mine, len(rows) * row_bytes)
                for peer in range(link.size if out.numel() else 0):
                    theirs = Rows(tag(signals.stage(link.address, peer, step), call.dtype), call.k)
                    panels.multiply(theirs, len(rows), b, _rows_from(out, peer * call.m + rows.start))

    return functools.partial(tape.call, run)


def prepare_norm(link: CpuLink, signature: int, call: Norm) -> NormPlan | None:
    num_rows, width = math.prod(call.shape[:-1]), call.shape[-1]
    row_bytes = width * call.dtype.itemsize
    if row_bytes > signals.STAGE_BYTES or not call.algorithm and num_rows * row_bytes * link.size > _MOST_NORM_BYTES:
        return None
    numbers = link.address, signature, fold_address(rule_for(call.dtype, "sum")), num_rows, width, row_bytes

    def run(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, normed: Tensor, total: Tensor
    ) -> None:
        tape.keep(link)
        operands = tape.address(x), tagged(residual), tagged(weight), tagged(normed), tagged(total), total.data_ptr()
        tape.run(stages.reduce_and_norm, *numbers, *operands, eps, offset)

    return run


def _rows_from(matrix: Tensor, first: int) -> Rows:
    stride = matrix.stride(0)
    return Rows(tag(matrix.data_ptr() + first * stride * matrix.itemsize, matrix.dtype), stride)


def _even_chunks(count: int, most: int, unit: int) -> list[range]:
    """As few ranges as possible, of nearly one length, which is a multiple of `unit`."""
    num_units = -(-count // unit)
    length = -(-num_units // -(-num_units // (most // unit))) * unit
    return [range(start, min(start + length, count)) for start in range(0, count, length)]
