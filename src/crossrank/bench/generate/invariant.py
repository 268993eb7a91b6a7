"""What `invariant=True` costs, and with a real model what it changes."""

import contextlib
import statistics
from collections.abc import Iterator

import torch

from crossrank.bench import Options
from crossrank.bench.generate import probes, quantized
from crossrank.bench.generate.loads import load, random_prompts, timed, title
from crossrank.bench.generate.peers import Transformers
from crossrank.bench.report import Row, Table
from crossrank.engine import LLM, SamplingParams
from crossrank.engine.setup import Setup


def cost(options: Options, setup: Setup) -> Iterator[Table]:
    """Both modes are loaded at once, and take turns."""
    on_gpu = options.device.type == "cuda"
    context, length = (8, 32) if options.quick else (128, 8192) if on_gpu else (16, 512)
    num_steps, num_samples = (2, 1) if options.quick else (32, 3) if on_gpu else (8, 5)
    cases = {f"decode step, batch {count}": (count, context, num_steps) for count in (1, 64)}
    cases[f"prefill of {length}"] = 1, length, 0
    rows = []
    for size in options.ranks or (1,):
        with contextlib.ExitStack() as stack:
            modes = [
                stack.enter_context(load(options, setup, size, invariant=each, max_batch=64, cache_tokens=64 * 256))
                for each in (True, False)
            ]
            for case, (count, prompt_length, steps) in cases.items():
                prompts = random_prompts(setup, count, prompt_length)
                usages = [[timed(llm, prompts, steps) for llm in modes] for _ in range(1 + num_samples)][1:]
                ours, default = (
                    statistics.median(
                        usage.decode_seconds / steps if steps else usage.prefill_seconds for usage in each
                    )
                    for each in zip(*usages, strict=True)
                )
                name = f"{case}, {size} rank{'s' * (size > 1)}"
                rows.append(Row(name, ours * 1e6, {"default": default * 1e6}, note=f"{ours / default - 1:+.0%}"))
    yield Table(f"Invariant mode: {title(setup)}", rows)


def effects(options: Options, setup: Setup) -> Iterator[Table]:
    """How many outputs change with the layout, and each mode's error against float32."""
    count, num_tokens, length = (2, 4, 16) if options.quick else (12, 64, min(256, setup.context - 64))
    passages = quantized.passages(setup, count, length)
    prompts = [passage[: length // 16 * (1 + index % 4)] for index, passage in enumerate(passages)]
    reference = Transformers(Setup(setup.checkpoint, 1, dtype=torch.float32))
    expected = [reference.all_logits(passage)[:-1] for passage in passages]
    del reference
    layouts: dict[str, tuple[int, str, dict[str, int]]] = {
        "2 ranks": (2, "tensor", {}),
        "data mode": (2, "data", {}),
        "a chunk of 37": (1, "tensor", {"prefill_chunk": 37}),
        "alone": (1, "tensor", {"max_batch": 1}),
    }
    params = SamplingParams(num_tokens, ignore_eos=True, logprobs=0)
    changes, errors = dict[str, list[int]](), []
    for invariant in True, False:
        with load(options, setup, 1, invariant=invariant) as llm:
            outputs = llm.generate(prompts, params=params)
            whole = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
            scores = llm.generate(whole, params=SamplingParams(0, prompt_logprobs=0))
            errors.append(_errors(llm, passages, expected))
        rescored = [
            (score.prompt_logprobs or [])[-num_tokens:] != output.logprobs
            for score, output in zip(scores, outputs, strict=True)
        ]
        changes.setdefault("log-probabilities, when scored", []).append(sum(rescored))
        for name, (size, parallel, limits) in layouts.items():
            with load(options, setup, size, parallel, invariant=invariant, **limits) as llm:
                pairs = zip(llm.generate(prompts, params=params), outputs, strict=True)
            changes.setdefault(name, []).append(sum(first.token_ids != second.token_ids for first, second in pairs))
    if any(ours for ours, _ in changes.values()):
        raise ValueError(f"outputs changed in invariant mode (and by default): {changes}")
    note = "; ".join(f"{name}: {default}" for name, (_, default) in changes.items())
    note = f"None of {count} outputs of {num_tokens} tokens changed in invariant mode. By default, {note}."
    ours, default = errors
    spread = f"difference {(ours - default).mean():+.3f} ± {(ours - default).std() / count**0.5:.3f}"
    row = Row(f"mean of {count} passages", float(ours.mean()), {"default": float(default.mean())}, note=spread)
    yield Table("Error of the logits against float32", [row], note, "%")


def _errors(llm: LLM, passages: list[list[int]], expected: list[torch.Tensor]) -> torch.Tensor:
    """Of each passage, in percent."""
    errors = [
        (probes.call(llm, probes.all_logits, passage)[: len(exact)] - exact).norm(dim=1) / exact.norm(dim=1)
        for passage, exact in zip(passages, expected, strict=True)
    ]
    return 100 * torch.stack(errors).mean(1)
