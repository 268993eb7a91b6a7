import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from crossrank.numerics.cpu import fold_address
from crossrank.numerics.formats import Rule


def fold(tensors: Sequence[torch.Tensor], out: torch.Tensor, rule: Rule, divisor: int) -> None:
    srcs = (ctypes.c_int64 * len(tensors))(*(x.data_ptr() for x in tensors))
    function_for(rule)(out.data_ptr(), ctypes.addressof(srcs), len(srcs), out.numel(), divisor)


@functools.cache
def function_for(rule: Rule) -> Callable[..., None]:
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(fold_address(rule))
