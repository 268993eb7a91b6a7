"""Copies the slices of a checkpoint that one rank needs onto its device."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch

from crossrank.models.loading.tensors import Tensors

_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 256 << 20


class Weights:
    """On the meta device nothing is read, so building a model there checks a checkpoint and counts its bytes."""

    def __init__(
        self, tensors: Tensors, device: torch.device, dtype: torch.dtype, on_bytes: Callable[[int], None] | None = None
    ) -> None:
        self.device, self.dtype = device, dtype
        self.num_bytes = 0
        self._tensors, self._on_bytes = tensors, on_bytes
        self._arena = torch.empty(0, dtype=torch.uint8)

    def has(self, name: str) -> bool:
        return self._tensors.has(name)

    def choose(self, *names: str) -> int:
        """Which of several spellings of one tensor the checkpoint uses. If it has none, the first."""
        found = [name for name in names if self.has(name)]
        if len(found) > 1:
            raise ValueError(f"the checkpoint holds both {found[0]} and {found[1]}, which stand for the same weights")
        return names.index(found[0]) if found else 0

    def stored(self, name: str, *shape: int, typical: float | None = None) -> torch.Tensor:
        """A whole tensor of the checkpoint, to be sliced and then kept."""
        return self._tensors.get(name, shape, typical)

    def keep(self, *pieces: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The pieces on the device, joined along dimension 0. Dimensions between the first and the last are merged."""
        rows = [math.prod(piece.shape[:-1]) if piece.dim() > 1 else len(piece) for piece in pieces]
        kept = self.empty((sum(rows), pieces[0].shape[-1]) if pieces[0].dim() > 1 else (sum(rows),), dtype)
        for place, piece in zip(kept.split(rows), pieces, strict=True):
            self.fill(place.view(piece.shape), piece)
        return kept

    def fill(self, place: torch.Tensor, piece: torch.Tensor) -> None:
        """Copy a piece to the start of each dimension of `place`, and zero what is left."""
        if self.device.type != "meta":
            if place.shape != piece.shape:
                place = place.zero_()[tuple(slice(size) for size in piece.shape)]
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


def _huge_pages(size: int) -> torch.Tensor:
    """A decode step streams every weight once, and on 4 KiB pages each of them costs a page walk."""
    memory = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # a kernel without transparent huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    arena = torch.frombuffer(memory, dtype=torch.uint8)
    return arena[-arena.data_ptr() % _HUGE_PAGE :]
