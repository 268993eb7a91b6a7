"""A checkpoint's tensors by name. Each comes whole but unread, so a rank pays only for the slice that it copies."""

import math
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from crossrank.checks import FLOATS
from crossrank.errors import require_extra
from crossrank.models.loading.mapped_file import MappedFile
from crossrank.runtime.resources import limits


class StoredTensors:
    """safetensors files, mapped into memory."""

    def __init__(self, files: Sequence[Path]) -> None:
        safetensors = require_extra("safetensors", "models")
        self._folder = files[0].parent if files else Path()
        self._readers: dict[str, Any] = {}
        for file in files:
            if not file.is_file():
                raise FileNotFoundError(f"the weight file {file} is missing")
            try:
                reader = MappedFile(file) if limits.address_limit() else safetensors.safe_open(file, framework="pt")
            except safetensors.SafetensorError as error:
                size = file.stat().st_size
                raise ValueError(f"the weight file {file} ({size:,} bytes) is truncated or damaged: {error}") from None
            self._readers.update(dict.fromkeys(reader.keys(), reader))

    def has(self, name: str) -> bool:
        return name in self._readers

    def get(self, name: str, shape: Sequence[int], typical: float | None) -> torch.Tensor:
        return self.exactly(name, shape, (*FLOATS, torch.float64))

    def exactly(self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> torch.Tensor:
        tensor = self.unchecked(name)
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} has shape {list(tensor.shape)}, and config.json implies {list(shape)}")
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is stored as {tensor.dtype}, and config.json implies {dtypes[0]}")
        return tensor

    def unchecked(self, name: str) -> torch.Tensor:
        if name not in self._readers:
            raise ValueError(f"the weights in {self._folder} lack the tensor {name}")
        tensor: torch.Tensor = self._readers[name].get_tensor(name)
        return tensor


class RandomTensors:
    """Noise seeded by each tensor's name, the same for any number of ranks.

    Embeddings have unit size and each matrix halves its input's, so tokens stay distinct through every layer and the
    routers spread them over the experts.
    """

    # A matrix's rows are overlapping windows of one run of noise. They are as good as orthogonal, and a whole model
    # is made at the speed of a copy.
    _WINDOW_STEP = 31

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def has(self, name: str) -> bool:
        return False

    def get(self, name: str, shape: Sequence[int], typical: float | None) -> torch.Tensor:
        """`typical` is the value that the elements lie around, for any tensor but a linear layer's matrix."""
        num_rows, width = math.prod(shape[:-1]), shape[-1]
        step = min(width, self._WINDOW_STEP)
        noise = torch.empty((num_rows - 1) * step + width, device=self._device)
        if self._device.type != "meta":
            deviation = 0.5 / math.sqrt(width) if typical is None else 1.0 if len(shape) > 1 else 0.1
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            noise.normal_(typical or 0.0, deviation, generator=generator)
        return noise.as_strided((num_rows, width), (step, 1)).view(*shape)
