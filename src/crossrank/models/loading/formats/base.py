"""What the readers of quantised layouts share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.checks import FLOATS, INTEGERS
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.config import Config
from crossrank.models.loading.tensors import StoredTensors
from crossrank.numerics.quantized import CHUNK, Block, Codes, Scheme


class Reader(ABC):
    format: str  # of most layers, and so of random weights

    @abstractmethod
    def __init__(self, settings: Config) -> None:
        """Refuses the variants that it would misread."""

    @abstractmethod
    def markers(self, name: str) -> tuple[str, ...]:
        """The checkpoint has one of these tensors if the matrix `name` is quantised."""

    @abstractmethod
    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        """Checks shapes and types, and reads no data yet."""


def beside(name: str, part: str) -> str:
    """The name of a tensor in the same module as a `weight`."""
    return f"{name.removesuffix('.weight')}.{part}"


def block_of(rows: int, columns: int, setting: str) -> Block:
    if columns % CHUNK:
        raise ValueError(
            f"config.json's {setting} gives {columns} columns a scale, and crossrank needs a multiple of 32"
        )
    return rows, columns


def stated_block(settings: Config, name: str) -> Block:
    sizes = settings.items(name, int)
    if len(sizes) != 2 or min(sizes) < 1:
        raise ValueError(f"{name} in config.json should be two positive integers, not {sizes}")
    return block_of(sizes[0], sizes[1], name)


def scale_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    return *shape[:-2], *Scheme("fp8", block, torch.float32).num_scales(*shape[-2:])


def scales_of(tensors: StoredTensors, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> Tensor:
    """Writers drop dimensions of size 1 from scales and zero points."""
    stored = tensors.unchecked(name).shape
    is_short = len(stored) < len(shape) and [n for n in stored if n != 1] == [n for n in shape if n != 1]
    return tensors.exactly(name, stored if is_short else shape, dtypes).view(*shape)


def byte_codes(tensors: StoredTensors, name: str, shape: Sequence[int], scales_name: str, block: Block) -> Matrix:
    """FP8 under the matrix's own name."""
    data = tensors.exactly(name, shape, (torch.float8_e4m3fn,)).view(torch.uint8)
    scales = scales_of(tensors, scales_name, scale_shape(shape, block), (*FLOATS, torch.float8_e8m0fnu))
    return Matrix.of(Codes(Scheme("fp8", block, torch.float32), shape[-1], data, scales.float()))


def bytes_of(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def check_group_order(tensors: StoredTensors, name: str, num_columns: int, size: int) -> None:
    if not (size and tensors.has(name)):
        return
    if not torch.equal(tensors.exactly(name, (num_columns,), INTEGERS).long(), torch.arange(num_columns) // size):
        raise ValueError(f"{name} puts columns into groups by activation order, which crossrank doesn't read")
