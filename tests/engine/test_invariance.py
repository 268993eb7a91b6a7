"""With `invariant=True` nothing but a request's own tokens decides the bits of its logits."""

import contextlib
import functools
import random

import pytest
import torch
from support import generation, published
from support.backends import CPU, TRITON, on_real_devices
from support.checkpoints import RandomModel
from support.ranks import fresh_group

import crossrank as cr

# With the numbers of ranks that divide their heads.
FAMILIES = {
    "deepseek_v3": (2, 3),
    "gpt_oss": (2, 3),
    "granitemoe": (2, 4),
    "llama": (2, 3),
    "mixtral": (2, 3),
    "qwen3": (2, 3),
    "qwen3_moe": (2, 4),
    "qwen3_5_moe": (2, 4),
}
QUANTIZED = [("gpt_oss", "mxfp4"), ("deepseek_v3", "fp8"), ("qwen3_moe", "awq"), ("llama", "ct-int8-zeros")]


@functools.cache
def checkpoint(family, layout):
    sizes = {"hidden_size": 96, "max_position_embeddings": 512} | ({"intermediate_size": 64} if layout else {})
    model = RandomModel(family, spread=0.5, **sizes)
    return published.quantize(model, layout, ("eh_proj",)) if layout else model


def run(group, folder, requests, scored, settings, hosts, num_threads, replays):
    """The logits that this rank saw by (seed, position), the outputs by seed, and the engine's counts."""
    logits = {}
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(num_threads)
        if len(set(hosts)) > 1:
            group = stack.enter_context(fresh_group(group, env={"CROSSRANK_HOSTID": hosts[group.rank]}))
        llm = stack.enter_context(cr.LLM(folder, group=group, dtype="bfloat16", invariant=True, **settings))
        runner = generation.in_ranks(llm, lambda group, core: core.runner)
        compute, server = runner.forward, group.rank // runner.model.shard.num_parts

        def keep_logits(step):
            forward = compute(step)
            for chunk, row in zip([c for c in step.shares[server].chunks if c.samples], forward.logits, strict=True):
                if (seed := chunk.request.job.params.seed) is not None:
                    logits[seed, chunk.stop] = row.cpu().clone()
            return forward

        runner.forward = keep_logits
        if not replays:
            runner.replayer.run = lambda key, step: step()
        handles = {}
        for number, (prompt, params) in enumerate(requests):
            handles[params.seed] = llm.submit(prompt, params)
            for _ in range(number % 3):
                generation.step(llm)
        outputs = {seed: handle.result() for seed, handle in handles.items()}
        scores = llm.generate(scored, params=cr.SamplingParams(0, prompt_logprobs=2)) if scored else []
        return logits, outputs, scores, generation.stats(llm).num_preemptions


def draw_requests(rng, small):
    stem = rng.choices(range(131), k=2 if small else 300)
    lengths = (2, 0) if small else (300, 120, 126, 0, 70, 62, 124)
    return [
        (
            stem[:length] + rng.choices(range(131), k=rng.randint(1, 3)),
            cr.SamplingParams(2 if small else 9, rng.choice([0, 1]), seed=seed, logprobs=2, ignore_eos=True),
        )
        for seed, length in enumerate(lengths)
    ]


@pytest.mark.parametrize(
    ("backend", "family", "layout"),
    [
        pytest.param(
            backend, family, layout, id=f"{backend.name}-{family}-{layout or 'plain'}",
            marks=[pytest.mark.slow] * (backend.interpreted or family in ("llama", "mixtral", "qwen3", "qwen3_moe")),
        )
        for backend in (CPU, TRITON)
        for family, layout in [*((family, None) for family in FAMILIES), *QUANTIZED]
        if not backend.interpreted or family in ("gpt_oss", "qwen3_5_moe") and not layout
    ],
    indirect=["backend"],
)  # fmt: skip
def test_nothing_else_changes_a_requests_logits(backend, ranks, family, layout):
    rng, folder, small = random.Random(f"{family} {layout}"), checkpoint(family, layout).folder, backend.interpreted
    requests = draw_requests(rng, small)
    [(expected, outputs, _, _)] = ranks(1, run, folder, requests, [], {"max_batch": 1}, "a", 1, False)
    assert len(expected) == sum(params.max_new_tokens for _, params in requests)
    scored = [prompt + outputs[params.seed].token_ids for prompt, params in requests[:2]]

    layouts = [("tensor", rng.choice(FAMILIES[family])), ("data", rng.choice([2, 3])), ("tensor", 1)]
    for parallel, size in layouts[: 2 if small else 3]:
        settings = {
            "parallel": parallel,
            "max_batch": rng.randint(3, 7),
            "prefill_chunk": 2 if small else rng.choice([13, 37, 64, 200]),
            "prefix_cache": rng.random() < 0.5,
            "cache_tokens": 320 if size == 1 else rng.choice([320, 2048]),
        }
        hosts = rng.choices("ab", k=size) if not small else "a" * size
        options = settings, hosts, rng.randint(1, 3), size == 1 or rng.random() < 0.5
        for logits, theirs, scores, _ in ranks(
            size, run, folder, rng.sample(requests, len(requests)), scored, *options
        ):
            changed = [key for key, row in logits.items() if not torch.equal(row, expected[key])]
            assert not changed and theirs == outputs, (size, options)
            for seed, score in enumerate(scores):
                assert score.prompt_logprobs[-len(outputs[seed].logprobs) :] == outputs[seed].logprobs


@on_real_devices
def test_a_preemption_and_a_cached_prefix_change_nothing(backend, ranks):
    rng, folder = random.Random(0), checkpoint("qwen3_5_moe", None).folder
    stem = rng.choices(range(131), k=120)
    requests = [(stem + [n], cr.SamplingParams(20, 1.0, seed=n, ignore_eos=True)) for n in range(4)]
    [(expected, outputs, _, _)] = ranks(1, run, folder, requests, [], {"max_batch": 1}, "a", 1, False)
    settings = {"cache_tokens": 256, "prefix_cache": True}
    [(logits, crowded, _, num_preemptions)] = ranks(1, run, folder, requests, [], settings, "a", 1, True)
    assert num_preemptions and any(output.num_cached_tokens for output in crowded.values())
    assert crowded == outputs and all(torch.equal(logits[key], row) for key, row in expected.items())


@on_real_devices
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_it_is_still_the_model(backend, ranks, family):
    model, prompts = checkpoint(family, None), [[5, 9] * 20, [7]]
    for parallel in "tensor", "data":
        settings = {"invariant": True, "parallel": parallel, "prefill_chunk": 16}
        tokens = ranks(2, generation.generate, model.folder, settings, prompts, {"max_new_tokens": 5})[0]
        assert tokens == [model.greedy(prompt, 5) for prompt in prompts]
