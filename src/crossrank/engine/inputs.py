"""Turns a step's chunks into the model's inputs, at addresses that depend only on the step's size."""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from crossrank.engine.sampling import Sampling
from crossrank.engine.scheduler import Chunk
from crossrank.models.batch import DECODE_PADDING, Batch, Capacity

_ALIGNMENT = 16


class StepInputs(NamedTuple):
    batch: Batch
    tokens: Tensor  # a decode step instead takes its sequences' last tokens, which are on the device
    draws: Tensor  # for each row of logits that samples
    sample_seats: Tensor


class Inputs:
    """Fields are written with NumPy, and reach a GPU in one copy. The page table, which is wide, takes a second."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self._page_size = capacity.page_size
        num_rows, num_pages = capacity.num_seats + DECODE_PADDING, -(-capacity.context // capacity.page_size)
        self._host = torch.zeros(20 * capacity.prefill_chunk + 64 * num_rows, dtype=torch.uint8)
        self._memory = self._host.to(device)
        self._page_table = torch.zeros(num_rows, num_pages + -num_pages % 16, dtype=torch.int32, device=device)
        self._host_table = None if self._memory.is_cuda else self._page_table.numpy()
        # After a step has streamed the weights through the CPU's caches, making one view takes 20 µs.
        self._layout = functools.lru_cache(maxsize=128)(
            functools.partial(_lay_out, self._host, self._memory, self._page_table)
        )

    def for_decode(self, chunks: Sequence[Chunk], sampling: Sampling, size: int) -> StepInputs:
        fields, inputs, num_bytes = self._layout(size, size, len(chunks), None)
        positions = [chunk.start for chunk in chunks]
        pages = [request.pages[position // self._page_size] for request, position, _ in chunks]
        _write(fields["positions"], positions, 0)
        locations = [page * self._page_size + n % self._page_size for page, n in zip(pages, positions, strict=True)]
        _write(fields["cache_locations"], locations, -1)
        self._finish(fields, num_bytes, chunks, sampling)
        return inputs

    def for_prefill(self, chunks: Sequence[Chunk], sampling: Sampling, padded: tuple[int, int] | None) -> StepInputs:
        starts = [0, *itertools.accumulate(stop - start for _, start, stop in chunks)]
        outputs = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.samples]
        num_tokens, size = padded or (starts[-1], len(chunks))
        fields, inputs, num_bytes = self._layout(num_tokens, size, len(outputs), size if padded else len(outputs))
        for (request, start, stop), first, end in zip(chunks, starts, starts[1:], strict=False):
            positions = fields["positions"][first:end] = np.arange(start, stop)
            pages, places = np.divmod(positions, self._page_size)
            fields["cache_locations"][first:end] = np.array(request.pages)[pages] * self._page_size + places
            fields["tokens"][first:end] = request.prompt[start:stop]
        for name, padding in ("positions", 0), ("cache_locations", -1), ("tokens", 0):
            fields[name][starts[-1] :] = padding
        _write(fields["starts"], starts, starts[-1])
        _write(fields["fresh"], [chunk.start == 0 for chunk in chunks], False)
        _write(fields["outputs"], outputs, 0)
        self._finish(fields, num_bytes, chunks, sampling)
        return inputs

    def _finish(
        self, fields: dict[str, np.ndarray], num_bytes: int, chunks: Sequence[Chunk], sampling: Sampling
    ) -> None:
        _write(fields["lengths"], [chunk.stop for chunk in chunks], 0)
        _write(fields["state_seats"], [chunk.request.seat for chunk in chunks], -1)
        fields["draws"][:] = [sampling.draw(chunk.request.index, chunk.stop) for chunk in chunks if chunk.samples]
        fields["sample_seats"][:] = [chunk.request.seat for chunk in chunks if chunk.samples]
        # Kernels use no page past a sequence's length, so what earlier steps left in the table is harmless.
        width = -(-max((chunk.stop for chunk in chunks), default=0) // self._page_size)
        table = np.zeros((len(chunks), width), np.int32) if self._host_table is None else self._host_table
        for row, (request, _, _) in enumerate(chunks):
            table[row, : min(width, len(request.pages))] = request.pages[:width]
        if self._memory.is_cuda:
            self._memory[:num_bytes].copy_(self._host[:num_bytes].pin_memory(), non_blocking=True)
            self._page_table[: len(chunks), :width].copy_(torch.from_numpy(table).pin_memory(), non_blocking=True)


def _lay_out(
    host: Tensor,
    memory: Tensor,
    page_table: Tensor,
    num_tokens: int,
    size: int,
    num_samples: int,
    num_outputs: int | None,
) -> tuple[dict[str, np.ndarray], StepInputs, int]:
    """Each field on the host, the same on the device, and their bytes. A decode step has no `num_outputs`."""
    shapes = {"positions": (num_tokens, torch.int64), "cache_locations": (num_tokens, torch.int64)}
    shapes |= {"lengths": (size, torch.int32), "state_seats": (size, torch.int32)}
    if num_outputs is not None:
        shapes |= {"starts": (size + 1, torch.int32), "fresh": (size, torch.bool)}
        shapes |= {"outputs": (num_outputs, torch.int32)}
    shapes |= {"tokens": (num_tokens, torch.int32)}
    # These come last, so that no address in a recorded step depends on how many rows sample.
    shapes |= {"draws": (num_samples, torch.int32), "sample_seats": (num_samples, torch.int32)}
    fields, tensors, offset = {}, {}, 0
    for name, (count, dtype) in shapes.items():
        span = slice(offset, offset + count * dtype.itemsize)
        fields[name], tensors[name] = host[span].view(dtype).numpy(), memory[span].view(dtype)
        offset = span.stop + -span.stop % _ALIGNMENT
    others = [tensors.pop(name) for name in StepInputs._fields[1:]]
    return fields, StepInputs(Batch(**tensors, page_table=page_table[:size]), *others), offset


def _write(field: np.ndarray, values: Sequence[int], padding: int) -> None:
    field[:] = [*values, *[padding] * (len(field) - len(values))]
