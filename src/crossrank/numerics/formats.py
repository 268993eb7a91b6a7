"""The number formats that reductions take, and the rule that says how one reduction rounds."""

import functools
from dataclasses import dataclass, replace

import torch

OPS = ("sum", "prod", "min", "max", "avg")
BITWISE_OPS = ("band", "bor", "bxor")
MAX_SOURCES = 64


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """How elements are stored. There is one instance of each, so they compare by identity."""

    name: str
    dtype: torch.dtype
    # Of FP8 formats only: fraction bits, exponent bias and the value at which encoding saturates.
    mantissa: int = 0
    bias: int = 0
    largest: float = 0.0

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def is_fp8(self) -> bool:
        return self.mantissa > 0

    @property
    def is_float(self) -> bool:
        return self.is_fp8 or self.dtype.is_floating_point

    @property
    def bits_dtype(self) -> torch.dtype:
        """The integer type of the same size."""
        return {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[self.itemsize]

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


INT8 = Format("int8", torch.int8)
UINT8 = Format("uint8", torch.uint8)
INT32 = Format("int32", torch.int32)
INT64 = Format("int64", torch.int64)
BOOL = Format("bool", torch.bool)
FLOAT16 = Format("float16", torch.float16)
BFLOAT16 = Format("bfloat16", torch.bfloat16)
FLOAT32 = Format("float32", torch.float32)
FLOAT64 = Format("float64", torch.float64)
E4M3FN = Format("e4m3fn", torch.float8_e4m3fn, mantissa=3, bias=7, largest=448.0)
E4M3FNUZ = Format("e4m3fnuz", torch.float8_e4m3fnuz, mantissa=3, bias=8, largest=240.0)
E5M2 = Format("e5m2", torch.float8_e5m2, mantissa=2, bias=15, largest=57344.0)
E4M3B15 = Format("e4m3b15", torch.uint8, mantissa=3, bias=15, largest=1.75)

FP8_FORMATS = (E4M3FN, E4M3FNUZ, E5M2, E4M3B15)
FORMATS = (INT8, UINT8, INT32, INT64, BOOL, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, *FP8_FORMATS)


@dataclass(frozen=True)
class Rule:
    """Convert from `src` to `accum`, fold in order with `op`, rounding every step to `accum`, then round to `dst`."""

    op: str
    src: Format
    accum: Format
    dst: Format

    @functools.cached_property
    def code(self) -> str:
        """The rule as one Triton constant."""
        return f"{self.op}_{self.src}_{self.accum}_{self.dst}"

    @property
    def step(self) -> str:
        """What joins two values: sum, prod, min, max or a bitwise operation."""
        if self.src is BOOL and self.op in OPS:
            return "max" if self.op in ("sum", "max") else "min"
        return "sum" if self.op == "avg" else self.op

    def partial(self) -> "Rule":
        """Folds one host's ranks into a partial result in the accumulator's type."""
        return replace(self, op="sum" if self.op == "avg" else self.op, dst=self.accum)

    def final(self) -> "Rule":
        """Folds the hosts' partial results."""
        return replace(self, src=self.accum)


def rule_for(dtype: torch.dtype, op: str, accum: torch.dtype | None = None, format: str | None = None) -> Rule:
    """The rule for a reduction's arguments, or the reason why they are refused."""
    if not isinstance(op, str):
        raise TypeError(f"op must be one of the strings {', '.join(OPS + BITWISE_OPS)}, not {op!r}")
    if op not in OPS + BITWISE_OPS:
        raise ValueError(f"op must be one of {', '.join(OPS + BITWISE_OPS)}, not {op!r}")
    src = format_of(dtype, format)
    if src is BOOL and op == "avg":
        raise TypeError("bool tensors have no average; use sum or max for 'any', and prod or min for 'all'")
    if src.is_float and op in BITWISE_OPS:
        raise TypeError(f"{op} is for integers and bool, not for {src}")
    choices = accumulators(src)
    if accum is None:
        return Rule(op, src, choices[0], src)
    if not isinstance(accum, torch.dtype):
        raise TypeError(f"accum must be a torch.dtype or None, not {accum!r}")
    for choice in choices:
        if choice.dtype == accum:
            return Rule(op, src, choice, src)
    raise ValueError(f"{src} accumulates in {' or '.join(str(choice.dtype) for choice in choices)}, not in {accum}")


def accumulators(src: Format) -> tuple[Format, ...]:
    """The formats that `src` may accumulate in, the default first."""
    if src.is_float and src.itemsize <= 4:
        return tuple(dict.fromkeys((FLOAT32, FLOAT16, src)))
    return (src,)


def format_of(dtype: torch.dtype, format: str | None = None) -> Format:
    """The format of a tensor of `dtype`. A named FP8 format is held in its own dtype or as raw bytes in uint8."""
    if format is not None:
        named = fp8_format(format)
        if dtype not in (named.dtype, torch.uint8):
            holders = " or ".join(map(str, dict.fromkeys((named.dtype, torch.uint8))))
            raise TypeError(f"format={format!r} needs a tensor of {holders}, not {dtype}")
        return named
    for candidate in FORMATS:
        if candidate.dtype == dtype:
            return candidate
    raise TypeError(f"{dtype} can't be reduced; the types are {', '.join(map(str, FORMATS))}")


def fp8_format(name: str) -> Format:
    for candidate in FP8_FORMATS:
        if candidate.name == name:
            return candidate
    refusal = ValueError if isinstance(name, str) else TypeError
    raise refusal(f"format must be one of {', '.join(repr(each.name) for each in FP8_FORMATS)}, not {name!r}")
