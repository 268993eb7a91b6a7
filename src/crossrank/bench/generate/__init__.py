"""Whole models: tokens a second beside the peers and the floor, and how the cost grows with the load."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from crossrank.bench import Options
from crossrank.bench.generate import invariant, quantized, routing, shapes
from crossrank.bench.generate.saturated import saturated
from crossrank.bench.generate.scaling import scaling
from crossrank.bench.generate.serving import serving
from crossrank.bench.generate.speed import beside_peers, beside_the_floor
from crossrank.bench.report import Table
from crossrank.engine.setup import Setup
from crossrank.models.loading.checkpoint import Checkpoint

_GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def run(options: Options) -> Iterator[Table]:
    if options.wants("serving", by_default=False):
        with tempfile.TemporaryDirectory() as scratch:
            yield from serving(options, _choose_model(options, Path(scratch), num_copies=2))
    for format in None, "fp8":
        if options.wants(f"saturated-{format or 'plain'}", by_default=False):
            with tempfile.TemporaryDirectory() as scratch:
                setup = _choose_model(options, Path(scratch))
                setup = Setup(setup.checkpoint, 1, random_weights=setup.random_weights, quantize=format)
                yield from saturated(options, setup)
    if options.wants("quantized", by_default=False):
        with tempfile.TemporaryDirectory() as scratch:
            setup = _choose_model(options, Path(scratch))
            if options.device.type == "cpu" and not setup.random_weights:
                yield from quantized.beside_llama_cpp(options, setup, Path(scratch))
            else:
                yield from quantized.beside_plain_weights(options, setup)
    if options.wants("invariant", by_default=False):
        with tempfile.TemporaryDirectory() as scratch:
            if options.device.type == "cuda" and not (options.model or options.quick):
                setup = Setup(
                    shapes.write_config(Path(scratch, "Qwen3-30B-A3B, 24 layers"), shapes.QWEN3_HALF),
                    1,
                    random_weights=True,
                )
            else:
                setup = _choose_model(options, Path(scratch))
            yield from invariant.cost(options, setup)
            if not setup.random_weights:
                yield from invariant.effects(options, setup)
    if options.wants("placement", by_default=False):
        with tempfile.TemporaryDirectory() as scratch:
            is_chosen = options.model or options.quick  # random weights say nothing of real routing
            yield from routing.balance(
                options, _choose_model(options, Path(scratch)) if is_chosen else Setup(_GRANITE, 1)
            )
    if options.wants("gpt-oss", by_default=False):
        with tempfile.TemporaryDirectory() as scratch:
            folder = shapes.write_config(Path(scratch, "gpt-oss-120b"), shapes.GPT_OSS_120B)
            yield from beside_the_floor(options, Setup(folder, 1, random_weights=True))
    if not (options.wants("speed") or options.wants("scaling")):
        return
    with tempfile.TemporaryDirectory() as scratch:
        setup = _choose_model(options, Path(scratch))
        if options.wants("speed"):
            if options.device.type == "cpu" and not setup.random_weights:
                yield from beside_peers(options, setup, Path(scratch))
            else:
                yield from beside_the_floor(options, setup)
        if options.wants("scaling"):
            yield scaling(options, setup)


def _choose_model(options: Options, scratch: Path, num_copies: int = 1) -> Setup:
    """Granite on the CPU. On a GPU, Qwen3.5-35B-A3B's shapes, with as many of its layers as fit."""
    if options.model:
        setup = Setup(Checkpoint.open(options.model, options.revision), 1)
        setup.random_weights = not (setup.checkpoint.hub_name or any(setup.checkpoint.folder.glob("*.safetensors")))
        return setup
    if options.quick:
        return Setup(shapes.write_config(scratch / "small hybrid", shapes.SMALL), 1, random_weights=True)
    if options.device.type == "cpu":
        return Setup(_GRANITE, 1)
    gigabytes = torch.cuda.get_device_properties(options.device).total_memory / 1e9
    num_layers = max(4, min(40, int((gigabytes / num_copies - 8) / 7.5) * 4))
    folder = scratch / f"Qwen3.5-35B-A3B, {num_layers} layers"
    return Setup(
        shapes.write_config(folder, shapes.QWEN3_5 | {"num_hidden_layers": num_layers}), 1, random_weights=True
    )
