"""Argument checks. A decode step on the CPU runs hundreds of them, so the path that passes is short."""

from collections.abc import Container, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)


def check(
    name: str, tensor: Tensor, shape: Sequence[int | None] | None, dtypes: Sequence[torch.dtype] = FLOATS
) -> torch.Size:
    """Return the tensor's shape. None in `shape` admits any size there; None for `shape`, any but a scalar's."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {tensor.dtype}")
    actual = tensor.shape
    if shape is None:
        if not actual:
            raise ValueError(f"{name} must have at least one dimension")
    elif not _matches(actual, shape):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(actual)}")
    return actual


def _matches(actual: Sequence[int], shape: Sequence[int | None]) -> bool:
    if len(actual) != len(shape):
        return False
    for i, size in enumerate(shape):
        if size is not None and size != actual[i]:
            return False
    return True


def check_writable(name: str, tensor: Tensor, shape: Sequence[int | None], dtypes: Sequence[torch.dtype]) -> Tensor:
    check(name, tensor, shape, dtypes)
    if not tensor.is_contiguous():
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            if stride == 0 and size > 1:
                raise ValueError(f"{name} is written, so it can't be an expanded view (its strides include 0)")
    return tensor


def output(out: Tensor | None, like: Tensor, shape: Sequence[int], dtype: torch.dtype, name: str = "out") -> Tensor:
    """The caller's `out`, checked, or a new tensor on the device of `like`."""
    if out is None:
        return torch.empty(shape, dtype=dtype, device=like.device)
    return check_writable(name, out, shape, (dtype,))


def check_apart(out: Tensor | None, name: str, tensor: Tensor) -> None:
    if out is tensor:
        raise ValueError(f"out can't be {name}, which is still read while the result is written")


def check_choice(name: str, value: str, choices: Container[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")


def check_count(name: str, value: int, least: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def as_int32(indices: Tensor) -> Tensor:
    """An int64 value that doesn't fit stays out of range instead of wrapping to a valid index."""
    return indices if indices.dtype == torch.int32 else indices.clamp(-(2**31), 2**31 - 1).int()


def row_views(max_ndim: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """Cover tensors that share their leading sizes with views of 2 to `max_ndim` dimensions: mostly one set of them.

    There is none if the last tensor, the output, is empty.
    """
    ndim = tensors[0].ndim
    if not tensors[-1].numel():
        return []
    if 2 <= ndim <= max_ndim:
        return [tensors]
    if ndim == 1:
        return [tuple(t[None] for t in tensors)]
    if all(t.shape[1] == 1 or t.stride(0) == t.shape[1] * t.stride(1) for t in tensors):
        return row_views(max_ndim, *(t.flatten(0, 1) for t in tensors))
    return [views for i in range(len(tensors[0])) for views in row_views(max_ndim, *(t[i] for t in tensors))]
