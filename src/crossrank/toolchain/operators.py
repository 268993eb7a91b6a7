"""Makes a function one opaque step of a `torch.compile` graph, at no cost to eager calls."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

_LIBRARY = torch.library.Library("crossrank", "FRAGMENT")


def operator(
    prototype: Callable[..., None], writes: Iterable[str], implementation: Callable[..., None] | None = None
) -> Callable[..., None]:
    """Register `torch.ops.crossrank.NAME`, and return a function that goes through it only while being compiled.

    The prototype gives the name and, by its annotations, the schema; it is also the default implementation. It takes
    positional tensors, numbers and strings, puts its results in the arguments named in `writes`, and returns nothing.
    """
    name, run = prototype.__name__.lstrip("_"), implementation or prototype
    schema = torch.library.infer_schema(prototype, mutates_args=tuple(writes))
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, lambda *args: None, "Meta")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    opaque = getattr(torch.ops.crossrank, name).default
    is_compiling = torch.compiler.is_compiling

    def call(*args: Any) -> None:
        if is_compiling():
            opaque(*args)
        else:
            run(*args)

    return call
