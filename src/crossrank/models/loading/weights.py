"""Copies the slices of a checkpoint that one rank needs onto its device."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from crossrank.kernels.weight import Weight, weight_of
from crossrank.kernels.weight.matrix import Matrix
from crossrank.kernels.weight.storage import Placed, assemble
from crossrank.models.loading.formats import Reader
from crossrank.models.loading.policy import Policy, Role
from crossrank.models.loading.tensors import RandomTensors, StoredTensors

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


@dataclass(frozen=True)
class Quantization:
    reader: Reader | None = None  # of a quantised checkpoint
    policy: Policy = field(default_factory=dict)  # for a plain one
    activations: bool = True


class Weights:
    """On the meta device nothing is read, so building a model there checks a checkpoint and counts its bytes."""

    def __init__(
        self,
        tensors: StoredTensors | RandomTensors,
        device: torch.device,
        dtype: torch.dtype,
        quantization: Quantization,
        invariant: bool,
        on_bytes: Callable[[int], None] | None = None,
    ) -> None:
        self.device, self.dtype, self.invariant = device, dtype, invariant
        self.num_bytes = self.num_elements = 0  # the latter of matrices
        self._tensors, self._quantization, self._on_bytes = tensors, quantization, on_bytes
        self._arena = torch.empty(0, dtype=torch.uint8)

    def has(self, name: str) -> bool:
        return self._tensors.has(name) or self.is_quantized(name)

    def is_quantized(self, name: str) -> bool:
        reader = self._quantization.reader
        return reader is not None and any(map(self._tensors.has, reader.markers(name)))

    def choose(self, *names: str) -> int:
        """Which of several spellings of one tensor the checkpoint uses. If it has none, the first."""
        found = [name for name in names if self.has(name)]
        if len(found) > 1:
            raise ValueError(f"the checkpoint holds both {found[0]} and {found[1]}, which stand for the same weights")
        return names.index(found[0]) if found else 0

    def stored(self, name: str, *shape: int, typical: float | None = None) -> torch.Tensor:
        """A whole tensor of the checkpoint, to be sliced and then kept."""
        return self._tensors.get(name, shape, typical)

    def matrix(
        self, name: str, *shape: int, role: Role = "layer", typical: float | None = None, transposed: bool = False
    ) -> Matrix:
        """As `stored`, for a weight or a stack that may be quantised. If plain, it may be stored `transposed`."""
        if self.is_quantized(name):
            assert self._quantization.reader is not None and isinstance(self._tensors, StoredTensors)
            if transposed and self._quantization.reader.format != "mxfp4":
                raise ValueError(
                    f"{name} is quantised as {self._quantization.reader.format}; crossrank reads its MXFP4"
                )
            return self._quantization.reader.read(self._tensors, name, shape)
        if transposed and isinstance(self._tensors, StoredTensors):
            tensor = self.stored(name, *shape[:-2], shape[-1], shape[-2]).mT
        else:
            tensor = self.stored(name, *shape, typical=typical)
        return Matrix.of(tensor, self._quantization.policy.get(role))

    def join(self, shape: Sequence[int], placed: Sequence[Placed]) -> torch.Tensor | Weight:
        """The matrices on the device, each from its place in the stack and its row on. The rest is zero."""
        first = placed[0][2]
        self.num_elements += math.prod(shape)
        if not all(are_alike(first, matrix) for _, _, matrix in placed):
            formats = sorted(
                {matrix.whole_scheme.format if matrix.whole_scheme else "plain" for _, _, matrix in placed}
            )
            raise ValueError(
                f"the checkpoint quantises one layer's experts, or gate and up, in different ways: {formats}"
            )
        if first.whole_scheme:
            return weight_of(assemble(shape, placed, self.device, self.empty, self._quantization.activations))
        joined = self.empty(shape)
        if self.device.type != "meta":
            if sum(math.prod(matrix.shape) for _, _, matrix in placed) < joined.numel():
                joined.zero_()
            for index, row, matrix in placed:
                place = joined[index : index + len(matrix)] if len(shape) == 3 else joined
                self.fill(place[..., row : row + matrix.shape[-2], : matrix.shape[-1]], matrix.plain())
        return joined

    def keep(self, *pieces: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The pieces on the device, joined along dimension 0. Dimensions between the first and the last are merged."""
        rows = [math.prod(piece.shape[:-1]) if piece.dim() > 1 else len(piece) for piece in pieces]
        kept = self.empty((sum(rows), pieces[0].shape[-1]) if pieces[0].dim() > 1 else (sum(rows),), dtype)
        for place, piece in zip(kept.split(rows), pieces, strict=True):
            self.fill(place.view(piece.shape), piece)
        return kept

    def keep_padded(self, piece: torch.Tensor, width: int) -> torch.Tensor:
        """With zeros up to a last dimension of `width`."""
        self.fill(
            kept := self.empty((*piece.shape[:-1], width)), torch.nn.functional.pad(piece, (0, width - piece.shape[-1]))
        )
        return kept

    def fill(self, place: torch.Tensor, piece: torch.Tensor) -> None:
        if self.device.type != "meta":
            place.copy_(piece)

    def empty(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> torch.Tensor:
        dtype = dtype or self.dtype
        size = math.prod(shape) * dtype.itemsize
        self.num_bytes += size
        if self._on_bytes:
            self._on_bytes(self.num_bytes)
        if self.device.type != "cpu" or size == 0:
            return torch.empty(shape, dtype=dtype, device=self.device)
        if size > len(self._arena):
            self._arena = _huge_pages(max(size, _ARENA_BYTES))
        taken, self._arena = self._arena[:size], self._arena[size + -size % 64 :]
        return taken.view(dtype).view(*shape)


def are_alike(first: Matrix, second: Matrix) -> bool:
    """Whether one weight can hold both."""
    return first.whole_scheme.stacks_with(second.whole_scheme) if first.whole_scheme else not second.whole_scheme


def _huge_pages(size: int) -> torch.Tensor:
    """A decode step streams every weight once, and on 4 KiB pages each of them costs a page walk."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    arena = torch.frombuffer(memory, dtype=torch.uint8)
    return arena[-arena.data_ptr() % _HUGE_PAGE :]
