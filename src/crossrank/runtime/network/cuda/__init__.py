"""Steps over NCCL, as three launches on the caller's stream, which a CUDA graph can hold:

    stamp   writes a header for each peer: the step's number, and the call's signature mixed with the pieces' lengths
    NCCL    moves the headers and the pieces
    check   compares the headers that came with those that went

A peer's small pieces are copied behind its header, since each further message costs a trip through NCCL's proxy.
"""

import collections
from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.runtime import devices
from crossrank.runtime.cuda.link import CudaLink
from crossrank.runtime.network.cuda import headers
from crossrank.runtime.network.engines import Nccl
from crossrank.runtime.network.steps import Carrier, Finish, Mark, Pair, Span, Step
from crossrank.runtime.network.watch import Watch
from crossrank.toolchain.cuda.launch import Launch

_HEADER_BYTES, _MOST_COPIED_BYTES = 16, 64 << 10
_CELL_BYTES = _MOST_COPIED_BYTES + 256
_MOST_TABLES = 4096  # far more than can be queued
_NO_MARK = 0, 0, 0
_SOURCE, _DESTINATION, _CELLS = range(3)


class NcclCarrier(Carrier):
    capturable = True

    def __init__(self, engine: Nccl, link: CudaLink, size: int, watch: Watch) -> None:
        self._engine, self._link, self._device, self._watch = engine, link, link.device, watch
        self._counts = torch.zeros(headers.NUM_COUNTS, dtype=torch.int64, device=link.device)
        self._cells = torch.zeros(2, size, _CELL_BYTES, dtype=torch.uint8, device=link.device)  # outgoing, incoming
        self._outgoing, self._incoming = (cells.data_ptr() for cells in self._cells)
        self._stamp, self._check = Launch(headers.stamp_kernel, 1, 16), Launch(headers.check_kernel, 1, 16)
        self._side = torch.cuda.Stream(link.device, priority=-1) if link.device.type == "cuda" else None
        self._tables: collections.deque[Tensor] = collections.deque(maxlen=_MOST_TABLES)
        self._captured: set[Step] = set()
        self._signature, self._unmarked = 0, _NO_MARK
        self._counts_address = self._counts.data_ptr()

    def mark(self, mark: Mark, subject: Tensor | None, at_once: bool) -> None:
        self._signature, words = (
            mark.signature,
            (mark.balance, mark.detail, 1 if subject is None else subject.data_ptr()),
        )
        self._unmarked = _NO_MARK if at_once else words
        if at_once:
            self._link.run(self._stamp, mark.signature, self._counts_address, *words, 0, 0, 0, 0, 0)

    def prepare(self, pairs: list[Pair], sends: Sequence[Span]) -> Step:
        if devices.is_capturing(self._device):
            raise ValueError("a call that crosses the network must have run once before it is captured in a CUDA graph")
        step = _Step(self, pairs)
        self._tables.append(step.table)
        return step

    def abandon(self) -> None:
        """The watch ends NCCL's kernels, and memory is reused only in the stream's order."""

    def start(self, step: "_Step", src: int, dst: int, beside: bool) -> Finish:
        link, signature, counts = self._link, self._signature, self._counts_address
        stream = link.order.next()
        if devices.is_capturing(self._device):
            self._captured.add(step)
            self._engine.is_captured = True
        if beside and (side := self._side) is not None:
            side.wait_stream(main := torch.cuda.current_stream(self._device))
            stream, arrived = side.cuda_stream, torch.cuda.Event()
        mark, self._unmarked, table = self._unmarked, _NO_MARK, step.address
        link.start(
            stream, self._stamp, signature, counts, *mark, table, step.num_peers, step.num_out, self._outgoing, src
        )
        self._enqueue(stream, step, (src, dst, self._outgoing))
        link.start(
            stream, self._check, signature, counts, table, step.num_peers, step.num_out, step.num_in,
            self._outgoing, self._incoming, dst,
        )  # fmt: skip
        if beside and side is not None:
            arrived.record(side)
            return lambda: main.wait_event(arrived)
        return _nothing

    def _enqueue(self, stream: int, step: "_Step", bases: tuple[int, int, int]) -> None:
        try:
            self._engine.enqueue(stream, step.messages, bases)
        except ConnectionError as error:
            self._watch.explain(str(error), step.messages[0][-1])


class _Step(Step):
    """Its table has three words for each peer (cell, salt), and for each copy out and then in (cell, offset, bytes)."""

    def __init__(self, carrier: NcclCarrier, pairs: list[Pair]) -> None:
        self._carrier = carrier
        self.messages: list[
            tuple[bool, int, int, int, int]
        ] = []  # whether it is sent, its base, offset, bytes and peer
        copies: tuple[list[tuple[int, int, int]], ...] = [], []
        for pair in pairs:
            cell = pair.peer * _CELL_BYTES
            for sent, spans, listed in (True, pair.sends, copies[0]), (False, pair.receives, copies[1]):
                copied, end = sum(_padded(span.nbytes) for span in spans) <= _MOST_COPIED_BYTES, cell + _HEADER_BYTES
                for span in spans if copied else ():
                    listed.append((end, span.offset, span.nbytes))
                    end += _padded(span.nbytes)
                start = cell if sent else cell + carrier._incoming - carrier._outgoing
                self.messages.append((sent, _CELLS, start, end - cell, pair.peer))
                base = _SOURCE if sent else _DESTINATION
                self.messages += [(sent, base, span.offset, span.nbytes, pair.peer) for span in spans if not copied]
        self.num_peers, self.num_out, self.num_in = len(pairs), *map(len, copies)
        rows = [(pair.peer * _CELL_BYTES, pair.salt, 0) for pair in pairs] + copies[0] + copies[1]
        self.table = torch.tensor(rows, dtype=torch.int64, device=carrier._device)
        self.address = self.table.data_ptr()

    def start(self, src: int, dst: int, *, beside: bool = False, lengths: Sequence[int] | None = None) -> Finish:
        return self._carrier.start(self, src, dst, beside)


def _padded(nbytes: int) -> int:
    return nbytes + -nbytes % 16


def _nothing() -> None:
    pass
