"""A window on a matrix that may be large, quantised or still to be quantised. Nothing is read until it is copied."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from crossrank.numerics import quantizers
from crossrank.numerics.quantized import CHUNK, Block, Codes, Scheme, as_slice

_CONVERTED_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 26}  # elements: as many as stay in the cache, or fill a GPU
_ROW_UNIT = 128  # a multiple of every quantiser's block


@dataclass(frozen=True)
class Matrix:
    """[rows, columns] or [matrices, rows, columns]. It is sliced like a tensor, and `[None]` makes a stack of one."""

    source: Tensor | Callable[[], Codes]
    spans: tuple[range, ...]
    whole_scheme: Scheme | None = None  # with a tensor as the source, that to which it is converted

    @staticmethod
    def of(source: Tensor | Codes, convert_to: str | None = None) -> "Matrix":
        spans = tuple(map(range, source.shape))
        if isinstance(source, Codes):
            return Matrix(lambda: source, spans, source.scheme)
        return Matrix(source, spans, quantizers.SCHEMES[convert_to] if convert_to else None)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.spans))

    @property
    def scheme(self) -> Scheme | None:
        """None for a plain matrix."""
        return self.whole_scheme and self.whole_scheme.within(*self.spans[-2:])

    def __len__(self) -> int:
        return len(self.spans[0])

    def __getitem__(self, index: slice | tuple[slice, ...] | None) -> "Matrix":
        if index is None:
            return replace(self, spans=(range(1), *self.spans))
        parts = itertools.zip_longest(self.spans, index if isinstance(index, tuple) else (index,))
        return replace(self, spans=tuple(span if part is None else span[part] for span, part in parts))

    def split(self, size: int, dim: int) -> list["Matrix"]:
        before = (slice(None),) * dim
        return [self[(*before, slice(first, first + size))] for first in range(0, self.shape[dim], size)]

    @property
    def lead(self) -> int:
        """How many columns before the window belong to its first chunk of codes."""
        return self.spans[-1].start % CHUNK if self.whole_scheme else 0

    def with_lead(self, count: int) -> "Matrix":
        *others, columns = self.spans
        return replace(self, spans=(*others, range(columns.start - count, columns.stop)))

    def plain(self) -> Tensor:
        """The values, where the source lies. One that would be converted gives those from before."""
        *stack, rows, columns = self.spans
        if isinstance(self.source, Tensor):
            values = _stacked(self.source, stack)[:, as_slice(rows), as_slice(columns)]
        else:
            codes = self.source().map(lambda each: _stacked(each, stack))
            whole_rows = codes.window(rows, range(codes.num_columns), (1, codes.scheme.block[1]))
            values = whole_rows.values()[..., as_slice(columns)]
        return values if stack else values[0]

    def pieces(self, block: Block, device: torch.device) -> Iterator[tuple[int, int, Codes]]:
        """The window's codes as stacks, each with its first matrix and its first row. Conversion runs on `device`."""
        *stack, rows, columns = self.spans
        if not isinstance(self.source, Tensor):
            yield 0, 0, self.source().map(lambda each: _stacked(each, stack)).window(rows, columns, block)
            return
        assert self.whole_scheme is not None
        source, format = _stacked(self.source, stack), self.whole_scheme.format
        # Whole blocks are converted, so the codes don't depend on where a window begins.
        across = _whole_blocks(columns, self.whole_scheme.block[1])
        most_rows = max(_CONVERTED_AT_ONCE[device.type] // len(across) // _ROW_UNIT, 1) * _ROW_UNIT
        most_matrices = max(most_rows // len(rows), 1)
        for matrix, row in itertools.product(range(0, len(source), most_matrices), range(0, len(rows), most_rows)):
            down = _whole_blocks(wanted := rows[row : row + most_rows], self.whole_scheme.block[0])
            values = source[matrix : matrix + most_matrices, as_slice(down), as_slice(across)]
            codes = quantizers.quantize(values.to(device), format)
            yield matrix, row, codes.window(_seen_from(down, wanted), _seen_from(across, columns), block)


def _stacked(tensor: Tensor, stack: list[range]) -> Tensor:
    tensor = tensor if tensor.ndim == 3 else tensor[None]
    return tensor[as_slice(stack[0])] if stack else tensor


def _whole_blocks(span: range, size: int) -> range:
    return span if size == 1 else range(span[0] // size * size, (span[-1] // size + 1) * size)


def _seen_from(outer: range, inner: range) -> range:
    return (
        range(len(inner)) if outer == inner else range(inner.start - outer.start, inner.stop - outer.start, inner.step)
    )
