"""The order in which each device's kernels want a weight's bytes. Rows hold whole chunks of 32 columns.

For Triton rows stay rows, and byte j of a four-bit chunk holds its columns j and j + 16: either half of the bytes then
meets a run of the activations.

For Numba 16 rows form a *panel*, with one row in each lane, so a product needs no sum across lanes. A lane's word holds
4 neighbouring columns, as integer dot products take them, or 8 in four bits: j and j + 4 in byte j. FP8 has one byte a
lane. Scales and zero points are [panel][block across][16 rows].
"""

from collections.abc import Callable

from torch import Tensor

from crossrank.numerics.quantized import BITS, CHUNK, Codes, join_nibbles, split_nibbles

PANEL = 16
_BYTES_AT_ONCE = {"cpu": 1 << 18, "cuda": 1 << 26}


def arrange(codes: Codes, panels: bool) -> None:
    """In place, from the checkpoints' order. The tensors are contiguous."""
    if BITS[codes.scheme.format] == 4:
        run = 4 if panels else CHUNK // 2
        _in_place(codes.data, lambda rows: join_nibbles(_transposed(split_nibbles(rows), 2, run, 1)))
    for tensor, size in _lanes(codes) if panels else ():
        _in_place(tensor, lambda rows, size=size: _transposed(rows, PANEL, rows.shape[1] // size, size))


def restore(codes: Codes, panels: bool) -> None:
    """Undoes `arrange`."""
    for tensor, size in _lanes(codes) if panels else ():
        _in_place(tensor, lambda rows, size=size: _transposed(rows, rows.shape[1] // size, PANEL, size))
    if BITS[codes.scheme.format] == 4:
        run = 4 if panels else CHUNK // 2
        _in_place(codes.data, lambda rows: join_nibbles(_transposed(split_nibbles(rows), run, 2, 1)))


def _lanes(codes: Codes) -> list[tuple[Tensor, int]]:
    """Each tensor, and how many of a row's elements lie together in its lane."""
    return [(codes.data, 1 if codes.scheme.format == "fp8" else 4), *((each, 1) for each in codes.tensors[1:])]


def _transposed(rows: Tensor, height: int, width: int, size: int) -> Tensor:
    return rows.reshape(-1, height, width, size).transpose(1, 2).reshape(rows.shape)


def _in_place(tensor: Tensor, change: Callable[..., Tensor]) -> None:
    if tensor.numel():
        count = max(_BYTES_AT_ONCE[tensor.device.type] // tensor.shape[-1] // PANEL, 1) * PANEL
        for rows in tensor.flatten(0, -2).split(count):
            rows.copy_(change(rows).clone())
