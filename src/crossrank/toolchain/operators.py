"""Makes a function one opaque step of a `torch.compile` graph, at no cost to eager calls."""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from crossrank.checks import checking_memory
from crossrank.toolchain import torch_private

_LIBRARY = torch.library.Library("crossrank", "FRAGMENT")
_PACKAGE = str(Path(__file__).parents[1])


@torch_private.called_while_tracing
def warn_of_gradient(name: str) -> None:
    """At the line of the program that made the call."""
    frames = enumerate(traceback.walk_stack(inspect.currentframe()), 1)
    level = next((level for level, (frame, _) in frames if not frame.f_code.co_filename.startswith(_PACKAGE)), 1)
    warnings.warn(
        f"{name} requires a gradient, but crossrank's collectives and kernels record no gradient, so a backward pass "
        "would ignore this call. Detach the tensor or use torch.no_grad() if that is intended",
        stacklevel=level,
    )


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
    _LIBRARY.impl(name, checking_memory(run), "CompositeExplicitAutograd")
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
