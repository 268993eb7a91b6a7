"""Random quantised matrices, with their values worked out apart from the code under test."""

from typing import NamedTuple

import torch

from crossrank.kernels import Weight

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Kind(NamedTuple):
    format: str
    block: tuple[int, int]
    scale_dtype: torch.dtype = torch.float32
    has_zeros: bool = False

    def __str__(self):
        return f"{self.format}-{self.block[0]}x{self.block[1]}{'-zeros' * self.has_zeros}"


class Drawn(NamedTuple):
    """`codes` has one element for each value: FP8's bits, or an unsigned integer."""

    kind: Kind
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    values: torch.Tensor

    def weight(self, device, **options):
        data = (nibbles(self.codes) if self.kind.format.endswith("4") else self.codes).to(device)
        zeros = None if self.zeros is None else self.zeros.to(device)
        options |= {"block": self.kind.block, "zeros": zeros, "columns": self.codes.shape[-1]}
        return Weight(data, self.scales.to(device), self.kind.format, **options)


def nibbles(codes):
    codes = torch.nn.functional.pad(codes, (0, codes.shape[-1] % 2))
    return codes[..., 0::2] + 16 * codes[..., 1::2]


def draw(kind, shape, deviation, generator):
    """Values of about this deviation, with scales that differ by up to 4 times."""
    format, (rows, columns), scale_dtype, has_zeros = kind
    rows, columns = rows or max(shape[-2], 1), columns or max(shape[-1], 1)
    grid = *shape[:-2], max(-(-shape[-2] // rows), not kind.block[0]), max(-(-shape[-1] // columns), not kind.block[1])
    size = 16 if format.endswith("4") else 256

    def each(blocks):
        return blocks.repeat_interleave(rows, -2).repeat_interleave(columns, -1)[..., : shape[-2], : shape[-1]]

    codes, zeros = torch.randint(size, shape, generator=generator, dtype=torch.uint8), None
    if format == "fp8":
        numbers = (torch.randn(shape, generator=generator) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        codes, numbers, typical = numbers.view(torch.uint8), numbers.float(), 100
    elif format == "mxfp4":
        numbers, typical = E2M1[codes.long()], 3
    else:
        if has_zeros:
            zeros = torch.randint(size // 4, 3 * size // 4 + 1, grid, generator=generator, dtype=torch.uint8)
        numbers, typical = codes.float() - (each(zeros) if has_zeros else size // 2), size / 3
    scales = deviation / typical * 2 ** (2 * torch.rand(grid, generator=generator) - 1)
    scales = (scales.log2().round() + 127).to(torch.uint8) if format == "mxfp4" else scales.to(scale_dtype)
    factors = 2 ** (scales.float() - 127) if format == "mxfp4" else scales.float()
    return Drawn(kind, codes, scales, zeros, numbers * each(factors))
