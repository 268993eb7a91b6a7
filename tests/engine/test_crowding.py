"""Random arrivals, cancellations and preemptions in a small cache change nobody's tokens."""

import random

import pytest
from support import generation
from support.backends import on_real_devices
from support.checkpoints import long_model

import crossrank as cr


def crowd(group, folder, parallel, prefix_cache, runs_ahead):
    rng, settings = random.Random(0), {"group": group, "parallel": parallel, "max_batch": 4, "prefill_chunk": 64}
    stems = [rng.choices(range(131), k=130) for _ in range(2)]
    requests = [
        (
            rng.choice(stems)[: rng.choice([0, 50, 64, 120])] + rng.choices(range(131), k=rng.randint(1, 12)),
            cr.SamplingParams(
                rng.randint(1, 40), rng.choice([0, 1]), seed=n, stop_token_ids=[7, 8, 9, 10], presence_penalty=n % 2
            ),
        )
        for n in range(24)
    ]
    with cr.LLM(folder, **settings, cache_tokens=256, prefix_cache=prefix_cache) as llm:
        if runs_ahead:
            generation.run_ahead(llm)
        handles = []
        for request in requests:
            handles.append(llm.submit(*request))
            for _ in range(rng.choice([0, 0, 1, 6])):
                generation.step(llm)
            if rng.random() < 0.3:
                rng.choice(handles[-4:]).cancel()
        outputs, stats = [handle.result() for handle in handles], generation.stats(llm)
    with cr.LLM(folder, **settings) as llm:
        return outputs, [llm.submit(*request).result() for request in requests], stats


@on_real_devices
@pytest.mark.parametrize(
    ("family", "size", "parallel", "prefix_cache", "runs_ahead"),
    [
        ("qwen3_5_moe", 2, "data", True, True),
        ("qwen3_5_moe", 1, "tensor", True, False),
        ("granitemoe", 2, "tensor", True, True),
        pytest.param("granitemoe", 2, "data", False, False, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", 2, "tensor", False, True, marks=pytest.mark.slow),
    ],
)
def test_each_request_gets_the_tokens_that_it_gets_alone(ranks, family, size, parallel, prefix_cache, runs_ahead):
    outputs, alone, stats = ranks(size, crowd, long_model(family).folder, parallel, prefix_cache, runs_ahead)[0]
    for output, expected in zip(outputs, alone, strict=True):
        if output.finish_reason == "cancelled":
            assert output.token_ids == expected.token_ids[: len(output.token_ids)]
        else:
            assert output == expected
    assert {output.finish_reason for output in outputs} == {"stop", "length", "cancelled"}
    assert stats.num_preemptions and (stats.num_running, stats.num_waiting, stats.num_used_pages) == (0, 0, 0)
    assert any(output.num_cached_tokens for output in outputs) == prefix_cache
