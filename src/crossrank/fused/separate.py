"""A product or a norm beside one of the collectives, which carries the fused call's signature.

Over the network the rows go in chunks, and the product of one chunk runs beside the collective of its neighbour: on
a second thread, or on a second stream. The two never share a buffer, and each turn ends only when both have ended.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.collectives import plans
from crossrank.collectives.calls import AllReduce, Exchange, Piece, Plan
from crossrank.fused.calls import Gathering, Norm, NormPlan, ProductPlan, Reduction, share_of_rows
from crossrank.fused.local import multiply
from crossrank.numerics.formats import rule_for
from crossrank.runtime.group import Group
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cuda.streams import stream_for

_CHUNK_BYTES = 4 << 20  # about a millisecond of a fast network, so that a call's fixed cost stays small
_LEAST_CHUNK_ROWS = 256  # with fewer, reading b again for each chunk costs more than the overlap gains


def prepare_reduction(group: Group, call: Reduction) -> ProductPlan:
    num_owners = group.size if call.scatter else 1
    chunks = _chunks(group, -(-call.m // num_owners), num_owners, call.n * call.partials.itemsize)

    def sum_for(height: int) -> Plan:
        num_bytes = height * call.n * call.partials.itemsize
        return (_reduce_scatter if call.scatter else _all_reduce)(group, call.text, call.partials, num_bytes)

    sums = {height: sum_for(height) for height in map(len, chunks)}
    await_products = _product_barrier(group, call.text)
    shares = [share_of_rows(call.m, owner, num_owners) for owner in range(num_owners)]

    def rows_of(a: Tensor, chunk: range) -> Tensor:
        """The chunk's rows of every owner. One that lacks the last row gets a stand-in, whose sum is dropped."""
        if num_owners == 1:
            return a[chunk.start : chunk.stop]
        if len(chunk) * num_owners == call.m:
            return a
        starts = (min(first + chunk.start, call.m) for first, _ in shares)
        pieces = [a.detach()[start : start + len(chunk)] for start in starts]
        return torch.cat([part for piece in pieces for part in (piece, a.detach()[: len(chunk) - len(piece)])])

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        def start(chunk: range) -> tuple[Tensor, Callable[[], None]]:
            in_place = not call.scatter and call.partials == call.dtype
            shape = len(chunk) * num_owners, call.n
            partial = out[chunk.start : chunk.stop] if in_place else a.new_empty(shape, dtype=call.partials)
            return partial, functools.partial(multiply, rows_of(a, chunk), b, partial)

        def finish(chunk: range, partial: Tensor) -> None:
            await_products()
            rows = out[chunk.start : chunk.stop]
            if rows.dtype == partial.dtype and len(rows) == len(chunk):
                return sums[len(chunk)](partial, rows)
            total = partial.new_empty(len(chunk), call.n) if call.scatter else partial
            sums[len(chunk)](partial, total)
            rows.copy_(total[: len(rows)])

        partial, product = start(chunks[0])
        product()
        for chunk, following in zip(chunks, chunks[1:], strict=False):
            finished, (partial, product) = partial, start(following)
            with _beside(product, group, call.text):
                finish(chunk, finished)
        finish(chunks[-1], partial)

    return run if len(chunks) == 1 else functools.partial(tape.call, run)


