"""Launches a communication kernel in a few microseconds, with nothing specialised on its arguments' values.

It calls the driver itself: Triton's launcher costs several times as much, and builds a C module for each signature.
"""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from crossrank.toolchain import target, triton_private
from crossrank.toolchain.cache import compile_lock
from crossrank.toolchain.cuda import context
from crossrank.toolchain.records import flatten
from crossrank.toolchain.triton_private import Binary

TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}

_ANY_INT64 = (1 << 40) + 1  # too large for int32 and not a multiple of 16, so Triton assumes nothing of it
_EARLY_START = ctypes.create_string_buffer(struct.pack("qq", 6, 1), 72)  # programmatic stream serialization
_STREAM_AT, _ARGUMENTS_AT = 32, 56  # in a CUlaunchConfig, and behind it


class Launch:
    """A kernel with its constants and a 1-D grid. Arguments are ints (as int64), floats, and tuples of them.

    The first argument is the link's tuple. One thread at a time may start a Launch.
    """

    def __init__(self, kernel: Any, num_blocks: int, num_warps: int, **constants: Any) -> None:
        self._kernel, self._num_blocks = kernel, num_blocks
        self._options = tuple({"num_warps": num_warps, "enable_fp_fusion": False, **constants}.items())
        self.start: Callable[..., None] = self._interpret if target.INTERPRETED else self._load_and_start

    def compile(self, *arguments: Any) -> Binary:
        return _compile(self._kernel, self._options, _blur(arguments), triton_private.current_device())

    def load(self, *arguments: Any) -> None:
        """On the current device, which the link makes its own."""
        if not target.INTERPRETED:
            self.start = _starter(self.compile(*arguments), self._num_blocks, arguments)

    def _load_and_start(self, stream: int, *arguments: Any) -> None:
        self.load(*arguments)
        self.start(stream, *arguments)

    def _interpret(self, stream: int, *arguments: Any) -> None:
        with np.errstate(all="ignore"):
            self._kernel[(self._num_blocks,)](*map(_as_tensor, arguments), **dict(self._options))


@functools.cache
def _compile(kernel: Any, options: tuple[Any, ...], arguments: tuple[Any, ...], device: int) -> Binary:
    with compile_lock(kernel.__module__, kernel.__name__, options, arguments):
        return triton_private.compile_kernel(kernel, arguments, dict(options))


def _starter(compiled: Binary, num_blocks: int, example: tuple[Any, ...]) -> Callable[..., None]:
    device = triton_private.current_device()
    if compiled.needs_scratch:
        raise ValueError(f"{compiled.name} needs scratch from Triton, which a Launch can't give it")
    function = ctypes.c_void_p(context.load_function(compiled.cubin, compiled.name, compiled.shared_bytes, device))
    kinds = ["f4x" if isinstance(value, float) else "q" for value in flatten(example)]
    count = len(kinds) + triton_private.NUM_HIDDEN_ARGUMENTS  # which stay null
    config = ctypes.create_string_buffer(_ARGUMENTS_AT + 8 * count)
    struct.pack_into("7I", config, 0, num_blocks, 1, 1, 32 * compiled.num_warps, 1, 1, compiled.shared_bytes)
    pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(config) + _ARGUMENTS_AT + 8 * i for i in range(count)))
    pack, launch = struct.Struct("=QQQ" + "".join(kinds)).pack_into, _driver().cuLaunchKernelEx
    attributes, num_attributes = ctypes.addressof(_EARLY_START), int(compiled.starts_early)
    nested = any(isinstance(value, tuple) for value in example[1:])

    def start(stream: int, link: tuple[int, ...], *rest: Any) -> None:
        pack(config, _STREAM_AT, stream, attributes, num_attributes, *link, *(flatten(rest) if nested else rest))
        if launch(config, function, pointers, None):
            context.adopt(device)  # a new thread has none
            if code := launch(config, function, pointers, None):
                raise RuntimeError(f"launching {compiled.name} failed with CUDA error {code}")

    return start


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _blur(value: Any) -> Any:
    return tuple(map(_blur, value)) if isinstance(value, tuple) else 0.5 if isinstance(value, float) else _ANY_INT64


def _as_tensor(value: Any) -> Any:
    return tuple(map(_as_tensor, value)) if isinstance(value, tuple) else triton_private.interpreted_scalar(value)
