"""A safetensors file whose tensors are each mapped only while they are in use.

The library's own reader keeps a whole file mapped, so a checkpoint would take all its size of every rank's address
space, however small the rank's shard. This one is for `ulimit -v`: it costs about 30 µs more for each tensor.
"""

import ctypes
import json
import mmap
import weakref
from pathlib import Path

import torch

from crossrank.errors import require_extra
from crossrank.runtime.memory import address_space
from crossrank.runtime.memory.heap import NoRoomError
from crossrank.runtime.resources import limits

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,
}


class MappedFile:
    def __init__(self, file: Path) -> None:
        """Raises the library's error for a damaged file."""
        if file.stat().st_size > limits.free_addresses():
            raise NoRoomError(f"the weight file {file} is too large to be mapped and checked{limits.address_note()}")
        # For PyTorch it would map the file twice.
        with require_extra("safetensors", "models").safe_open(file, framework="numpy") as checked:
            self._names = list(checked.keys())
        with file.open("rb") as stream:
            self._entries = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            self._file, self._start = file, stream.tell()

    def keys(self) -> list[str]:
        return self._names

    def get_tensor(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"{name} is stored as {entry['dtype']}, which crossrank doesn't read")
        dtype, (start, end) = _DTYPES[entry["dtype"]], (self._start + at for at in entry["data_offsets"])
        if start == end:
            return torch.empty(entry["shape"], dtype=dtype)
        first = start - start % mmap.PAGESIZE
        with self._file.open("rb") as stream:  # Python's mmap would hold a descriptor for each tensor
            address = address_space.map_anywhere(stream.fileno(), end - first, shared=False, offset=first)
        view = (ctypes.c_char * (end - start)).from_address(address + start - first)
        weakref.finalize(view, address_space.unmap, address, end - first).atexit = False
        data = torch.frombuffer(view, dtype=torch.uint8)
        return (data.clone() if start % dtype.itemsize else data).view(dtype).view(entry["shape"])
