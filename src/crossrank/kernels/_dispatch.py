"""Sends a call to the `cpu` or `cuda` module beside its reference, which is imported at first use."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import crossrank.toolchain.cpu.threads  # noqa: F401  (its fork hook must be set before any fork)
from crossrank.kernels.weight.operators import operator
from crossrank.kernels.weight.storage import Storage
from crossrank.toolchain import target, torch_private
from crossrank.toolchain.operators import warn_of_gradient

_ON_A_DEVICE = Tensor, Tensor | None, Storage, Tensor | Storage


def kernel(reference: Callable[..., None], *writes: str, any_strides: tuple[str, ...] = ()) -> Callable[..., None]:
    """The operation that `reference` defines. Both implementations have its name and its positional arguments.

    They get tensors on one device, with stride 1 in the last dimension and any stride in the others: one with another
    last stride is copied, and copied back if it is among `writes`. Those named in `any_strides` are passed as they are,
    and so is a quantised weight.
    """
    package, name = reference.__module__.rpartition(".")[0], reference.__name__
    names = reference.__code__.co_varnames[: reference.__code__.co_argcount]
    tensors = [i for i, name in enumerate(names) if reference.__annotations__[name] in _ON_A_DEVICE]

    def run(*args: Any) -> None:
        first = args[tensors[0]]
        device = first.device
        for i in tensors:
            if (tensor := args[i]) is None:
                continue
            if tensor.device != device:
                raise ValueError(f"{names[i]} is on {tensor.device}, but {names[tensors[0]]} is on {device}")
            if (
                type(tensor) is not Storage
                and not tensor.is_contiguous()
                and tensor.stride(-1) != 1
                and (names[i] not in any_strides or tensor.is_neg())
            ):
                dense = tensor.detach().clone(memory_format=torch.contiguous_format)
                run(*args[:i], dense, *args[i + 1 :])
                if names[i] in writes:
                    tensor.detach().copy_(dense)
                return
        launch = getattr(target.implementation(package, device), name)
        if first.is_cuda and device.index != torch_private.current_device():
            with torch.cuda.device(device):
                launch(*args)
        else:
            launch(*args)

    opaque, is_compiling = operator(reference, writes, run), torch.compiler.is_compiling

    def call(*args: Any) -> None:
        if torch.is_grad_enabled():
            for i in tensors:
                if isinstance(args[i], Tensor) and args[i].requires_grad:
                    warn_of_gradient(names[i])
                    break
        opaque(*args) if is_compiling() else run(*args)

    return call
