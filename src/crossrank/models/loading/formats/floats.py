"""`quant_method` fp8, as DeepSeek and Qwen publish it, and mxfp4, as gpt-oss has it."""

from collections.abc import Sequence

import torch

from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.config import Config
from crossrank.models.loading.formats.base import Reader, byte_codes, stated_block
from crossrank.models.loading.tensors import StoredTensors
from crossrank.numerics.quantized import CHUNK, Codes
from crossrank.numerics.quantizers import SCHEMES


class Fp8(Reader):
    """Despite its name, `weight_scale_inv` multiplies. Without blocks, a scale is a tensor's or a row's."""

    format = "fp8"

    def __init__(self, settings: Config) -> None:
        settings.require("fmt", "e4m3")
        settings.require("expert_dtype", "fp8")
        self._block = stated_block(settings, "weight_block_size") if "weight_block_size" in settings else None

    def markers(self, name: str) -> tuple[str, ...]:
        return f"{name}_scale_inv", f"{name}_scale"

    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        scales = next(filter(tensors.has, self.markers(name)))
        by_row = tensors.unchecked(scales).shape[len(shape) - 2 :][:1] == (shape[-2],)
        return byte_codes(tensors, name, shape, scales, self._block or (int(by_row), 0))


class Mxfp4(Reader):
    """`_blocks` [..., K / 32, 16] and `_scales` [..., K / 32]."""

    format = "mxfp4"

    def __init__(self, settings: Config) -> None:
        pass

    def markers(self, name: str) -> tuple[str, ...]:
        return (f"{name}_blocks",)

    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        chunks = *shape[:-1], -(-shape[-1] // CHUNK)
        data = tensors.exactly(f"{name}_blocks", (*chunks, CHUNK // 2), (torch.uint8,))
        scales = tensors.exactly(f"{name}_scales", chunks, (torch.uint8,))
        return Matrix.of(Codes(SCHEMES["mxfp4"], shape[-1], data.flatten(-2), scales))
