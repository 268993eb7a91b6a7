"""Passes quantised weights through `torch.compile`, whose operators know no records."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from crossrank.kernels.weight.storage import Storage
from crossrank.toolchain import operators


def operator(
    prototype: Callable[..., None], writes: tuple[str, ...], implementation: Callable[..., None] | None = None
) -> Callable[..., None]:
    """As `operators.operator`. A weight becomes its list of tensors, and a list of numbers after the last argument."""
    parameters, run = list(inspect.signature(prototype).parameters.values()), implementation or prototype
    weights = [i for i, parameter in enumerate(parameters) if parameter.annotation in (Storage, Tensor | Storage)]
    if not weights:
        return operators.operator(prototype, writes, run)
    count = len(parameters)
    for i in weights:
        parameters.append(parameters[i].replace(name=f"{parameters[i].name}_form", annotation=list[int]))
        parameters[i] = parameters[i].replace(annotation=list[Tensor])

    def join(*parts: Any) -> None:
        args = list(parts[:count])
        for i, numbers in zip(weights, parts[count:], strict=True):
            args[i] = Storage.rebuilt(args[i], numbers) if numbers else args[i][0]
        run(*args)

    join.__name__ = prototype.__name__
    join.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
    opaque = operators.operator(join, writes)

    def split(*args: Any) -> None:
        parts = list(args)
        for i in weights:
            is_plain = isinstance(args[i], Tensor)
            parts[i] = [args[i]] if is_plain else args[i].codes.tensors
            parts.append([] if is_plain else args[i].numbers())
        opaque(*parts)

    return split
