"""With `survive`, a lost rank changes no token."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.backends import on_real_devices
from support.checkpoints import random_prompts, tiny_chat_model, tiny_model
from support.generation import pids
from support.serving import client_of, metrics, served

import crossrank as cr
from crossrank.engine import LLM, SamplingParams

pytestmark = pytest.mark.fault
SURVIVING = {"parallel": "data", "invariant": True, "survive": True, "dtype": "bfloat16"}


def streamed(url, prompts, count, midway=lambda: None):
    """Each prompt's pieces of text. `midway` is called once, when the first stream has had three."""

    def stream(index):
        options = {"max_tokens": count, "temperature": index % 2, "seed": index, "extra_body": {"ignore_eos": True}}
        chunks = client_of(url).completions.create(
            model="tiny", prompt=prompts[index], stream=True, logprobs=0, **options
        )
        tokens = []
        for number, chunk in enumerate(chunks):
            if scores := chunk.choices[0].logprobs:
                tokens += zip(scores.tokens, scores.token_logprobs, strict=True)
            if (index, number) == (0, 2):
                midway()
        return tokens

    with ThreadPoolExecutor(len(prompts)) as threads:
        return list(threads.map(stream, range(len(prompts))))


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")
@pytest.mark.parametrize("victim", [pytest.param(rank, marks=[pytest.mark.slow] * (rank > 0)) for rank in range(3)])
@on_real_devices
def test_streams_go_on_with_the_same_tokens(backend, victim):
    """CROSSRANK_TEST_MODEL names a real model to use instead."""
    model = os.environ.get("CROSSRANK_TEST_MODEL")
    prompts, count = random_prompts(*range(3, 35, 4)), 32 if model else 150
    with LLM(model or tiny_chat_model(512).folder, 3, backend.device, **SURVIVING) as llm, served(llm) as url:
        expected, ranks = streamed(url, prompts, count), pids(llm)
        assert [len(tokens) for tokens in expected] == [count] * 8
        assert streamed(url, prompts, count, lambda: os.kill(ranks[victim], signal.SIGKILL)) == expected
        assert pids(llm) == ranks[:victim] + ranks[victim + 1 :]
        assert metrics(url)["ranks"] == 2 and metrics(url)["healthy"] == 1


@pytest.mark.slow
def test_a_stopped_rank_and_then_an_idle_one_are_lost():
    prompts, params = random_prompts(5, 20), SamplingParams(40, ignore_eos=True, prompt_logprobs=0)
    with LLM(tiny_model("granitemoe").folder, 3, "cpu", timeout=30, **SURVIVING) as llm:
        expected, ranks = llm.generate(prompts, params=params), pids(llm)
        llm.internals.client.ranks.call(lambda group, core: setattr(group.internals.control, "_timeout", 3))
        for victim, number in (1, signal.SIGSTOP), (0, signal.SIGKILL):
            os.kill(ranks[victim], number)
            outputs = llm.generate(prompts, params=params)
            assert [(x.token_ids, x.prompt_logprobs) for x in outputs] == [
                (x.token_ids, x.prompt_logprobs) for x in expected
            ]
        assert pids(llm) == ranks[2:]
        os.kill(ranks[2], signal.SIGKILL)
        with pytest.raises(cr.PeerLostError):
            llm.generate(prompts)


def test_a_model_that_no_longer_divides_says_so():
    with LLM(tiny_model("qwen3_moe").folder, 4, "cpu", survive=True) as llm:
        os.kill(pids(llm)[3], signal.SIGKILL)
        with pytest.raises(cr.RegroupError, match="rank 3 .* can't run on the 3 that are left: .*heads"):
            llm.generate([[1, 2]])
