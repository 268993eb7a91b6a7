"""In float32, log-probabilities equal transformers', however the prompt is cut up or reused."""

from unittest import mock

import pytest
import torch
from support import generation
from support.backends import on_real_devices, only_numba, only_triton
from support.checkpoints import long_model, random_prompts

import crossrank as cr
from crossrank import SamplingParams as Params
from crossrank.engine import scoring


def worst_error(model, prompt, output, num_top):
    tokens = prompt + output.token_ids
    expected = model.logits(tokens).log_softmax(-1)
    entries = list(enumerate(output.logprobs, len(prompt)))
    if output.prompt_logprobs is not None:
        assert output.prompt_logprobs[0] is None and len(output.prompt_logprobs) == len(prompt)
        entries += list(enumerate(output.prompt_logprobs))[1:]
    assert len(output.logprobs) == len(output.token_ids)
    errors = [0.0]
    for position, entry in entries:
        row = expected[position - 1]
        assert entry.token_id == tokens[position]
        ours = torch.tensor([entry.logprob, *entry.top.values(), *entry.top.values()])
        theirs = torch.cat([row[[entry.token_id, *entry.top]], row.topk(num_top).values])
        errors.append(float((ours - theirs).abs().max()))
    return float(torch.tensor(errors).max())


def two_turns(group, folder, parallel, prompts, params):
    with cr.LLM(folder, group=group, parallel=parallel, prefill_chunk=48, prefix_cache=True) as llm:
        first = llm.generate(prompts, params=params)
        longer = [prompt + output.token_ids + [1, 2, 3] for prompt, output in zip(prompts, first, strict=True)]
        return first, longer, llm.generate(longer[::-1], params=Params(3, logprobs=2))[::-1]


@on_real_devices
@pytest.mark.parametrize("parallel", ["tensor", "data"])
@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "granitemoe", "qwen3_5_moe"])
def test_in_chunks_and_after_a_cached_prefix(ranks, family, parallel):
    model, prompts = long_model(family), random_prompts(150, 125, 1, 70)
    params = [
        Params(4, logprobs=3, prompt_logprobs=3),
        Params(9, 2.0, 5, seed=0, logprobs=0, prompt_logprobs=0, logit_bias={4: 3}),
        Params(2, logprobs=20, prompt_logprobs=20),
        Params(0, logprobs=1, prompt_logprobs=1),
    ]
    (first, longer, second), (others, *_) = ranks(2, two_turns, model.folder, parallel, prompts, params)
    errors = [worst_error(model, *each, p.logprobs) for *each, p in zip(prompts, first, params, strict=True)]
    errors += [worst_error(model, *each, 2) for each in zip(longer, second, strict=True)]
    print(f"the largest error: {max(errors):.1e}")
    assert all(error < 1e-3 for error in errors) and first == others
    assert [len(output.token_ids) for output in first] == [4, 9, 2, 0]
    assert [output.num_cached_tokens for output in first + second] == [0, 0, 0, 0, 128, 128, 0, 64]


def mixed_steps(group, folder, prompts):
    with cr.LLM(folder, group=group, prefill_chunk=4) as llm:
        return llm.generate(prompts, params=[Params(3, 1.0, seed=0, logprobs=1), Params(1, logprobs=1)])


@pytest.mark.slow
@only_triton
def test_a_decoded_token_beside_a_prompts_chunk_in_triton(ranks):
    model, prompts = long_model("qwen3_5_moe"), random_prompts(1, 6)
    (outputs,) = ranks(1, mixed_steps, model.folder, prompts)
    assert all(worst_error(model, *each, 1) < 1e-3 for each in zip(prompts, outputs, strict=True))


def rows_of_logits(group, folder, prompt):
    with cr.LLM(folder, group=group, prefix_cache=True) as llm, mock.patch.object(scoring, "MOST_LOGITS", 131 * 16):
        vocabulary = generation.in_ranks(llm, lambda group, core: core.runner.model.vocabulary)
        llm.generate([prompt], 1)
        with mock.patch.object(vocabulary, "logits", wraps=vocabulary.logits) as logits:
            (output,) = llm.generate([prompt], params=Params(0, logprobs=0, prompt_logprobs=0))
        return output, max(len(call.args[0]) for call in logits.call_args_list)


@only_numba
def test_a_prompt_is_scored_whole_a_few_rows_at_a_time(ranks):
    model, (prompt,) = long_model("granitemoe"), random_prompts(512)
    output, most_rows = ranks(2, rows_of_logits, model.folder, prompt)[0]
    assert worst_error(model, prompt, output, 0) < 1e-3 and most_rows == 16
