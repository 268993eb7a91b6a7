"""Threads, odd prompts and stopped ranks around an LLM."""

import itertools
import os
import signal
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import generation
from support.backends import only_numba
from support.checkpoints import random_prompts, tiny_chat_model
from support.disposable import assert_all_end
from support.unusable import KINDS

import crossrank as cr

LONG_MESSAGE = [[256] * 150 for _ in range(1024)]  # more than a socket holds


@pytest.fixture(scope="module")
def llm():
    with cr.LLM(tiny_chat_model().folder, ranks=2, device="cpu") as llm:
        yield llm


def test_four_threads_get_their_own_results(llm):
    prompts = random_prompts(*range(3, 15))
    with ThreadPoolExecutor(4) as threads:
        outputs = list(threads.map(lambda prompt: llm.generate([prompt], 5, ignore_eos=True)[0].token_ids, prompts))
    assert outputs == [tiny_chat_model().greedy(prompt, 5) for prompt in prompts]


def test_one_message_is_no_list_of_prompts(llm):
    for call in llm.generate, lambda prompts: list(llm.stream(prompts)):
        with pytest.raises(TypeError, match=r"\[\[message\]\]"):
            call({"role": "user", "content": "hi"})


@pytest.mark.parametrize(
    "make",
    [lambda: range(50_000_000), lambda: range(10**30), itertools.count, lambda: torch.ones(1).long().expand(10**9)],
)
def test_a_huge_prompt_is_refused_without_being_read(llm, make):
    tracemalloc.start()
    with pytest.raises(ValueError, match="context"):
        llm.generate([make()])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_unusable_tensors_as_prompts(llm):
    for kind in KINDS.keys() - {"a list"}:
        for prompts in [KINDS[kind](torch.ones(3).long())], KINDS[kind](torch.ones(2, 3).long()):
            with pytest.raises((TypeError, ValueError)):
                llm.generate(prompts)


def test_a_long_message_reaches_three_idle_ranks():
    model = tiny_chat_model()
    with cr.LLM(model.folder, ranks=3, device="cpu", parallel="data", timeout=20, prefix_cache=True) as llm:
        client, params = llm.internals.client, cr.SamplingParams(1)
        first, *others = client.submit([client.make_job(prompt, params) for prompt in LONG_MESSAGE], live=False)
        assert first.result().token_ids == model.greedy(LONG_MESSAGE[0], 1)


def disagree_once(group, folder):
    with cr.LLM(folder, group=group) as llm:
        endless = llm.submit([1], cr.SamplingParams(150, ignore_eos=True))
        next(iter(endless)), endless.cancel()
        with pytest.raises(ValueError, match="different models, prompts or settings"):
            llm.generate([[1, 2]] * (1 + group.rank), 2)
        llm.submit([3]).cancel()
        return llm.generate([[1, 2]], 2)[0].token_ids, generation.stats(llm).num_running


@only_numba
def test_ranks_of_a_group_go_on_after_a_refusal(ranks):
    assert ranks(2, disagree_once, tiny_chat_model().folder) == [(tiny_chat_model().greedy([1, 2], 2), 0)] * 2


@pytest.mark.fault
@pytest.mark.parametrize(("size", "prompts"), [(1, "hi"), (2, "hi"), (2, LONG_MESSAGE)], ids=["1", "2", "2-long"])
def test_a_stopped_rank_is_a_stall(size, prompts):
    with cr.LLM(tiny_chat_model().folder, ranks=size, device="cpu", timeout=5, max_batch=1024) as llm:
        pids = generation.pids(llm)
        os.kill(pids[-1], signal.SIGSTOP)
        start = time.monotonic()
        with pytest.raises(cr.StallError) as caught:
            llm.generate(prompts)
        assert caught.value.ranks == [size - 1] and time.monotonic() - start < 10
    assert_all_end(pids)
