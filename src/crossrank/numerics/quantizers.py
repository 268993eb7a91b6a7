"""Rounds plain matrices to each quantised format, block by block and without calibration data."""

import torch
import torch.nn.functional as F
from torch import Tensor

from crossrank.numerics.quantized import CHUNK, E2M1, Codes, Scheme, join_nibbles

SCHEMES = {
    "fp8": Scheme("fp8", (128, 128), torch.float32),
    "mxfp4": Scheme("mxfp4", (1, CHUNK), torch.uint8),
    "int4": Scheme("int4", (1, CHUNK), torch.float16, has_zeros=True),
    "int8": Scheme("int8", (1, CHUNK), torch.float16),
}
_LEAST_HALF = 2.0**-24
# Clipping a little off both ends of a group makes every other step finer. For normal weights this is the best amount.
_INT4_STEPS = 15.5


def quantize(matrices: Tensor, format: str) -> Codes:
    """Of [..., rows, columns]. A block that holds an infinity or a NaN becomes NaN."""
    scheme, (*_, num_rows, num_columns) = SCHEMES[format], matrices.shape
    rows, columns = scheme.block
    padded = F.pad(matrices.detach().float(), (0, -num_columns % columns, 0, -num_rows % rows))
    blocks = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))  # [..., down, rows, across, columns]
    codes, *scales = {"fp8": _to_fp8, "mxfp4": _to_mxfp4, "int4": _to_int4, "int8": _to_int8}[format](blocks)
    data = codes.reshape(padded.shape)[..., :num_rows, :]
    data = (join_nibbles(data) if format.endswith("4") else data)[..., : scheme.row_bytes(num_columns)]
    return Codes(scheme, num_columns, data, *(each[..., 0, :, 0] for each in scales))


def _to_fp8(blocks: Tensor) -> tuple[Tensor, ...]:
    scales = (blocks.abs().amax((-3, -1), keepdim=True) / 448).clamp_(min=1e-30)
    return (blocks / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales


def _to_mxfp4(blocks: Tensor) -> tuple[Tensor, ...]:
    """The exponent is that of the Open Compute specification: the largest magnitude's, less 2."""
    largest = blocks.abs().amax(-1, keepdim=True)
    exponents = torch.where(largest.isfinite(), ((largest.view(torch.int32) >> 23) - 2).clamp_(min=1), 255)
    middles = blocks.new_tensor([(low + high) / 2 for low, high in zip(E2M1, E2M1[1:], strict=False)])
    scaled = (blocks.abs() / (exponents << 23).view(torch.float32)).contiguous()
    codes = torch.bucketize(scaled, middles, out_int32=True).to(torch.uint8)
    return codes | blocks.signbit().to(torch.uint8) << 3, exponents.to(torch.uint8)


def _to_int8(blocks: Tensor) -> tuple[Tensor, ...]:
    scales = _as_half(blocks.abs().amax(-1, keepdim=True) / 127)
    return (blocks / scales.float()).round_().clamp_(-128, 127).add_(128).to(torch.uint8), scales


def _to_int4(blocks: Tensor) -> tuple[Tensor, ...]:
    """The scale is fitted to the chosen codes by least squares."""
    low, high = blocks.amin(-1, keepdim=True).clamp_(max=0), blocks.amax(-1, keepdim=True).clamp_(min=0)
    steps = ((high - low) / _INT4_STEPS).clamp_(min=_LEAST_HALF)
    zeros = (7.5 - (high + low) / (2 * steps)).round_().clamp_(0, 15)
    codes = (blocks / steps).round_().add_(zeros).clamp_(0, 15)
    numbers = codes - zeros
    fitted = (numbers * blocks).sum(-1, keepdim=True) / numbers.square_().sum(-1, keepdim=True).clamp_(min=1)
    return codes.to(torch.uint8), _as_half(fitted), zeros.to(torch.uint8)


def _as_half(scales: Tensor) -> Tensor:
    return scales.clamp_(min=_LEAST_HALF).half()
