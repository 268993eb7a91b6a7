"""Turns a step's chunks into the model's inputs, at addresses that depend only on the step's size."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.request import Chunk
from crossrank.models.batch import DECODE_PADDING, Batch, Capacity

_ALIGNMENT = 16


class StepInputs(NamedTuple):
    batch: Batch
    tokens: Tensor  # -1 for a sequence's last token, which is on the device. A decode step has only such
    token_seats: Tensor  # where those are
    sample_seats: Tensor  # for each row of logits


class _Paging(NamedTuple):
    """One set of pages: that of the layers that see everything, or that of those with a window."""

    locations: str  # the names of its fields in a Batch
    table_name: str
    pages_of: Callable[[Chunk], list[int]]
    table: Tensor
    host_table: np.ndarray | None  # the same memory, on the CPU

    @staticmethod
    def make(locations: str, table_name: str, pages: str, shape: tuple[int, int], device: torch.device) -> "_Paging":
        table = torch.zeros(shape, dtype=torch.int32, device=device)
        host_table = None if table.is_cuda else table.numpy()
        return _Paging(locations, table_name, operator.attrgetter(pages), table, host_table)


class Inputs:
    """Fields are written with NumPy, and reach a GPU in one copy. Each page table, being wide, takes another."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._page_size = capacity.page_size
        num_rows, num_pages = capacity.num_seats + DECODE_PADDING, -(-capacity.context // capacity.page_size)
        self._host = torch.zeros(36 * capacity.step_tokens + 80 * num_rows, dtype=torch.uint8)
        self._memory = self._host.to(device)
        shape = num_rows, num_pages + -num_pages % 16
        self._pagings = [_Paging.make("cache_locations", "page_table", "pages", shape, device)]
        if capacity.window:
            self._pagings.append(_Paging.make("window_locations", "window_table", "window_pages", shape, device))
        # After a step has streamed the weights through the CPU's caches, making one view takes 20 µs.
        self._layout = functools.lru_cache(maxsize=128)(
            functools.partial(_lay_out, self._host, self._memory, self._pagings)
        )

    def for_decode(self, chunks: Sequence[Chunk], size: int) -> StepInputs:
        fields, inputs, num_bytes = self._layout(size, size, len(chunks), None)
        positions = [chunk.start for chunk in chunks]
        _write(fields["positions"], positions, 0)
        for paging in self._pagings:
            pages = [paging.pages_of(chunk)[chunk.start // self._page_size] for chunk in chunks]
            locations = [page * self._page_size + n % self._page_size for page, n in zip(pages, positions, strict=True)]
            _write(fields[paging.locations], locations, -1)
        self._finish(fields, num_bytes, chunks)
        return inputs

    def for_prefill(self, chunks: Sequence[Chunk], padded: tuple[int, int] | None) -> StepInputs:
        """The outputs are the tokens that sample, and then those that score a prompt."""
        starts = [0, *itertools.accumulate(chunk.stop - chunk.start for chunk in chunks)]
        spans = list(zip(chunks, starts, starts[1:], strict=False))
        sampling = [end - 1 for chunk, _, end in spans if chunk.samples]
        outputs = sampling + [first + n - chunk.start for chunk, first, _ in spans for n in chunk.scored]
        num_tokens, size = padded or (starts[-1], len(chunks))
        fields, inputs, num_bytes = self._layout(num_tokens, size, len(sampling), size if padded else len(outputs))
        for chunk, first, end in spans:
            positions = fields["positions"][first:end] = np.arange(chunk.start, chunk.stop)
            pages, places = np.divmod(positions, self._page_size)
            for paging in self._pagings:
                fields[paging.locations][first:end] = np.array(paging.pages_of(chunk))[pages] * self._page_size + places
            fields["tokens"][first:end] = -1 if chunk.decodes else chunk.request.tokens[chunk.start : chunk.stop]
            fields["token_seats"][first:end] = chunk.seat
        for name in "positions", "tokens", "token_seats":
            fields[name][starts[-1] :] = 0
        for paging in self._pagings:
            fields[paging.locations][starts[-1] :] = -1
        _write(fields["starts"], starts, starts[-1])
        _write(fields["fresh"], [chunk.start == 0 for chunk in chunks], False)
        _write(fields["outputs"], outputs, 0)
        self._finish(fields, num_bytes, chunks)
        return inputs

    def _finish(self, fields: dict[str, np.ndarray], num_bytes: int, chunks: Sequence[Chunk]) -> None:
        _write(fields["lengths"], [chunk.stop for chunk in chunks], 0)
        _write(fields["state_seats"], [chunk.seat for chunk in chunks], -1)
        fields["sample_seats"][:] = [chunk.seat for chunk in chunks if chunk.samples]
        # Kernels use no page past a sequence's length, so what earlier steps left in the table is harmless.
        width = -(-max((chunk.stop for chunk in chunks), default=0) // self._page_size)
        for paging in self._pagings:
            table = np.zeros((len(chunks), width), np.int32) if paging.host_table is None else paging.host_table
            for row, pages in enumerate(map(paging.pages_of, chunks)):
                table[row, : min(width, len(pages))] = pages[:width]
            if paging.host_table is None:
                paging.table[: len(chunks), :width].copy_(torch.from_numpy(table).pin_memory(), non_blocking=True)
        if self._memory.is_cuda:
            self._memory[:num_bytes].copy_(self._host[:num_bytes].pin_memory(), non_blocking=True)


def _lay_out(
    host: Tensor,
    memory: Tensor,
    pagings: Sequence[_Paging],
    num_tokens: int,
    size: int,
    num_samples: int,
    num_outputs: int | None,
) -> tuple[dict[str, np.ndarray], StepInputs, int]:
    """Each field on the host, the same on the device, and their bytes. A decode step has no `num_outputs`."""
    shapes = dict.fromkeys(["positions", *(paging.locations for paging in pagings)], (num_tokens, torch.int64))
    shapes |= {"lengths": (size, torch.int32), "state_seats": (size, torch.int32)}
    if num_outputs is not None:
        shapes |= {"starts": (size + 1, torch.int32), "fresh": (size, torch.bool)}
        shapes |= {"outputs": (num_outputs, torch.int32)}
    shapes |= {"tokens": (num_tokens, torch.int32), "token_seats": (num_tokens, torch.int32)}
    # This comes last, so that no address in a recorded step depends on how many rows sample.
    shapes |= {"sample_seats": (num_samples, torch.int32)}
    fields, tensors, offset = {}, {}, 0
    for name, (count, dtype) in shapes.items():
        span = slice(offset, offset + count * dtype.itemsize)
        fields[name], tensors[name] = host[span].view(dtype).numpy(), memory[span].view(dtype)
        offset = span.stop + -span.stop % _ALIGNMENT
    others = [tensors.pop(name) for name in StepInputs._fields[1:]]
    tables = {paging.table_name: paging.table[:size] for paging in pagings}
    return fields, StepInputs(Batch(**tensors, **tables, split=None), *others), offset


def _write(field: np.ndarray, values: Sequence[int], padding: int) -> None:
    field[:] = [*values, *[padding] * (len(field) - len(values))]
