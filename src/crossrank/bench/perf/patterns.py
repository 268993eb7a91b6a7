"""Data that differs by rank, position and run, and that is cheap to make and check at any size."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crossrank.numerics import reference
from crossrank.numerics.formats import Format, Rule

# A prime, so that a block or chunk put in the wrong place doesn't land on a copy of itself.
_PERIOD = 16381


@dataclass(frozen=True)
class Pattern:
    """An endless sequence, given by the bits of one period."""

    bits: Tensor

    @staticmethod
    def of_rank(format: Format, rank: int, run: int, spare_bits: int = 0) -> "Pattern":
        """Floats near ±1 and odd integers, so that no product of ranks runs off to zero or infinity."""
        generator = torch.Generator().manual_seed(run * 64 + rank)
        if not format.is_float:
            data = torch.randint(256, (_PERIOD * format.itemsize,), generator=generator, dtype=torch.uint8)
            bits = data.view(format.bits_dtype) | 1
            return Pattern(bits & (1 << 8 * format.itemsize - spare_bits) - 1 if spare_bits else bits)
        dtype = torch.float64 if format.itemsize == 8 else torch.float32
        values = torch.rand(_PERIOD, generator=generator, dtype=dtype) * 2 - 1
        return Pattern(reference.encode(values + values.sign() * 0.6, format).view(format.bits_dtype))

    @staticmethod
    def folded(patterns: Sequence["Pattern"], rule: Rule, hosts: Sequence[Sequence[int]]) -> "Pattern":
        values = [pattern.bits.view(rule.src.dtype) for pattern in patterns]
        partials = [reference.fold([values[rank] for rank in host], rule.partial()) for host in hosts]
        return Pattern(reference.fold(partials, rule.final(), len(patterns)).view(rule.dst.bits_dtype))

    def after(self, count: int) -> "Pattern":
        """The sequence without its first `count` elements."""
        return Pattern(self.bits.roll(-count))

    def inverted(self) -> "Pattern":
        return Pattern(~self.bits)

    def write(self, x: Tensor) -> None:
        for part, bits in self._cover(x):
            part.copy_(bits)

    def count_wrong(self, x: Tensor) -> int:
        return sum(int(torch.count_nonzero(part != bits)) for part, bits in self._cover(x))

    def _cover(self, x: Tensor) -> list[tuple[Tensor, Tensor]]:
        bits, x, rest = self.bits.to(x.device), x.view(self.bits.dtype), len(x) % _PERIOD
        return [(x[: len(x) - rest].view(-1, _PERIOD), bits), (x[len(x) - rest :], bits[:rest])]
