"""Data mode moves its experts by itself, and no request notices."""

import functools
import json

import pytest
import torch
from support import generation, published
from support.backends import on_real_devices
from support.checkpoints import RandomModel, random_prompts, tiny_model
from support.ranks import fresh_group

import crossrank as cr
from crossrank.cli import main

MOVING = {"parallel": "data", "rebalance_every": 2}


@functools.cache
def quantized_with_biases():
    sizes = {"hidden_size": 96, "max_position_embeddings": 512, "intermediate_size": 64}
    return published.quantize(RandomModel("gpt_oss", spread=0.5, **sizes), "mxfp4", ())


def run(world, folder, hosts, settings, prompts):
    """The outputs, the placements that the layers have had, and how many steps were replays."""
    with (
        fresh_group(world, env={"CROSSRANK_HOSTID": hosts[world.rank]}) as group,
        cr.LLM(folder, group=group, prefill_chunk=16, **settings) as llm,
    ):
        runner, seen = generation.in_ranks(llm, lambda group, core: core.runner), {}
        forward = runner.forward

        def noting(step):
            seen[tuple(each.directory and each.directory.placement for each in runner.model.dispatched_experts)] = None
            return forward(step)

        runner.forward = noting
        outputs = llm.generate(prompts, params=cr.SamplingParams(12, logprobs=3, ignore_eos=True))
        return outputs, list(seen), runner.replayer.num_replays


@on_real_devices
@pytest.mark.parametrize(
    ("family", "hosts", "spare"), [pytest.param("gpt_oss", "aaa", 2, marks=pytest.mark.slow), ("qwen3_5_moe", "aa", 0)]
)
def test_invariant_logprobs_keep_their_bits(ranks, family, hosts, spare):
    model = quantized_with_biases() if family == "gpt_oss" else tiny_model(family)
    prompts, settings = random_prompts(30, 3, 7, 1), {"parallel": "data", "dtype": "bfloat16", "invariant": True}
    expected = ranks(len(hosts), run, model.folder, hosts, settings, prompts)[0][0]
    settings |= MOVING | {"redundant_experts": spare}
    for outputs, placements, num_replays in ranks(len(hosts), run, model.folder, hosts, settings, prompts):
        assert outputs == expected and len(placements) > 1 and num_replays > 4


@on_real_devices
@pytest.mark.parametrize(
    ("hosts", "spare"),
    [
        ("aa", 1),
        ("aa", 100),
        pytest.param("aab", 2, marks=pytest.mark.slow),
        pytest.param("a", 3, marks=pytest.mark.slow),
    ],
)
def test_tokens_are_transformers(ranks, hosts, spare):
    """With one rank, or room for every expert on every rank, there is nothing to move."""
    model, prompts = tiny_model("granitemoe"), random_prompts(30, 3, 7, 1)
    settings = MOVING | {"redundant_experts": spare}
    for outputs, placements, _ in ranks(len(hosts), run, model.folder, hosts, settings, prompts):
        assert [output.token_ids for output in outputs] == [model.greedy(prompt, 12) for prompt in prompts]
        assert (len(placements) > 1) == (spare < 3)


@pytest.mark.slow
@on_real_devices
def test_a_routers_groups_stay_whole_on_hosts(ranks):
    model, prompts = tiny_model("deepseek_v3"), random_prompts(30, 3, 7, 1)  # 4 groups of 3 experts
    outputs, placements, _ = ranks(4, run, model.folder, "abab", MOVING | {"redundant_experts": 4}, prompts)[0]
    assert [output.token_ids for output in outputs] == [model.greedy(prompt, 12) for prompt in prompts]
    moved = {placement for layers in placements for placement in layers} - set(placements[0])
    assert moved
    for placement in moved:
        first, second = ({e // 3 for rank in host for e in placement.experts(rank)} for host in ((0, 2), (1, 3)))
        assert not first & second


@pytest.mark.slow
def test_the_command_moves_experts_and_logs_it(monkeypatch, capsys, tmp_path):
    model, (prompt,) = tiny_model("granitemoe"), random_prompts(30)
    monkeypatch.setenv("CROSSRANK_DEBUG", "INFO")
    monkeypatch.setenv("CROSSRANK_DEBUG_FILE", str(tmp_path / "log"))
    command = ["generate", str(model.folder), "--prompt-ids", ",".join(map(str, prompt)), "--json", "--ignore-eos"]
    options = "--max-new-tokens 12 --device cpu --ranks 2 --parallel data --rebalance-every 2 --redundant-experts 1"
    assert main(command + options.split()) == 0
    assert json.loads(capsys.readouterr().out)["outputs"][0]["token_ids"] == model.greedy(prompt, 12)
    assert "rebalanced expert layer" in (tmp_path / "log").read_text()


@pytest.mark.parametrize(
    ("family", "settings", "kind", "match"),
    [
        ("granitemoe", {"rebalance_every": 5}, ValueError, "for parallel='data'"),
        ("granitemoe", {"redundant_experts": 1}, ValueError, "for parallel='data'"),
        ("granitemoe", {"parallel": "data", "redundant_experts": 1}, ValueError, "needs rebalance_every"),
        ("granitemoe", MOVING | {"rebalance_every": 0}, ValueError, "rebalance_every must be at least 1"),
        ("granitemoe", MOVING | {"redundant_experts": -1}, ValueError, "redundant_experts must be at least 0"),
        ("granitemoe", MOVING | {"redundant_experts": True}, TypeError, "redundant_experts must be an integer"),
        ("llama", MOVING, ValueError, "this model has none"),
    ],
)
def test_options_that_make_no_sense_are_refused(family, settings, kind, match):
    with pytest.raises(kind, match=match):
        cr.LLM(tiny_model(family).folder, device=torch.device("cpu"), **settings)


@pytest.mark.slow
def test_the_benchmarks_run(capsys):
    common = ["--only", "placement", "--device", "cpu", "--ranks", "2", "--quick"]
    assert main(["bench", "generate", "--model", str(tiny_model("granitemoe").folder), *common]) == 0
    assert main(["bench", "ep", *common]) == 0
    printed = capsys.readouterr().out
    assert "other passages, balanced, 2 redundant" in printed and "top-8, contiguous" in printed
