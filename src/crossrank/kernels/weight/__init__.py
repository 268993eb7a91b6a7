"""Quantised weights, which the products take in place of a tensor."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from crossrank.checks import FLOATS, check, check_choice, check_count
from crossrank.kernels.weight.matrix import Matrix
from crossrank.kernels.weight.storage import Placed, Storage, assemble
from crossrank.numerics import quantizers
from crossrank.numerics.quantized import BITS, CHUNK, Codes, Scheme


class Weight:
    """A matrix [N, K], or a stack [E, N, K], that stays packed: "fp8" (e4m3), "mxfp4", "int4" or "int8".

    `data` holds uint8 codes, four-bit ones two to a byte with the even column in the low half. `scales` has one entry
    for each `block` of (rows, columns), where 0 stands for all of them; MXFP4's are uint8 exponents. An integer's value
    is scale · (code − zero point), and without uint8 `zeros` the zero point is 8 or 128. `columns` gives an odd K.

    The tensors are copied, into the order that their device's kernels read. Products with 16-bit activations may round
    those to 8 bits, unless `quantize_activations` is false.
    """

    internals: Storage  # not public

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str,
        *,
        block: tuple[int, int] | None = None,
        zeros: Tensor | None = None,
        columns: int | None = None,
        quantize_activations: bool = True,
    ) -> None:
        check_choice("format", format, tuple(BITS))
        *stack, num_rows, num_bytes = _check_matrices(
            "data", data, (torch.uint8, *[torch.float8_e4m3fn] * (format == "fp8"))
        )
        block = quantizers.SCHEMES[format].block if block is None else _checked_block(block)
        check("scales", scales, None, (torch.uint8,) if format == "mxfp4" else FLOATS)
        scheme = Scheme(format, block, scales.dtype, zeros is not None)
        check_count("columns", columns := num_bytes * 8 // BITS[format] if columns is None else columns, 0)
        if scheme.row_bytes(columns) != num_bytes:
            raise ValueError(
                f"{columns} columns take {scheme.row_bytes(columns)} bytes a row, and data has {num_bytes}"
            )
        check("scales", scales, (*stack, *scheme.num_scales(num_rows, columns)), (scales.dtype,))
        if zeros is not None:
            if not format.startswith("int"):
                raise ValueError(f"zeros go with integers, not with {format}")
            check("zeros", zeros, scales.shape, (torch.uint8,))
        codes = Codes(scheme, columns, data.view(torch.uint8), scales.detach(), zeros)
        if any(each.device != data.device for each in codes.tensors):
            raise ValueError(f"scales and zeros must be on {data.device}, as data is")
        self.internals = _assemble(codes.shape, [(0, 0, Matrix.of(codes))], data.device, quantize_activations)

    @staticmethod
    def quantize(tensor: Tensor, format: str, *, quantize_activations: bool = True) -> "Weight":
        """Rounds to FP8 in blocks of 128 × 128, or to another format in groups of 32 columns."""
        check_choice("format", format, tuple(BITS))
        shape = _check_matrices("tensor", tensor, FLOATS)
        return weight_of(_assemble(shape, [(0, 0, Matrix.of(tensor, format))], tensor.device, quantize_activations))

    @staticmethod
    def stack(weights: Sequence["Weight"]) -> "Weight":
        """[E, N, K] of E weights [N, K]."""
        first = _check_alike(weights, 0)
        if first.ndim != 2:
            raise ValueError(f"only matrices [N, K] can be stacked, not {list(first.shape)}")
        placed = [(index, 0, weight.internals.matrix()) for index, weight in enumerate(weights)]
        return first._like((len(weights), *first.shape), placed)

    @staticmethod
    def cat(weights: Sequence["Weight"]) -> "Weight":
        """The weights' rows after each other, as for gate and up."""
        first = _check_alike(weights, -2)
        *starts, end = itertools.accumulate((weight.shape[-2] for weight in weights), initial=0)
        placed = [(0, start, weight.internals.matrix()) for start, weight in zip(starts, weights, strict=True)]
        return first._like((*first.shape[:-2], end, first.shape[-1]), placed)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.internals.shape)

    @property
    def ndim(self) -> int:
        return self.internals.ndim

    @property
    def T(self) -> "Transposed":
        """For the fused products, which take b as [k, n]."""
        return Transposed(self)

    @property
    def format(self) -> str:
        return self.internals.codes.scheme.format

    @property
    def device(self) -> torch.device:
        return self.internals.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.internals.codes.tensors)

    def __len__(self) -> int:
        return self.internals.shape[0]

    def __repr__(self) -> str:
        return f"Weight({self.format}{list(self.shape)} on {self.device})"

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Weight":
        """A stack's matrices are a view. Rows and columns are copied, and columns begin at a multiple of 32."""
        first, *rest = index if isinstance(index, tuple) and index else (index,)
        if self.ndim == 3 and isinstance(first, int):
            at = range(len(self))[first]
            one = self[at : at + 1].internals
            return weight_of(one._replace(shape=one.shape[1:]))[tuple(rest) or slice(None)]
        parts = [part for part in (first, *rest) if isinstance(part, slice) and (part.step is None or part.step > 0)]
        if len(parts) != 1 + len(rest) or len(parts) > self.ndim:
            raise IndexError(f"{self!r} takes ascending slices, and an integer for a stack's matrix; not {index!r}")
        storage = self.internals
        if self.ndim == 3 and (chosen := range(len(self))[parts[0]]).step == 1:
            storage, parts[0] = storage.part(chosen), slice(None)
        if all(part == slice(None) for part in parts):
            return weight_of(storage)
        matrix = storage.matrix()[tuple(parts)]
        if matrix.lead or matrix.spans[-1].step != 1:
            raise ValueError(f"a weight's columns are sliced from a multiple of {CHUNK} on, without a step")
        return self._like(matrix.shape, [(0, 0, matrix)])

    def to(self, device: torch.device | str) -> "Weight":
        device = torch.empty(0, device=device).device
        if device == self.device:
            return self
        placed = [(0, 0, self.internals.matrix())]
        return weight_of(_assemble(self.shape, placed, device, self.internals.quantize_activations))

    def dequantize(self) -> Tensor:
        """The values, in float32."""
        return self.internals.float()

    def _like(self, shape: Sequence[int], placed: Sequence[Placed]) -> "Weight":
        return weight_of(_assemble(shape, placed, self.device, self.internals.quantize_activations))


