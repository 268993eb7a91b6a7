"""The kernels on a token's hidden row of 2048: norms, the gated activation and dense layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from crossrank import kernels
from crossrank.bench import Options
from crossrank.bench.kernels.case import Case, normal, rotation, sizes
from crossrank.kernels.activation import reference as activation_reference
from crossrank.kernels.dense import reference as dense_reference
from crossrank.kernels.norm import reference as norm_reference

HIDDEN, EPS = 2048, 1e-6


def norm(options: Options) -> Iterator[Case]:
    for build in _rms_norm, _add_rms_norm, _gated_rms_norm:
        yield from (build(options, num_rows) for num_rows in _row_counts(options))


def activation(options: Options) -> Iterator[Case]:
    return (_silu_and_mul(options, num_rows) for num_rows in _row_counts(options))


def linear(options: Options) -> Iterator[Case]:
    shapes = [(12352, HIDDEN), (HIDDEN, 4096)]  # into a delta-rule layer, and out of it
    for shape in sizes(options, shapes, shapes, [(64, HIDDEN)]):
        yield from (_linear(options, count, *shape) for count in sizes(options, (1, 2, 64), (1, 8), (1,)))


def _rms_norm(options: Options, num_rows: int) -> Case:
    weight, inputs = normal(options, HIDDEN), _rows(options, num_rows, 1)
    reference = _returning(lambda x, out: norm_reference.rms_norm(x, weight, EPS, 0.0, out), HIDDEN)
    ours = partial(kernels.rms_norm, weight=weight, eps=EPS)
    case = Case(f"RMS, {num_rows} rows", inputs, ours, reference, 2 * inputs[0][0].nbytes)
    if flashinfer := case.library("FlashInfer"):
        case.peers["FlashInfer"] = partial(flashinfer.rmsnorm, weight=weight, eps=EPS)
    return case


def _add_rms_norm(options: Options, num_rows: int) -> Case:
    weight, inputs = normal(options, HIDDEN), _rows(options, num_rows, 2)
    reference = _returning(lambda x, r, out: norm_reference.add_rms_norm(x, r, weight, EPS, 0.0, out), HIDDEN)

    def ours(x: Tensor, residual: Tensor) -> Tensor:
        return kernels.add_rms_norm(x, residual, weight, EPS, out=x)

    case = Case(f"add and RMS, {num_rows} rows", inputs, ours, reference, 4 * inputs[0][0].nbytes)
    if flashinfer := case.library("FlashInfer"):
        case.peers["FlashInfer"] = lambda x, residual: flashinfer.fused_add_rmsnorm(x, residual, weight, EPS) or x
    return case


def _gated_rms_norm(options: Options, num_rows: int) -> Case:
    weight, inputs = normal(options, 128), [[x.view(-1, 128) for x in pair] for pair in _rows(options, num_rows, 2)]
    reference = _returning(lambda x, gate, out: norm_reference.gated_rms_norm(x, gate, weight, EPS, out), 128)
    ours = partial(kernels.gated_rms_norm, weight=weight, eps=EPS)
    return Case(f"gated, {num_rows} rows of 16 heads", inputs, ours, reference, 3 * inputs[0][0].nbytes)


def _silu_and_mul(options: Options, num_rows: int) -> Case:
    inputs = _rows(options, num_rows, 1)
    reference = _returning(lambda x, out: activation_reference.act_and_mul(x, "silu", out), HIDDEN // 2)
    case = Case(f"silu, {num_rows} rows", inputs, kernels.act_and_mul, reference, 1.5 * inputs[0][0].nbytes)
    if flashinfer := case.library("FlashInfer"):
        case.peers["FlashInfer"] = flashinfer.silu_and_mul
    return case


def _linear(options: Options, num_tokens: int, width: int, depth: int) -> Case:
    x, num_bytes = normal(options, num_tokens, depth), 2 * width * depth
    weights = rotation(options, lambda: [normal(options, width, depth)], num_bytes)

    def reference(weight: Tensor) -> Tensor:
        dense_reference.linear(x, weight, None, False, out := x.new_empty(num_tokens, width))
        return out

    name = f"{num_tokens} × {depth} to {width}"
    case = Case(name, weights, partial(kernels.linear, x), reference, num_bytes, num_tokens * num_bytes)
    case.peers["PyTorch"] = partial(torch.nn.functional.linear, x)
    return case


def _row_counts(options: Options) -> list[int]:
    return list(sizes(options, (16, 65536), (16, 8192), (3,)))


def _rows(options: Options, num_rows: int, count: int) -> list[Sequence[Tensor]]:
    return rotation(options, lambda: normal(options, count, num_rows, HIDDEN).unbind(), 2 * count * num_rows * HIDDEN)


def _returning(reference: Callable[..., None], width: int) -> Callable[..., Tensor]:
    """A reference whose last argument is its output, as a function that returns the first rows of that."""

    def run(*inputs: Tensor) -> Tensor:
        heads = [x[:256] for x in inputs]
        reference(*heads, out := heads[0].new_empty(len(heads[0]), width))
        return out

    return run
