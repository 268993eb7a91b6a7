"""GPTQ and AWQ. Both store a matrix transposed, as unsigned codes in 32-bit words with the first in the lowest bits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.checks import FLOATS
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.config import Config
from crossrank.models.loading.formats.base import Reader, beside, block_of, bytes_of, check_group_order, scale_shape
from crossrank.models.loading.tensors import StoredTensors
from crossrank.numerics.quantized import Codes, Scheme, join_nibbles, split_nibbles

_WORDS = (torch.int32,)


class _Transposed(Reader):
    def __init__(self, settings: Config) -> None:
        self._bits, size = settings.count("bits", 4), settings.fields.get("group_size", 128)
        self._block = block_of(1, 0 if size == -1 else settings.count("group_size", 128), "group_size")
        self.format = f"int{self._bits}"

    def markers(self, name: str) -> tuple[str, ...]:
        return (beside(name, "qweight"),)

    def _scales_and_zeros(
        self, tensors: StoredTensors, name: str, shape: Sequence[int]
    ) -> tuple[Scheme, Tensor, Tensor]:
        if len(shape) != 2:
            raise ValueError(f"{name} is a stack of matrices, which crossrank reads from GPTQ and AWQ only one by one")
        rows, groups = scale_shape(shape, self._block)
        scales = tensors.exactly(beside(name, "scales"), (groups, rows), FLOATS)
        zeros = tensors.exactly(beside(name, "qzeros"), (groups, self._words(rows)), _WORDS)
        return Scheme(self.format, self._block, scales.dtype, has_zeros=True), scales.T, zeros

    def _words(self, count: int) -> int:
        return -(-count * self._bits // 32)


class Gptq(_Transposed):
    """A word holds neighbouring columns of the matrix, or the zero points of neighbouring rows."""

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        settings.require_one_of("bits", (4, 8))
        settings.require("is_marlin_format", False)
        for name in "rotation", "adapter":
            settings.require(name, None)
        layout = settings.require_one_of(
            "checkpoint_format" if "checkpoint_format" in settings else "format", ("gptq", "gptq_v2")
        )
        self._zero_offset = int(layout == "gptq")  # the first version stores each zero point less one
        if self._block[1] and not settings.flag("static_groups"):
            settings.require("desc_act", False)

    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        (scheme, scales, zeros), (rows, columns) = self._scales_and_zeros(tensors, name, shape), shape
        words = tensors.exactly(beside(name, "qweight"), (self._words(columns), rows), _WORDS)
        check_group_order(tensors, beside(name, "g_idx"), columns, scheme.block[1])

        def codes() -> Codes:
            points = split_nibbles(bytes_of(zeros)) if self._bits == 4 else bytes_of(zeros)
            points = points[:, :rows].T + self._zero_offset & (1 << self._bits) - 1
            return Codes(scheme, columns, bytes_of(words.T), scales, points)

        return Matrix(codes, (range(rows), range(columns)), scheme)


class Awq(_Transposed):
    """A word holds eight neighbouring rows of the matrix: the even ones, and then the odd ones."""

    def __init__(self, settings: Config) -> None:
        super().__init__(settings)
        settings.require("bits", 4)
        settings.require("zero_point", True)
        for name in "version", "format", "checkpoint_format":
            settings.require_one_of(name, ("gemm", "GEMM"))
        if settings.text("backend", "") == "llm-awq":
            raise ValueError("config.json sets AWQ's backend to 'llm-awq', whose layout crossrank doesn't read")

    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        (scheme, scales, zeros), (rows, columns) = self._scales_and_zeros(tensors, name, shape), shape
        words = tensors.exactly(beside(name, "qweight"), (columns, self._words(rows)), _WORDS)

        def by_row(words: Tensor) -> Tensor:
            return split_nibbles(bytes_of(words)).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)[:rows]

        def codes() -> Codes:
            data = join_nibbles(torch.nn.functional.pad(by_row(words), (0, columns % 2)))
            return Codes(scheme, columns, data, scales, by_row(zeros))

        return Matrix(codes, (range(rows), range(columns)), scheme)
