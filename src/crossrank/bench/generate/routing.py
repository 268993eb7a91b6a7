"""A model's own routing on real text, dispatched under the default placement and under balanced ones."""

import argparse
import ast
import dataclasses
import inspect
import json.decoder
import textwrap
from collections.abc import Iterator

import torch

from crossrank.bench import Options, placement
from crossrank.bench.generate import probes
from crossrank.bench.generate.loads import load, title
from crossrank.bench.generate.quantized import passages
from crossrank.bench.report import Table
from crossrank.engine.core import Core
from crossrank.engine.setup import Setup
from crossrank.launch.pool import launch
from crossrank.models.layers.experts import SplitExperts
from crossrank.models.layers.mlp import routed_part
from crossrank.runtime.group import Group


def balance(options: Options, setup: Setup) -> Iterator[Table]:
    """One rank notes the routing, which is then dispatched on as many ranks as asked for."""
    count, length = (1, 32) if options.quick else (8, min(512, setup.context - 1))
    prose = passages(setup, 2 * count, length)
    texts = {"the same passages": prose[::2], "other passages": prose[1::2]}
    if setup.codec.has_tokenizer:
        texts["source code"] = _source_code(setup, length)[:count]
    with load(options, setup, 1) as llm:
        if not (num_experts := probes.call(llm, _num_experts)):
            raise ValueError("the section `placement` needs a model with experts")
        chosen = {
            name: torch.cat([probes.call(llm, probes.chosen_experts, prompt) for prompt in prompts], 1)
            for name, prompts in texts.items()
        }
    fitted = chosen["the same passages"]
    note = (
        f"The mean over {len(fitted)} layers, each placed by its load on {count} passages of Python's language "
        f"reference, {fitted.shape[1]:,} tokens in all."
    )
    for size in options.ranks or (placement.NUM_RANKS,):
        rows = launch(placement.compare, size, num_experts, fitted, chosen, device=options.device, mps=options.mps)[0]
        heading = f"{title(setup)}: top-{fitted.shape[2]} of {num_experts} experts, {size} ranks"
        yield Table(heading, rows, note, placement.UNIT)


def _source_code(setup: Setup, length: int) -> list[list[int]]:
    """From the middles of modules of the standard library, past their prose."""
    sources = map(inspect.getsource, (argparse, ast, dataclasses, inspect, json.decoder, textwrap))
    return [setup.codec.encode(text[len(text) // 2 :][: 8 * length], raw=True)[:length] for text in sources]


def _num_experts(group: Group, core: Core) -> int:
    mlps = (routed_part(layer.mlp) for layer in core.runner.model.layers)
    return next((mlp.router.num_experts for mlp in mlps if isinstance(mlp, SplitExperts)), 0)
