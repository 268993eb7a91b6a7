"""Measurements that run in the ranks of an LLM."""

import re
import statistics
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from crossrank.engine import LLM
from crossrank.engine.core import Core
from crossrank.engine.exchange import exchange
from crossrank.engine.params import SamplingParams
from crossrank.engine.request import Job
from crossrank.models.batch import Batch
from crossrank.models.layers.experts import Router, SplitExperts
from crossrank.models.layers.mlp import BesideDense, Mlp
from crossrank.runtime.group import Group


def call(llm: LLM, probe: Any, *args: Any) -> Any:
    return llm.internals.client.ranks.call(probe, *args)


def weight_bytes(group: Group, core: Core) -> int:
    return sum(exchange(group, core.weight_bytes))


def peak_bytes(group: Group, core: Core) -> int:
    """All ranks' most memory in use since the last call: tensors on a GPU, and resident pages on the CPU."""
    if group.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
    else:
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
        Path("/proc/self/clear_refs").write_text("5")
    return sum(exchange(group, peak))


def all_logits(group: Group, core: Core, prompt: list[int]) -> Tensor:
    """After each of the prompt's tokens. It must fit one step."""
    vocabulary, parts = core.runner.model.vocabulary, []

    def keeping(hidden: Tensor, compute: Any = vocabulary.logits) -> Tensor:
        parts.append((logits := compute(hidden)) * vocabulary.logit_scale)
        return logits

    with mock.patch.object(vocabulary, "logits", keeping):
        core.add(-1, Job(prompt, SamplingParams(prompt_logprobs=0), 1))
        while core.busy:
            core.step()
    return torch.cat(parts).cpu()


def chosen_experts(group: Group, core: Core, prompt: list[int]) -> Tensor:
    """[layers, tokens, top-k] for a prompt that fits one step. It is scored, so that the last layer skips nothing."""
    chosen, route = [], Router.__call__

    def noting(router: Router, x: Tensor) -> tuple[Tensor, Tensor]:
        scores, ids = route(router, x)
        chosen.append(ids[:, : router.top_k].cpu())
        return scores, ids

    with mock.patch.object(Router, "__call__", noting):
        core.add(-1, Job(prompt, SamplingParams(prompt_logprobs=0), 1))
        while core.busy:
            core.step()
    return torch.stack(chosen)


def experts_used(group: Group, core: Core, prompts: list[list[int]], steps: int) -> float:
    """How many different experts a layer chooses in a decode step for these prompts, on average."""
    runner, counts = core.runner, []

    def counting(experts: Mlp) -> Mlp:
        if isinstance(experts, BesideDense):
            return replace(experts, routed=counting(experts.routed))
        if not isinstance(experts, SplitExperts):
            return experts

        def run(x: Tensor, batch: Batch) -> Tensor:
            if batch.starts is None:
                counts.append(len(experts.router(x)[1][: len(prompts), : experts.router.top_k].unique()))
            return experts(x, batch)

        return run

    layers = [replace(x, mlp=counting(x.mlp)) for x in runner.model.layers]
    with (
        mock.patch.object(runner, "model", replace(runner.model, layers=layers)),
        mock.patch.object(runner.replayer, "run", lambda key, step: step()),
    ):
        for index, prompt in enumerate(prompts):
            core.add(-1 - index, Job(prompt, SamplingParams(), 1 + steps))
        while core.busy:
            core.step()
    return statistics.mean(counts or [0])
