"""Quantised matrices in the layout that checkpoints have: rows of codes, and a scale for each block of them.

A value is scale · (number − zero point). Four-bit codes lie two to a byte, the even column in the low half.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

BITS = {"fp8": 8, "mxfp4": 4, "int4": 4, "int8": 8}
CHUNK = 32  # columns that kernels decode together, so blocks and slices begin at its multiples
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # MXFP4's numbers; the top bit of a code is the sign

Block = tuple[int, int]  # rows and columns that share a scale; 0 stands for all


class Scheme(NamedTuple):
    format: str
    block: Block
    scale_dtype: torch.dtype  # uint8 holds an exponent, with a bias of 127
    has_zeros: bool = False  # without them, the zero point of integers is half their range

    def stacks_with(self, other: "Scheme | None") -> bool:
        """Blocks may differ, since each can be cut finer."""
        return other is not None and self._replace(block=other.block) == other

    def within(self, rows: range, columns: range) -> "Scheme":
        """With the largest blocks that, counted from this window's corner, cross no border of the old ones."""
        return self._replace(block=(_cut(self.block[0], rows), _cut(self.block[1], columns)))

    def row_bytes(self, num_columns: int) -> int:
        return -(-num_columns * BITS[self.format] // 8)

    def num_scales(self, num_rows: int, num_columns: int) -> tuple[int, int]:
        rows, columns = self.block
        return -(-num_rows // rows) if rows else 1, -(-num_columns // columns) if columns else 1


@dataclass(frozen=True)
class Codes:
    """One matrix or a stack of them."""

    scheme: Scheme
    num_columns: int
    data: Tensor  # uint8 [..., rows, bytes]
    scales: Tensor  # [..., blocks down, blocks across]
    zeros: Tensor | None = None  # uint8, shaped like the scales

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.num_columns

    @property
    def tensors(self) -> list[Tensor]:
        return [self.data, self.scales] if self.zeros is None else [self.data, self.scales, self.zeros]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Codes":
        return Codes(self.scheme, self.num_columns, *map(change, self.tensors))

    def window(self, rows: range, columns: range, block: Block) -> "Codes":
        """`block` is that of `Scheme.within`, or divides it. The codes aren't copied."""
        scheme, device = self.scheme._replace(block=block), self.data.device
        down = _blocks_of(rows, self.scheme.block[0], block[0], self.scales.shape[-2], device)
        across = _blocks_of(columns, self.scheme.block[1], block[1], self.scales.shape[-1], device)
        first, end = map(scheme.row_bytes, (columns.start, columns.start + len(columns)))
        data = self.data[..., as_slice(rows), first:end]
        return Codes(scheme, len(columns), data, *(each[..., down, :][..., across] for each in self.tensors[1:]))

    def values(self) -> Tensor:
        """In float32."""
        format, (*_, num_rows, num_columns) = self.scheme.format, self.shape
        each = self.window(range(num_rows), range(num_columns), (1, 1))
        codes = (split_nibbles(self.data) if BITS[format] == 4 else self.data)[..., :num_columns]
        if format == "fp8":
            numbers = codes.view(torch.float8_e4m3fn).float()
        elif format == "mxfp4":
            numbers = torch.tensor([*E2M1, *(-number for number in E2M1)], device=codes.device)[codes.int()]
        else:
            numbers = codes.float() - (1 << BITS[format] - 1 if each.zeros is None else each.zeros)
        return numbers * (each.scales.view(torch.float8_e8m0fnu) if format == "mxfp4" else each.scales).float()


def split_nibbles(data: Tensor) -> Tensor:
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def join_nibbles(codes: Tensor) -> Tensor:
    return codes[..., 0::2] | codes[..., 1::2] << 4


def as_slice(span: range) -> slice:
    return slice(span.start, span.stop, span.step)


def common_block(schemes: Sequence[Scheme], first_rows: Sequence[int]) -> Block:
    """For matrices that are joined, each from its first row on."""
    return math.gcd(*(each.block[0] for each in schemes), *first_rows), math.gcd(*(each.block[1] for each in schemes))


def _cut(size: int, span: range) -> int:
    if not size or not span or span[0] // size == span[-1] // size:
        return 0
    return math.gcd(size, span.start) if span.step == 1 else 1


def _blocks_of(span: range, old: int, new: int, count: int, device: torch.device) -> Tensor | slice:
    """For each new block, the old one in which it lies."""
    starts = span[::new] if new else range(span.start, span.start + 1)
    if old and starts.step == old and starts.start // old + len(starts) <= count:
        return slice(starts.start // old, starts.start // old + len(starts))
    places = starts.start + starts.step * torch.arange(len(starts), device=device)
    return (places // old).clamp_(max=count - 1) if old else torch.zeros_like(places)
