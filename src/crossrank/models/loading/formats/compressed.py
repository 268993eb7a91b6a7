"""compressed-tensors: FP8 as `float-quantized`, and integers as `pack-quantized` or `int-quantized`."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch

from crossrank.checks import FLOATS
from crossrank.kernels.weight.matrix import Matrix
from crossrank.models.loading.config import Config
from crossrank.models.loading.formats import base
from crossrank.models.loading.tensors import StoredTensors
from crossrank.numerics.quantized import BITS, Block, Codes, Scheme, split_nibbles

_LAYOUTS = "float-quantized", "pack-quantized", "int-quantized", "naive-quantized", "mixed-precision"


class _Recipe(NamedTuple):
    format: str
    block: Block
    has_zeros: bool


class CompressedTensors(base.Reader):
    def __init__(self, settings: Config) -> None:
        settings.require_one_of("format", _LAYOUTS)
        settings.require_one_of("quantization_status", ("compressed", "frozen"))
        settings.section("sparsity_config").require("format", "dense")
        if settings.section("transform_config").fields:
            raise ValueError("config.json sets a transform_config, and crossrank applies no transforms")
        if "kv_cache_scheme" in settings:
            warnings.warn(
                "crossrank keeps its cache in the activations' dtype, whatever kv_cache_scheme says", stacklevel=1
            )
        groups = settings.section("config_groups")
        weighted = [group for group in map(groups.section, groups.fields) if "weights" in group]
        if not weighted:
            raise ValueError("config.json has no config_groups that quantise weights")
        self._recipes = [_recipe(group) for group in weighted]
        self.format = self._recipes[0].format

    def markers(self, name: str) -> tuple[str, ...]:
        return (f"{name}_scale",)

    def read(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> Matrix:
        (format, block, has_zeros), (*stack, rows, columns) = self._choose(tensors, name, shape), shape
        if format == "fp8":
            return base.byte_codes(tensors, name, shape, f"{name}_scale", block)
        bits, is_packed, (*_, down, across) = (
            BITS[format],
            tensors.has(f"{name}_packed"),
            base.scale_shape(shape, block),
        )
        scales = base.scales_of(tensors, f"{name}_scale", (*stack, down, across), FLOATS)
        if is_packed:
            data = tensors.exactly(f"{name}_packed", (*stack, rows, -(-columns * bits // 32)), (torch.int32,))
        else:
            data = tensors.exactly(name, shape, (torch.int8,))
        zeros = None
        if has_zeros and is_packed and block[0]:  # words of neighbouring rows
            zeros = tensors.exactly(f"{name}_zero_point", (*stack, -(-down * bits // 32), across), (torch.int32,))
        elif has_zeros:
            zeros = base.scales_of(tensors, f"{name}_zero_point", scales.shape, (torch.int8,))
        base.check_group_order(tensors, f"{name}_g_idx", columns, block[1])
        scheme = Scheme(format, block, scales.dtype, has_zeros)

        def codes() -> Codes:
            """Packed integers have had half their range added, and the others are signed."""
            points = zeros
            if points is not None and points.dtype == torch.int8:
                points = points.view(torch.uint8) + (1 << bits - 1)
            elif points is not None:
                points = base.bytes_of(points.mT)
                points = (split_nibbles(points) if bits == 4 else points)[..., :down].mT
            return Codes(
                scheme, columns, base.bytes_of(data) if is_packed else data.view(torch.uint8) ^ 128, scales, points
            )

        return Matrix(codes, tuple(map(range, shape)), scheme)

    def _choose(self, tensors: StoredTensors, name: str, shape: Sequence[int]) -> _Recipe:
        """The groups name their targets by transformers' modules, so a layer's is told by its tensors instead."""
        if tensors.has(f"{name}_packed"):
            num_words = tensors.unchecked(f"{name}_packed").shape[-1:]
            formats = [each for each in ("int4", "int8") if num_words == (-(-shape[-1] * BITS[each] // 32),)]
        else:
            formats = ["int8" if tensors.unchecked(name).dtype == torch.int8 else "fp8"]
        count = tensors.unchecked(f"{name}_scale").numel()
        fitting = {
            _Recipe(format, (0 if rows >= shape[-2] > 1 else rows, 0 if columns >= shape[-1] else columns), has_zeros)
            for format, (rows, columns), has_zeros in self._recipes
            if format in formats and torch.Size(base.scale_shape(shape, (rows, columns))).numel() == count
        }
        if len(fitting) > 1:
            fitting = {each for each in fitting if each.has_zeros == tensors.has(f"{name}_zero_point")}
        if len(fitting) != 1:
            raise ValueError(
                f"the tensors of {name} fit {'several' if fitting else 'none'} of config.json's config_groups"
            )
        return fitting.pop()


def _recipe(group: Config) -> _Recipe:
    group.require_one_of("format", _LAYOUTS)
    weights = group.section("weights")
    is_float = weights.require_one_of("type", ("int", "float")) == "float"
    bits = weights.require_one_of("num_bits", (8,) if is_float else (8, 4))
    weights.require_one_of("actorder", (False, "weight", "static"))
    if is_float:
        weights.require("symmetric", True)
    strategy = weights.require_one_of("strategy", ("tensor", "channel", "group", "block"), required=True)
    if strategy == "block":
        if not is_float:
            raise ValueError("config.json sets strategy to 'block' for integers, and crossrank reads that only for FP8")
        block = base.stated_block(weights, "block_structure")
    elif strategy == "group":
        block = base.block_of(1, weights.count("group_size"), "group_size")
    else:
        block = int(strategy == "channel"), 0
    return _Recipe("fp8" if is_float else f"int{bits}", block, "symmetric" in weights and not weights.flag("symmetric"))
