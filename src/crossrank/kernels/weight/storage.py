"""Gathers matrices into the memory that the kernels read."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank.kernels.weight import layout
from crossrank.kernels.weight.matrix import Matrix
from crossrank.numerics.quantized import BITS, CHUNK, Codes, Scheme, common_block
from crossrank.toolchain import target

Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
Placed = tuple[int, int, Matrix]  # from which matrix of the stack and which row on

_FORMATS = tuple(BITS)


class Storage(NamedTuple):
    """A weight as the kernels get it. `codes` are [E, rows, ...], in the order of `layout`."""

    codes: Codes
    shape: tuple[int, ...]
    panels: bool
    quantize_activations: bool

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> torch.device:
        return self.codes.data.device

    def part(self, chosen: range) -> "Storage":
        """A view of successive matrices of a stack."""
        codes = self.codes.map(lambda tensor: tensor[chosen.start : chosen.stop])
        return self._replace(codes=codes, shape=(len(chosen), *self.shape[1:]))

    def matrix(self) -> Matrix:
        """A copy in the checkpoints' order."""
        layout.restore(codes := self.codes.map(torch.clone), self.panels)
        return Matrix(lambda: codes, tuple(map(range, self.shape)), codes.scheme)

    def float(self) -> Tensor:
        """As a tensor's, so that references take either."""
        return self.matrix().plain()

    def numbers(self) -> list[int]:
        """With `codes.tensors`, this is what passes through a compiled graph."""
        format, block = self.codes.scheme[:2]
        return [_FORMATS.index(format), *block, int(self.panels), int(self.quantize_activations), *self.shape]

    @staticmethod
    def rebuilt(tensors: Sequence[Tensor], numbers: Sequence[int]) -> "Storage":
        format, rows, columns, panels, quantize_activations, *shape = numbers
        scheme = Scheme(_FORMATS[format], (rows, columns), tensors[1].dtype, len(tensors) == 3)
        return Storage(Codes(scheme, shape[-1], *tensors), tuple(shape), bool(panels), bool(quantize_activations))


def assemble(
    shape: Sequence[int], placed: Sequence[Placed], device: torch.device, allocate: Allocate, quantize_activations: bool
) -> Storage:
    """What the matrices leave uncovered is zero. Their schemes stack with each other."""
    *stack, num_rows, num_columns = shape
    schemes = [matrix.scheme for _, _, matrix in placed if matrix.scheme]
    panels = device.type == "cpu" and not target.uses_triton(device)
    rows, columns = common_block(schemes, [row for _, row, _ in placed])
    # Only FP8 has a code for zero that needs no scale of its own, and gains from a scale for many rows.
    scheme = schemes[0]._replace(block=(1 if panels or schemes[0].format != "fp8" else rows, columns))
    count, height = stack[0] if stack else 1, num_rows + -num_rows % (layout.PANEL if panels else 1)
    scales = count, *scheme.num_scales(height, num_columns)
    forms = [((count, height, scheme.row_bytes(num_columns + -num_columns % CHUNK)), torch.uint8)]
    forms += [(scales, scheme.scale_dtype), *[(scales, torch.uint8)] * scheme.has_zeros]
    codes = Codes(scheme, num_columns, *(allocate(*form) for form in forms))
    if device.type != "meta":
        codes = codes.map(Tensor.zero_)
        for first_matrix, first_row, matrix in placed:
            for index, row, piece in matrix.pieces(scheme.block, device) if all(matrix.shape) else ():
                _put(codes, first_matrix + index, first_row + row, piece)
        layout.arrange(codes, panels)
    return Storage(codes, tuple(shape), panels, quantize_activations)


def _put(codes: Codes, index: int, row: int, piece: Codes) -> None:
    block_row = row // codes.scheme.block[0] if codes.scheme.block[0] else 0
    for whole, part, first in zip(codes.tensors, piece.tensors, (row, block_row, block_row), strict=False):
        count, height, width = part.shape
        whole[index : index + count, first : first + height, :width] = part
