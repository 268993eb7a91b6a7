"""Generation on ranks that reach each other over the network."""

import os

import pytest
from support import generation
from support.backends import on_real_devices
from support.checkpoints import random_prompts, tiny_model
from support.ranks import fresh_group

import crossrank as cr


def generate_as_two_hosts(world, folder, parallel, prompts, counts):
    os.environ["NCCL_HOSTID"] = host = f"host{world.rank}"  # which also lets NCCL's ranks share a GPU
    with fresh_group(world, env={"CROSSRANK_HOSTID": host}) as group:
        assert group.transport(1 - group.rank) == "NET"
        with cr.LLM(folder, group=group, parallel=parallel, prefill_chunk=40) as llm:
            params = [cr.SamplingParams(count) for count in counts]
            rounds = [[output.token_ids for output in llm.generate(prompts, params=params)] for _ in range(2)]
            return rounds, generation.in_ranks(llm, lambda group, core: core.runner.replayer.num_replays)


@on_real_devices
@pytest.mark.parametrize("parallel", ["tensor", "data"])
def test_tokens_are_transformers_and_steps_are_replayed(ranks, parallel):
    """In data mode the ranks' batches shrink at different times, so one replays a step that the other records."""
    model, prompts, counts = tiny_model("granitemoe"), random_prompts(50, 3, 7, 1, 20), [4, 14, 2, 9, 3]
    expected = [model.greedy(*each) for each in zip(prompts, counts, strict=True)]
    results = ranks(2, generate_as_two_hosts, model.folder, parallel, prompts, counts, env={"FOR_NCCL": "1"})
    assert [rounds for rounds, _ in results] == [[expected] * 2] * 2 and all(replays > 4 for _, replays in results)
