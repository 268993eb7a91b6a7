"""Loading a model for a benchmark, and giving it work."""

from typing import Any

import torch

from crossrank.bench import Options
from crossrank.engine import LLM
from crossrank.engine.setup import Setup
from crossrank.engine.stats import Usage


def load(options: Options, setup: Setup, size: int, parallel: str = "tensor", **limits: Any) -> LLM:
    model, mps = setup.checkpoint, options.mps and size > 1
    weights: dict[str, Any] = {"random_weights": setup.random_weights, "quantize": setup.quantize}
    return LLM(model, size, options.device, None, parallel, mps=mps, **weights, **limits)


def title(setup: Setup) -> str:
    name = setup.checkpoint.hub_name or setup.checkpoint.folder.name
    stored = setup.checkpoint.config.section("quantization_config").text("quant_method", str(setup.dtype))
    return f"{name}, {'random ' * setup.random_weights}{setup.quantize or stored.removeprefix('torch.')} weights"


def random_prompts(setup: Setup, count: int, length: int) -> list[list[int]]:
    generator = torch.Generator().manual_seed(length)
    return torch.randint(setup.checkpoint.config.count("vocab_size"), (count, length), generator=generator).tolist()


def timed(llm: LLM, prompts: list[list[int]], num_steps: int) -> Usage:
    """A prefill, and this many decode steps."""
    llm.generate(prompts, 1 + num_steps, ignore_eos=True)
    return llm.internals.usage
