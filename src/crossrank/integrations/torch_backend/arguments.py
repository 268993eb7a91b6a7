"""A call's arguments, in any of the forms that a ProcessGroup takes: tensors alone or in lists, and options."""

import datetime
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.checks import check_memory

# By hash, which a ReduceOp shares with its kind: asking for the kind and comparing it would take a microsecond.
OPS = {hash(getattr(dist.ReduceOp, op.upper())): op for op in ("sum", "avg", "min", "max", "band", "bor", "bxor")}
OPS[hash(dist.ReduceOp.PRODUCT)] = "prod"

_REDUCE_OPS = dist.ReduceOp, dist.ReduceOp.RedOpType


@dataclass
class Options:
    op: str = "sum"
    factor: float | Tensor | None = None  # of PREMUL_SUM
    root: int = 0
    is_async: bool = True
    timeout: float | None = None

    @staticmethod
    def of(*given: Any, **named: Any) -> "Options":
        """From one of PyTorch's options objects, or from the root, the operation and the timeout themselves."""
        options = Options()
        for value in *given, *named.values():
            if hasattr(value, "asyncOp"):
                options.is_async = value.asyncOp
            if hasattr(value, "timeout"):
                options._take(getattr(value, "reduceOp", None), getattr(value, "rootRank", None), value.timeout)
            else:
                options._take(value)
        return options

    def scaled(self, x: Tensor, *, in_place: bool = False) -> Tensor:
        """This rank's term of the reduction."""
        if self.factor is None:
            return x
        if not x.is_floating_point():
            raise TypeError(f"PREMUL_SUM is for floating-point tensors, not {x.dtype}")
        factor = self.factor.reshape(()) if isinstance(self.factor, Tensor) else self.factor
        return x.mul_(factor) if in_place else x * factor

    def _take(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, _REDUCE_OPS):
                self.op, self.factor = _reduction(value)
            elif isinstance(value, datetime.timedelta):
                self.timeout = value.total_seconds() if value.total_seconds() > 0 else None
            elif isinstance(value, int):
                self.root = value
            elif value is not None:
                raise TypeError(f"{value!r} is no option of a collective")


def _reduction(kind: Any) -> tuple[str, float | Tensor | None]:
    if op := OPS.get(hash(kind)):
        return op, None
    if hasattr(kind, "op") and kind.op.name == "PREMUL_SUM":
        return "sum", kind.__getstate__()[1]
    raise ValueError(f"the crossrank backend can't reduce by {getattr(kind, 'op', kind).name}, or lacks its factor")


def one(tensors: Any, *, may_be_sparse: bool = False) -> Tensor:
    if not isinstance(tensors, Tensor) and len(tensors) != 1:
        raise ValueError(f"the crossrank backend takes one tensor a rank, not {len(tensors)}")
    tensor = tensors if isinstance(tensors, Tensor) else tensors[0]
    if not isinstance(tensor, Tensor):
        raise TypeError(f"a collective takes tensors, not {type(tensor).__name__}")
    if hasattr(tensor, "trigger_wait"):  # the result of a functional collective
        tensor = tensor.trigger_wait()
    if not (may_be_sparse and tensor.layout is torch.sparse_coo):
        check_memory("a tensor", tensor)
    return tensor


def several(tensors: Any) -> list[Tensor]:
    """A list, which may come as the only item of another."""
    if tensors and not isinstance(tensors[0], Tensor):
        if len(tensors) != 1:
            raise ValueError(f"the crossrank backend takes one list of tensors a rank, not {len(tensors)}")
        tensors = tensors[0]
    return [one(tensor) for tensor in tensors]