def prepare_gathering(group: Group, call: Gathering) -> ProductPlan:
    row_bytes = call.k * call.dtype.itemsize
    chunks = _chunks(group, call.m, group.size, row_bytes)
    gathers = {height: _all_gather(group, call.text, call.dtype, height * row_bytes) for height in map(len, chunks)}
    await_products = _product_barrier(group, call.text)

    def run(a: Tensor, b: Tensor, out: Tensor) -> None:
        def gather(chunk: range) -> Tensor:
            rows = a.new_empty(group.size * len(chunk), call.k)
            await_products()
            gathers[len(chunk)](a[chunk.start : chunk.stop].contiguous(), rows)
            return rows

        def product(chunk: range, rows: Tensor) -> None:
            if len(chunk) == call.m:
                return multiply(rows, b, out)
            for peer, theirs in enumerate(rows.split(len(chunk))):
                multiply(theirs, b, out[peer * call.m + chunk.start :][: len(chunk)])

        rows = gather(chunks[0])
        for chunk, following in zip(chunks, chunks[1:], strict=False):
            with _beside(functools.partial(product, chunk, rows), group, call.text):
                rows = gather(following)
        product(chunks[-1], rows)
        await_products()

    return run if len(chunks) == 1 else functools.partial(tape.call, run)


def prepare_norm(group: Group, call: Norm) -> NormPlan:
    reduce = _all_reduce(group, call.text, call.dtype, math.prod(call.shape) * call.dtype.itemsize)

    def run(
        x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, normed: Tensor, total: Tensor
    ) -> None:
        reduce(x, total)
        kernels.add_rms_norm(residual, total, weight, eps, offset=offset, out=normed)

    return run


def _chunks(group: Group, num_rows: int, num_owners: int, row_bytes: int) -> list[range]:
    """Ranges of each owner's rows. An empty call has one too, since the ranks must still agree on it."""
    if group.internals.network is None or not num_rows * row_bytes:
        return [range(num_rows)]
    height = -(-max(_CHUNK_BYTES // row_bytes, _LEAST_CHUNK_ROWS) // num_owners)
    return [range(start, min(start + height, num_rows)) for start in range(0, num_rows, height)]


def _product_barrier(group: Group, text: str) -> Callable[[], None]:
    """Where ranks share a GPU, this waits in one block until every rank's product has ended. Elsewhere it does nothing.

    Some of cuBLAS's kernels need a cluster of free multiprocessors, which early ranks' waiting blocks can deny them.
    """
    island = group.internals.island
    if group.device.type != "cuda" or not island.link.shares_a_gpu:  # type: ignore[union-attr]
        return lambda: None
    return functools.partial(island.link.barrier, island.sign(text))


def _all_reduce(group: Group, text: str, dtype: torch.dtype, num_bytes: int) -> Plan:
    return plans.build(group, AllReduce(text, dtype, rule_for(dtype, "sum"), num_bytes, None))


def _reduce_scatter(group: Group, text: str, dtype: torch.dtype, num_bytes: int) -> Plan:
    call = Exchange("reduce_scatter", text, dtype, *_pieces(group, num_bytes), num_bytes, rule_for(dtype, "sum"))
    return plans.build(group, call)


def _all_gather(group: Group, text: str, dtype: torch.dtype, num_bytes: int) -> Plan:
    shares, wholes = _pieces(group, num_bytes)
    return plans.build(group, Exchange("all_gather", text, dtype, wholes, shares, num_bytes))


def _pieces(group: Group, num_bytes: int) -> tuple[tuple[Piece, ...], tuple[Piece, ...]]:
    """For each rank its share of a joined tensor, and the whole of a single one."""
    return tuple(Piece(peer * num_bytes, num_bytes) for peer in range(group.size)), (Piece(0, num_bytes),) * group.size


@contextlib.contextmanager
def _beside(work: Callable[[], None], group: Group, text: str) -> Iterator[None]:
    """Do `work` while the block runs. Peers wait for the chunks to come, so an exception closes the group."""
    assert group.internals.network is not None
    group.internals.network.check_capture(text)
    with group.internals.health.guard(text):
        if group.device.type == "cuda":
            main, side = torch.cuda.current_stream(group.device), stream_for("overlap", group.device)
            side.wait_stream(main)
            with torch.cuda.stream(side):
                work()
            try:
                yield
            finally:
                main.wait_stream(side)
        else:
            with ThreadPoolExecutor(1) as thread:
                done = thread.submit(torch.inference_mode()(work))
                yield
            done.result()
