"""The CPU's counterpart of a CUDA graph: record a step's launches once, then replay them without Python.

A replay repeats each launch with the same numbers, so whatever changes between steps must live in memory: in tensors
that the caller overwrites in place, and in counters that kernels advance themselves. Unlike a CUDA capture, recording
also runs the step.
"""

import array
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from crossrank.toolchain.torch_private import DispatchMode, tree_leaves, writes_an_argument

_IDLE_SCRATCH_BYTES = 64 << 20  # larger scratch is given back once calls no longer need it


Argument = float | tuple["Argument", ...]  # a number, or a NamedTuple of them or of further ones


class Launch(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    on_status: Callable[[int], object] | None = None

    def make(self) -> None:
        status = self.function(*self.arguments)
        if self.on_status is not None and status:
            self.on_status(status)


class Tape:
    def __init__(self) -> None:
        self._launches: list[Launch] = []
        self._kept: list[object] = []
        self._scratch: dict[str, torch.Tensor] = {}
        self._stretches: list[Callable[[], None]] | None = None

    @contextlib.contextmanager
    def record(self) -> Iterator["Tape"]:
        """Note this thread's launches and PyTorch operations. A block that raises leaves the tape as it was."""
        if recording():
            raise ValueError("this thread is already recording a tape")
        draft = Tape()
        with _noting_on(draft), _TorchOperations():
            yield self
        self._launches += draft._launches
        self._kept += draft._kept
        self._stretches = None

    def replay(self) -> None:
        if recording():
            return call(self.replay)
        if self._stretches is None:
            from crossrank.toolchain.cpu import native

            self._stretches = []
            for is_native, group in itertools.groupby(self._launches, lambda each: native.can_call(*each[:2])):
                launches = list(group)
                self._stretches += [_native_stretch(launches)] if is_native else [each.make for each in launches]
        for stretch in self._stretches:
            stretch()


def _native_stretch(launches: list[Launch]) -> Callable[[], None]:
    """One compiled loop over successive kernels, which comes back to Python only for a status."""
    from crossrank.toolchain.cpu import native

    descriptions, status = array.array("q"), array.array("q", [0])
    for launch in launches:
        descriptions += native.describe(launch.function, launch.arguments)

    def replay() -> None:
        index, end, first, status_address = -1, len(launches), descriptions.buffer_info()[0], status.buffer_info()[0]
        while (index := native.run_until_status(first, index + 1, end, status_address)) < end:
            if (on_status := launches[index].on_status) is not None:
                on_status(status[0])

    return replay


class _Current(threading.local):
    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.scratch: dict[str, torch.Tensor] = {}


_current = _Current()


def recording() -> bool:
    return _current.tape is not None


def keep(owner: object) -> None:
    """Keep `owner` alive for as long as the tape being recorded, if there is one."""
    if (tape := _current.tape) is not None:
        tape._kept.append(owner)


def address(tensor: torch.Tensor | None) -> int:
    """The address of a tensor's first element, which stays valid for every replay; 0 for None."""
    if tensor is None:
        return 0
    if (tape := _current.tape) is not None:
        tape._kept.append(tensor.untyped_storage())
    return tensor.data_ptr()


def scratch(name: str, num_bytes: int) -> int:
    """The address, a multiple of 64, of memory that is the caller's until this thread next asks for the same name.

    It is reused because fresh memory costs a page fault every 4 KiB. Each tape has its own.
    """
    buffers = _current.scratch if _current.tape is None else _current.tape._scratch
    buffer = buffers.get(name)
    if buffer is None or not num_bytes <= buffer.nbytes <= max(4 * num_bytes, _IDLE_SCRATCH_BYTES):
        buffer = buffers[name] = torch.empty(max(num_bytes + num_bytes // 4, 64), dtype=torch.uint8, device="cpu")
    return address(buffer)


def run(compiled: Callable[..., Any], *numbers: Argument, on_status: Callable[[int], object] | None = None) -> None:
    """Launch a compiled function on numbers and records. If it returns neither 0 nor None, `on_status` gets that.

    `on_status` may raise, which ends a replay, or finish the work itself; nothing that it launches is noted.
    """
    status = compiled(*numbers)
    if on_status is not None and status:
        with _noting_on(None):
            on_status(status)
    if (tape := _current.tape) is not None:
        tape._launches.append(Launch(compiled, numbers, on_status))


def call(function: Callable[..., object], *arguments: object) -> None:
    """Call a Python function now and in every replay. It is noted as a whole, without what it launches."""
    if (tape := _current.tape) is None:
        function(*arguments)
        return
    with _noting_on(None):
        function(*arguments)
    tape._launches.append(Launch(function, arguments))


@contextlib.contextmanager
def _noting_on(tape: Tape | None) -> Iterator[None]:
    previous, _current.tape = _current.tape, tape
    try:
        yield
    finally:
        _current.tape = previous


class _TorchOperations(DispatchMode):
    """Notes what PyTorch computes between launches, such as a dense copy of a strided input."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tape, kwargs = _current.tape, kwargs or {}
        with _noting_on(None):
            result = func(*args, **kwargs)
        if tape is not None and _computes(func, args, result):
            tape._launches.append(Launch(_repeat, (func, args, kwargs, result)))
        return result


def _computes(func: Any, args: Any, result: Any) -> bool:
    if writes_an_argument(func):
        return torch.Tag.inplace_view not in func.tags
    if "empty" in func.__name__:
        return False
    return not _storages(result) <= _storages(args)


def _storages(tree: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}


def _repeat(func: Any, args: Any, kwargs: Any, result: Any) -> None:
    with torch.inference_mode():
        for old, new in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
            if isinstance(old, torch.Tensor) and new is not old:
                old.copy_(new)
