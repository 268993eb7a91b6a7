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
from support.checkpoints import random_prompts, tiny_chat_model
from support.disposable import assert_all_end
from support.unusable import KINDS

import crossrank as cr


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


@pytest.mark.fault
@pytest.mark.parametrize("size", [1, 2])
def test_a_stopped_rank_is_a_stall(size):
    with cr.LLM(tiny_chat_model().folder, ranks=size, device="cpu", timeout=5) as llm:
        pids = generation.pids(llm)
        os.kill(pids[-1], signal.SIGSTOP)
        start = time.monotonic()
        with pytest.raises(cr.StallError) as caught:
            llm.generate("hi")
        assert caught.value.ranks == [size - 1] and time.monotonic() - start < 10
    assert_all_end(pids)
