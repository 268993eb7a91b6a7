"""MSCCL++'s helpers for PyTorch."""

import torch

from crossrank.compat.mscclpp._algorithm import DataType

__all__ = ["torch_dtype_to_mscclpp_dtype"]


def torch_dtype_to_mscclpp_dtype(dtype: torch.dtype) -> DataType:
    if not isinstance(dtype, torch.dtype) or (name := str(dtype).removeprefix("torch.")) not in DataType.__members__:
        raise ValueError(f"MSCCL++ has no data type for {dtype}")
    return DataType[name]
