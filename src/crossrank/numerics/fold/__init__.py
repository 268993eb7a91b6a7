"""The reduction rule on tensors of one process."""

from collections.abc import Sequence

import torch

from crossrank.numerics.formats import MAX_SOURCES, Rule
from crossrank.toolchain import target


def fold(tensors: Sequence[torch.Tensor], out: torch.Tensor, rule: Rule, divisor: int | None = None) -> torch.Tensor:
    """Reduces contiguous tensors in order into `out`, which may be one of them. `avg` divides by `divisor`.

    The rule says how to read and write the bits, so of the tensors' dtypes only the size matters.
    """
    if not 1 <= len(tensors) <= MAX_SOURCES:
        raise ValueError(f"a fold takes 1 to {MAX_SOURCES} tensors, not {len(tensors)}")
    if out.device.type not in ("cpu", "cuda"):
        raise ValueError(f"tensors must be on the CPU or a CUDA device, not on {out.device}")
    for x, format in [(out, rule.dst), *((x, rule.src) for x in tensors)]:
        if x.element_size() != format.itemsize:
            raise TypeError(f"a tensor of {x.dtype} can't hold {format}")
        if x.numel() != out.numel() or x.device != out.device or not x.is_contiguous():
            raise ValueError("a fold takes contiguous tensors of one length on one device")
    if out.numel():
        target.implementation(__name__, out.device).fold(tensors, out, rule, divisor or len(tensors))
    return out
