"""cuBLAS's product of FP8 in blocks of 128 × 128, which for many rows is 1.6 times as fast as Triton's on Hopper."""

import functools

import torch
from torch import Tensor

from crossrank.kernels.weight.cuda.activations import GROUP, to_fp8
from crossrank.kernels.weight.storage import Storage
from crossrank.toolchain import torch_private
from crossrank.toolchain.cuda.cards import limits_of

_LEAST_ROWS = 512


def num_rows(x: Tensor, weight: Storage, out: Tensor) -> int:
    """How many of the first rows it takes. They and a row's scales must be a multiple of 4."""
    (height, depth), codes = weight.shape, weight.codes
    suits = len(x) >= _LEAST_ROWS and x.is_cuda and limits_of(x.device).capability == 90 and _has_block_scales()
    suits = suits and weight.quantize_activations and x.dtype == out.dtype == torch.bfloat16
    suits = suits and codes.scheme[:3] == ("fp8", (GROUP, GROUP), torch.float32)
    suits = suits and height % GROUP == 0 and depth > 0 and depth % (4 * GROUP) == 0
    suits = (
        suits
        and out.stride(0) % 8 == 0
        and out.data_ptr() % 16 == 0
        and max(x.numel(), height * depth, len(x) * out.stride(0)) < 2**31
    )
    return len(x) // 4 * 4 if suits else 0


def multiply(x: Tensor, weight: Storage, out: Tensor) -> None:
    rows, scales = to_fp8(x, None)
    matrix = weight.codes.data[0].view(torch.float8_e4m3fn)
    with torch.no_grad():
        torch_private.scaled_product(rows, matrix.T, (scales, weight.codes.scales[0].T), out)


@functools.cache
def _has_block_scales() -> bool:
    return tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
