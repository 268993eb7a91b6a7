"""The grouped product on the CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from crossrank.kernels.cpu.groups import Groups, group_rows
from crossrank.kernels.cpu.products import multiply
from crossrank.kernels.cpu.rows import Rows, row_at, share
from crossrank.kernels.grouped.reference import SCALE_GROUP
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.pointers import e4m3s, load, store, tag
from crossrank.toolchain.cpu import tape, threads
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


def grouped_matmul(
    x: Tensor, weight: Tensor | Storage, sizes: Tensor, offsets: Tensor | None, scales: Tensor | None,
    bias: Tensor | None, gating: Sequence[float], invariant: bool, out: Tensor,
) -> None:  # fmt: skip
    groups = Groups(x.shape[-2], tape.address(sizes), tape.address(offsets), int(x.ndim == 3))
    rows = Rows.of(x) if scales is None else _scaled(x, scales, groups, weight.shape[0], out.dtype)
    multiply(rows, weight, Rows.of(out), groups, bias=bias, gating=gating, invariant=invariant)


def _scaled(x: Tensor, scales: Tensor, groups: Groups, num_experts: int, dtype: torch.dtype) -> Rows:
    """The FP8 rows that are in use, times their scales, in x's layout."""
    depth = x.shape[-1]
    address = tape.scratch("scaled rows", x.numel() * dtype.itemsize)
    rows = Rows(tag(address, dtype), depth, groups.padded * groups.num_rows * depth)
    source = tape.address(x), x.stride(-2), groups.padded * x.stride(0)
    threads.run(_scale, threads.num_parts(x.numel()), *source, Rows.of(scales), rows, groups, num_experts, depth)
    return rows


@jit
def _scale(
    part: int, num_parts: int, x_ptr: int, x_stride: int, x_group: int, all_scales: Rows, outs: Rows, groups: Groups,
    num_experts: int, depth: int,
) -> None:  # fmt: skip
    position = 0
    for expert in range(num_experts):
        start, end, position = group_rows(groups, expert, position)
        low, high = share(end - start, part, num_parts)
        for row in range(start + low, start + high):
            x = e4m3s(x_ptr) + (expert * x_group + row * x_stride)
            scales = row_at(all_scales, expert, row)
            out = row_at(outs, expert, row)
            for i in range(0, depth, LANES):
                store(out, i, depth, load(x, i, depth) * scales[i // SCALE_GROUP])