@dataclass(frozen=True)
class Transposed:
    weight: Weight

    @property
    def shape(self) -> tuple[int, ...]:
        return self.weight.internals.shape[::-1]


def weight_of(storage: Storage) -> Weight:
    weight = object.__new__(Weight)
    weight.internals = storage
    return weight


def check_weight(
    name: str, weight: Tensor | Weight, shape: Sequence[int | None], dtypes: Sequence[torch.dtype] = FLOATS
) -> Sequence[int]:
    """As `check`. A Weight suits activations of any dtype."""
    if not isinstance(weight, Weight):
        return check(name, weight, shape, dtypes)
    actual = weight.internals.shape
    if len(actual) != len(shape) or [size for size, has in zip(shape, actual, strict=True) if size not in (None, has)]:
        wanted = ", ".join("*" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(actual)}")
    return actual


def operand(weight: Tensor | Weight) -> Tensor | Storage:
    return weight.internals if isinstance(weight, Weight) else weight


def _assemble(shape: Sequence[int], placed: Sequence[Placed], device: torch.device, rounds: bool) -> Storage:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"crossrank runs on the CPU and on CUDA, not on {device}")
    return assemble(
        shape, placed, device, lambda size, dtype: torch.empty(size, dtype=dtype, device=device), bool(rounds)
    )


def _check_matrices(name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> torch.Size:
    if len(shape := check(name, tensor, None, dtypes)) not in (2, 3):
        raise ValueError(f"{name} must be a matrix or a stack of them, not {list(shape)}")
    return shape


def _checked_block(block: Sequence[int]) -> tuple[int, int]:
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise TypeError(f"block must be (rows, columns), not {block!r}")
    for size in block:
        check_count("block", size, 0)
    if block[1] % CHUNK:
        raise ValueError(f"a block's columns must be a multiple of {CHUNK}, or 0 for all of them, not {block[1]}")
    return block[0], block[1]


def _check_alike(weights: Sequence[Weight], free_dim: int) -> Weight:
    """Their sizes may differ in `free_dim` if it is negative."""
    if not weights or not all(isinstance(weight, Weight) for weight in weights):
        raise TypeError("weights must be a sequence of one Weight or more")

    def kind(weight: Weight) -> tuple[object, ...]:
        shape = [size for dim, size in enumerate(weight.shape, -weight.ndim) if dim != free_dim]
        storage = weight.internals
        return shape, weight.device, storage.codes.scheme._replace(block=(0, 0)), storage.quantize_activations

    for weight in weights:
        if kind(weight) != kind(weights[0]):
            raise ValueError(f"{weights[0]!r} and {weight!r} differ in shape, device, format, scales' dtype or options")
    return weights[0]
