"""The formats and the reduction rule in plain PyTorch: the definition that the kernels are tested against."""

from collections.abc import Callable, Sequence

import torch

from crossrank.numerics.formats import E4M3B15, E4M3FN, E5M2, Format, Rule


def decode(x: torch.Tensor, format: Format) -> torch.Tensor:
    """The values of `x`: float32 for floats of up to 32 bits, else unchanged."""
    if format is E4M3B15:
        exponent, fraction = (x >> 3 & 15).int(), (x & 7).float()
        magnitude = torch.where(exponent > 0, 8 + fraction, 2 * fraction) * (1 << exponent) / 2**18
        return torch.where(x >= 0x80, -magnitude, magnitude)
    return x.view(format.dtype).float() if format.is_float and format.itemsize < 4 else x


def encode(values: torch.Tensor, format: Format) -> torch.Tensor:
    """Decoded values rounded to the format, to nearest even."""
    if format is E4M3B15:
        return encode(values.nan_to_num(nan=format.largest) * 256, E4M3FN).view(torch.uint8)
    if format.is_fp8:
        saturated = values.clamp(-format.largest, format.largest)
        values = torch.where(values.isinf(), values, saturated) if format is E5M2 else saturated
    return values.to(format.dtype)


def fold(tensors: Sequence[torch.Tensor], rule: Rule, divisor: int | None = None) -> torch.Tensor:
    """The tensors reduced in order. `avg` divides by `divisor`, by default their number."""

    def rounded(values: torch.Tensor) -> torch.Tensor:
        return decode(encode(values, rule.accum), rule.accum)

    acc, *others = (decode(x, rule.src) for x in tensors)
    if rule.accum is not rule.src:
        acc, others = rounded(acc), [rounded(values) for values in others]
    for values in others:
        acc = rounded(_STEPS[rule.step](acc, values))
    if rule.op == "avg":
        # A tensor, because PyTorch may multiply by the reciprocal of a scalar.
        count = torch.full_like(acc, divisor or len(tensors), dtype=acc.dtype if rule.accum.is_float else torch.int64)
        acc = rounded(acc.div(count, rounding_mode=None if rule.accum.is_float else "trunc"))
    result = encode(acc, rule.dst).clone()
    return result.view(tensors[0].dtype) if rule.dst is rule.src else result


def _smaller(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(a.isnan() | (a < b) | (a == b) & a.signbit(), a, b)


def _larger(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.where(a.isnan() | (a > b) | (a == b) & b.signbit(), a, b)


_STEPS: dict[str, Callable[..., torch.Tensor]] = {"sum": torch.add, "prod": torch.mul, "min": _smaller, "max": _larger}
_STEPS |= {"band": torch.bitwise_and, "bor": torch.bitwise_or, "bxor": torch.bitwise_xor}
