"""Sequences that are much longer than a layer's window, in a cache that couldn't hold them whole for that layer."""

import functools

import pytest
import torch
from support import generation
from support.backends import on_real_devices
from support.checkpoints import RandomModel, random_prompts

import crossrank as cr


@functools.cache
def windowed_model(family):
    return RandomModel(family, max_position_embeddings=1024, sliding_window=70)


def two_rounds(group, folder, settings, prompts, count):
    with cr.LLM(folder, group=group, max_batch=2, prefill_chunk=100, **settings) as llm:
        generation.run_ahead(llm)
        outputs = [llm.generate(prompts, count, ignore_eos=True) for _ in range(2)]

        def report(group, core):
            pools = [server.cache.window.pages for server in core.scheduler.servers]
            return core.capacity, core.stats(), core.runner.replayer.num_replays, sum(pool.num_used for pool in pools)

        return outputs, generation.in_ranks(llm, report)


def assert_greedy(model, prompts, outputs):
    for prompt, output in zip(prompts, outputs, strict=True):
        with torch.inference_mode():
            assert model.logits(prompt + output.token_ids)[len(prompt) - 1 : -1].argmax(-1).tolist() == output.token_ids


@on_real_devices
@pytest.mark.parametrize("prefix_cache", [False, True])
@pytest.mark.parametrize(("family", "parallel"), [("gpt_oss", "tensor"), ("gpt_oss", "data"), ("mixtral", "tensor")])
def test_passed_pages_are_used_again(ranks, family, parallel, prefix_cache):
    model, prompts = windowed_model(family), random_prompts(900, 50, 700)
    settings = {"parallel": parallel, "prefix_cache": prefix_cache, "cache_tokens": 4096}
    (first, second), (capacity, stats, num_replays, num_held) = ranks(
        2, two_rounds, model.folder, settings, prompts, 80
    )[0]
    assert_greedy(model, prompts * 2, first + second)
    assert capacity.num_window_pages == (20 if prefix_cache else 10) and (stats.num_preemptions, num_held) == (0, 0)
    assert [output.num_cached_tokens for output in second] == ([896, 0, 640] if prefix_cache else [0] * 3)
    assert num_replays > 80


@on_real_devices
@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_preempted_sequence_builds_its_window_again(ranks, prefix_cache):
    model, prompts = windowed_model("gpt_oss"), random_prompts(250, 240)
    settings = {"prefix_cache": prefix_cache, "cache_tokens": 9 * 64}
    (first, second), (_, stats, _, num_held) = ranks(1, two_rounds, model.folder, settings, prompts, 90)[0]
    assert_greedy(model, prompts * 2, first + second)
    assert stats.num_preemptions and not num_held
