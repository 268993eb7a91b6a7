"""Launches a communication kernel in a few microseconds, with nothing specialised on its arguments' values.

It calls the driver itself: Triton's launcher costs several times as much, and builds a C module for each signature.
"""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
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


def address_of(tensor: torch.Tensor | None) -> int:
    """A tensor as an argument of a Launch."""
    return 0 if tensor is None else tensor.data_ptr()


class Launch:
    """A kernel with its constants and a 1-D grid. Arguments are ints (as int64), floats, and tuples of them.

    The first argument is the link's tuple. One thread at a time may start a Launch.
    """

    def __init__(self, kernel: Any, num_blocks: int, num_warps: int, **constants: Any) -> None:
        self._kernel, self._num_blocks = kernel, num_blocks
        self._options = tuple({"num_warps": num_warps, "enable_fp_fusion": False, **constants}.items())
        self.start: Callable[..., None] = self._interpret if target.INTERPRETED else self._load_and_start
        self._loaded: tuple[Binary, int] | None = None  # with its device

    def bind(self, arguments: tuple[Any, ...], addresses: Sequence[int]) -> Callable[[int, Sequence[int]], None]:
        """A function of a stream and of other addresses, which take the places of these among the arguments."""
        if self._loaded is None:

            def replaced(value: Any, others: Sequence[int]) -> Any:
                if isinstance(value, tuple):
                    return tuple(replaced(item, others) for item in value)
                return others[addresses.index(value)] if value in addresses else value

            return lambda stream, others: self.start(stream, *replaced(arguments, others))
        config, launch = _prepare(*self._loaded, self._num_blocks, arguments)
        _packer(config, arguments)(*flatten(arguments))
        words = memoryview(config).cast("B").cast("Q")
        numbered = enumerate(flatten(arguments), _ARGUMENTS_AT // 8)
        places = [(place, addresses.index(value)) for place, value in numbered if value in addresses]

        def start(stream: int, others: Sequence[int]) -> None:
            words[_STREAM_AT // 8] = stream
            for place, index in places:
                words[place] = others[index]
            launch()

        return start

    def compile(self, *arguments: Any) -> Binary:
        return _compile(self._kernel, self._options, _blur(arguments), triton_private.current_device())

    def load(self, *arguments: Any) -> None:
        """On the current device, which the link makes its own."""
        if not target.INTERPRETED:
            self._loaded = self.compile(*arguments), triton_private.current_device()
            self.start = _starter(*self._loaded, self._num_blocks, arguments)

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


def _starter(compiled: Binary, device: int, num_blocks: int, example: tuple[Any, ...]) -> Callable[..., None]:
    config, launch = _prepare(compiled, device, num_blocks, example)
    pack, nested = _packer(config, example), any(isinstance(value, tuple) for value in example[1:])
    words = memoryview(config).cast("B").cast("Q")

    def start(stream: int, link: tuple[int, ...], *rest: Any) -> None:
        words[_STREAM_AT // 8] = stream
        pack(*link, *(flatten(rest) if nested else rest))
        launch()

    return start


def _prepare(
    compiled: Binary, device: int, num_blocks: int, example: tuple[Any, ...]
) -> tuple[Any, Callable[[], None]]:
    """A CUlaunchConfig with room for the arguments behind it, and a function that launches what it then holds."""
    if compiled.needs_scratch:
        raise ValueError(f"{compiled.name} needs scratch from Triton, which a Launch can't give it")
    function = ctypes.c_void_p(context.load_function(compiled.cubin, compiled.name, compiled.shared_bytes, device))
    count = len(flatten(example)) + triton_private.NUM_HIDDEN_ARGUMENTS  # which stay null
    config, launch_kernel = ctypes.create_string_buffer(_ARGUMENTS_AT + 8 * count), _driver().cuLaunchKernelEx
    struct.pack_into("7I", config, 0, num_blocks, 1, 1, 32 * compiled.num_warps, 1, 1, compiled.shared_bytes)
    struct.pack_into("QQ", config, _STREAM_AT + 8, ctypes.addressof(_EARLY_START), int(compiled.starts_early))
    pointers = (ctypes.c_void_p * count)(*(ctypes.addressof(config) + _ARGUMENTS_AT + 8 * i for i in range(count)))

    def launch() -> None:
        if launch_kernel(config, function, pointers, None):
            context.adopt(device)  # a new thread has none
            if code := launch_kernel(config, function, pointers, None):
                raise RuntimeError(f"launching {compiled.name} failed with CUDA error {code}")

    return config, launch


def _packer(config: Any, example: tuple[Any, ...]) -> Callable[..., None]:
    kinds = "".join("f4x" if isinstance(value, float) else "q" for value in flatten(example))
    return functools.partial(struct.Struct(f"={kinds}").pack_into, config, _ARGUMENTS_AT)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _blur(value: Any) -> Any:
    return tuple(map(_blur, value)) if isinstance(value, tuple) else 0.5 if isinstance(value, float) else _ANY_INT64


def _as_tensor(value: Any) -> Any:
    return tuple(map(_as_tensor, value)) if isinstance(value, tuple) else triton_private.interpreted_scalar(value)
