"""Conversions to and from FP8, with the rounding that reductions use."""

import torch

from crossrank.checks import check_memory
from crossrank.numerics.fold import fold
from crossrank.numerics.formats import FLOAT32, FORMATS, FP8_FORMATS, Format, Rule, format_of, fp8_format
from crossrank.toolchain.operators import operator

_WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def encode_fp8(x: torch.Tensor, format: str) -> torch.Tensor:
    """Rounds a float32, bfloat16 or float16 tensor to "e4m3fn", "e4m3fnuz", "e5m2" or "e4m3b15" (held in uint8).

    Ties go to even, and values that are too large saturate, except that e5m2 keeps infinity. NaN stays NaN, except in
    e4m3b15, which has none: there it becomes 1.75.
    """
    _check_tensor(x)
    dst = fp8_format(format)
    if x.dtype not in _WIDE_DTYPES:
        raise TypeError(f"x must be float32, bfloat16 or float16, not {x.dtype}")
    return _converted(x, format_of(x.dtype), dst)


def decode_fp8(x: torch.Tensor, format: str | None = None, *, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The exact values of an FP8 tensor, as float32, bfloat16 or float16. A uint8 tensor needs its `format`."""
    _check_tensor(x)
    if format is None and not any(x.dtype == each.dtype != torch.uint8 for each in FP8_FORMATS):
        raise TypeError(f"x must be float8_e4m3fn, float8_e4m3fnuz, float8_e5m2 or uint8 with format=, not {x.dtype}")
    if dtype not in _WIDE_DTYPES:
        raise TypeError(f"dtype must be torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}")
    return _converted(x, format_of(x.dtype, format), format_of(dtype))


def _check_tensor(x: object) -> None:
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x must be a tensor, not {type(x).__name__}")
    check_memory("x", x)


def _converted(x: torch.Tensor, src: Format, dst: Format) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=dst.bits_dtype, device=x.device)
    _convert(x.detach().resolve_neg().view(src.bits_dtype), out, src.name, dst.name)
    return out.view(dst.dtype)


def _convert_format(x: torch.Tensor, out: torch.Tensor, src: str, dst: str) -> None:
    formats = {format.name: format for format in FORMATS}
    fold([x.contiguous()], out, Rule("sum", formats[src], FLOAT32, formats[dst]))


_convert = operator(_convert_format, writes=("out",))
