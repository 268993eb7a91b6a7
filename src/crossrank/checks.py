"""Argument checks. A decode step on the CPU runs hundreds of them, so the path that passes is short."""

import functools
import operator
from collections.abc import Callable, Container, Sequence
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
_MOST_ADDRESSES = 1024


def check(
    name: str, tensor: Tensor, shape: Sequence[int | None] | None, dtypes: Sequence[torch.dtype] = FLOATS
) -> torch.Size:
    """Return the tensor's shape. None in `shape` admits any size there; None for `shape`, any but a scalar's."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(dict.fromkeys(map(str, dtypes)))}, not {tensor.dtype}")
    check_memory(name, tensor)
    if not is_compiling() and tensor.is_neg() and (tensor.is_contiguous() or tensor.stride(-1) == 1):
        raise ValueError(f"{name} is a negated view, whose memory holds other values; pass {name}.resolve_neg()")
    actual = tensor.shape
    if shape is None:
        if not actual:
            raise ValueError(f"{name} must have at least one dimension")
    elif not _matches(actual, shape):
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(actual)}")
    return actual


def check_memory(name: str, tensor: Tensor) -> None:
    """Kernels work on addresses, so every element must lie in memory that the tensor itself owns."""
    if is_compiling():
        return  # the operator checks the real tensors
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, not a sparse, nested or quantized one")
    if type(tensor) is not Tensor and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if not _has_own_memory(tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own; pass its local tensor")
    try:
        storage = tensor.untyped_storage()
        start, nbytes = storage.data_ptr(), storage.nbytes()
    except RuntimeError:
        raise TypeError(f"{name} has no memory of its own, as inside torch.vmap or torch.func.grad") from None
    if tensor.is_meta:
        raise ValueError(f"{name} is on meta, a device that holds no data")
    span = tensor.nbytes
    if span and not tensor.is_contiguous():
        span = tensor.itemsize * (1 + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride()))
    if span and not (start and nbytes):
        raise TypeError(f"{name} has no memory: its storage has been freed")
    if span and tensor.data_ptr() + span > start + nbytes:
        raise ValueError(f"{name}'s storage has been made smaller than the tensor: it holds {nbytes:,} bytes")


def _has_own_memory(tensor: Tensor) -> bool:
    try:
        return tensor.untyped_storage().device.type != "meta" and bool(tensor.untyped_storage().data_ptr())
    except RuntimeError:
        return False


def all_have_strides(*tensors: Tensor | None) -> bool:
    """PyTorch's guard ends the process on a tensor that has none."""
    for tensor in tensors:
        if tensor is not None and (tensor.is_nested or tensor.layout is not torch.strided):
            return False
    return True


class Addresses(set[int]):
    """Where contiguous tensors of one size have been seen to have their memory.

    To a guard that compares tensors, one whose storage has been freed looks as before, but its address is another.
    """

    def admit(self, tensor: Tensor) -> bool:
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        if tensor.nbytes and not 0 < storage.data_ptr() >= address + tensor.nbytes - storage.nbytes():
            return False
        if len(self) >= _MOST_ADDRESSES:
            self.clear()
        self.add(address)
        return True


def checking_memory(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that hands its tensors to PyTorch, whose own operations crash on a storage that was freed."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for name, value in (*enumerate(args, 1), *kwargs.items()):
            for tensor in value if isinstance(value, list | tuple) else (value,):
                if isinstance(tensor, Tensor):
                    check_memory(f"argument {name}", tensor)
        return function(*args, **kwargs)

    return checked


def _matches(actual: Sequence[int], shape: Sequence[int | None]) -> bool:
    if len(actual) != len(shape):
        return False
    for i, size in enumerate(shape):
        if size is not None and size != actual[i]:
            return False
    return True


def check_writable(
    name: str, tensor: Tensor, shape: Sequence[int | None] | None, dtypes: Sequence[torch.dtype]
) -> Tensor:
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
