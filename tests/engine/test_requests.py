"""Requests with settings of their own, which join and leave as they like."""

import asyncio
import gc
import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import generation
from support.backends import on_real_devices, only_numba
from support.checkpoints import random_prompts, tiny_chat_model
from support.disposable import assert_all_end

import crossrank as cr
from crossrank import SamplingParams as Params
from crossrank.engine.exchange import exchange, exchange_on_host

ENDLESS = Params(10**6, ignore_eos=True)
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"$ref": "#/$defs/size"}},
    "required": ["name", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"type": "integer", "minimum": 3, "maximum": 40}},
}


@pytest.fixture(scope="module")
def model():
    return tiny_chat_model(16384)


@pytest.fixture(scope="module")
def llm(model):
    with cr.LLM(model.folder, ranks=2, device="cpu", max_batch=4) as llm:
        yield llm
        assert generation.stats(llm).num_used_pages == 0


def test_each_prompt_gets_what_its_params_give_it_alone(model, llm):
    params = [Params(3), Params(9, 2.0, seed=1), Params(7, 1.5, 20, 0.9, 0.01, 2), Params(5, logit_bias={7: 100})]
    prompts = random_prompts(5, 5, 70, 1)
    outputs = llm.generate(prompts, params=params)
    assert outputs == [llm.submit(*each).result() for each in zip(prompts, params, strict=True)]
    assert outputs == list(llm.stream(prompts[::-1], params=iter(params[::-1])))[::-1]
    assert (outputs[0].token_ids, outputs[3].token_ids) == (model.greedy(prompts[0], 3), [7] * 5)
    first, second = llm.generate([[1], [1]], params=Params(20, 3.0))
    assert first != second


def penalised(group, folder, prompt, params):
    with cr.LLM(folder, group=group) as llm:
        generation.run_ahead(llm)
        return llm.generate([prompt, [1]], params=[params, Params(3)])[0].token_ids


@on_real_devices
def test_penalties_follow_their_definitions(model, ranks):
    params = Params(24, presence_penalty=0.1, frequency_penalty=-0.3, repetition_penalty=1.3, logit_bias={3: 1, 9: -2})
    (prompt,), tokens = random_prompts(80), []
    for _ in range(24):
        logits, seen = model.logits(prompt + tokens)[-1].clone(), [*{*prompt, *tokens}]
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / 1.3, logits[seen] * 1.3)
        counts = torch.tensor(tokens, dtype=torch.long).bincount(minlength=257)
        logits += 0.3 * counts - 0.1 * (counts > 0)
        logits[[3, 9]] += torch.tensor([1, -2])
        tokens.append(int(logits.argmax()))
    assert ranks(2, penalised, model.folder, prompt, params) == [tokens] * 2
    assert tokens != model.greedy(prompt, 24)


def test_stop_strings_and_tokens(model, llm):
    letters = {"temperature": 1.0, "seed": 0, "logit_bias": dict.fromkeys(model.tokenizer.encode("abcdef"), 100)}
    whole = llm.submit([1], Params(40, **letters)).result()
    stop = whole.text[20:24]
    place = whole.text.index(stop)
    handle = llm.submit([1], Params(10**6, stop=["never", stop, whole.text[3:6] + "!"], **letters))
    assert "".join(handle) == handle.result().text == whole.text[:place]
    assert (handle.result().token_ids, handle.result().finish_reason) == (whole.token_ids[: place + 4], "stop")
    assert "".join(llm.submit([1], Params(40, stop=whole.text[-2:] + "!", **letters))) == whole.text
    (output,) = llm.generate([[1]], params=Params(40, stop_token_ids=[whole.token_ids[5]], **letters))
    assert (output.text, output.finish_reason) == (whole.text[: whole.text.index(whole.text[5])], "stop")


def test_pieces_add_up_for_any_reader(llm):
    handle = llm.submit([1], Params(200, 5.0, seed=0, ignore_eos=True, logprobs=1))

    async def read():
        return [piece async for piece in handle], await handle

    with ThreadPoolExecutor(1) as threads:
        plain = threads.submit(list, handle)
        pieces, output = asyncio.run(read())
    for each in pieces, plain.result(), list(handle):
        assert "".join(each) == output.text
        assert [token for piece in each for token in piece.token_ids] == output.token_ids
        assert [entry for piece in each for entry in piece.logprobs] == output.logprobs
    assert len(pieces) > 1 and handle.done() and not handle.cancel()


def test_a_cancelled_request_ends_and_frees_its_pages(model, llm):
    handles = [llm.submit([5], ENDLESS) for _ in range(6)]
    next(iter(handles[0]))
    with pytest.raises(TimeoutError):
        handles[0].result(0.01)
    assert generation.stats(llm).num_used_pages >= 4
    threading.Timer(0.05, lambda: [handle.cancel() for handle in reversed(handles)]).start()
    outputs = [handle.result() for handle in handles]
    assert {output.finish_reason for output in outputs} == {"cancelled"} and outputs[5].token_ids == []
    assert outputs[0].token_ids[:4] == model.greedy([5], 4)
    assert generation.stats(llm)[1:4] == (0, 0, 0)


def test_a_call_that_fails_takes_only_its_own_requests_along(model, llm):
    other = llm.submit([5], ENDLESS)
    with pytest.raises(ZeroDivisionError):
        llm.generate(["a", "b"], params=ENDLESS, on_text=lambda *_: 1 / 0)
    with pytest.raises(ValueError, match="logit_bias's token 257 is outside"):
        llm.submit([5], Params(logit_bias={257: 1}))
    assert generation.stats(llm).num_running == 1 and other.cancel()
    assert llm.generate([[5]], 2)[0].token_ids == model.greedy([5], 2)


@pytest.mark.parametrize(
    "fields",
    [
        *({"temperature": value} for value in (-1, float("inf"), "1", 10**400)),
        *({name: -2} for name in ("max_new_tokens", "top_k", "top_p", "min_p", "logprobs", "repetition_penalty")),
        *({"stop": value} for value in ("", [1], ["a"] * 65, 3)),
        *({"logit_bias": value} for value in ({"1": 1}, {1: 101}, [1])),
        *({"json_schema": value} for value in ("{}", {"a": object()}, {"title": "a" * 70_000})),
        *(
            {"seed": 1 << 20_000},
            {"prompt_logprobs": 21},
            {"logprobs": True},
            {"stop_token_ids": 3},
            {"ignore_eos": "no"},
        ),
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_bad_params_are_named(fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields)).removeprefix("json_")):
        Params(**fields)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"params": [Params()]}, "prompt 1: params has no entry"),
        ({"params": [Params()] * 3}, "more entries"),
        ({"params": Params(), "temperature": 1.0}, "belong inside it"),
        ({"params": {"max_new_tokens": 3}}, "must be a SamplingParams"),
        ({"tools": [{"type": "function"}]}, "no place for tools"),
        ({"chat_template_kwargs": {"a": 1}, "raw": True}, "doesn't use"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "can't set 'chat_template'"),
    ],
)
def test_nothing_is_dropped_in_silence(llm, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate(["a", "b"], **options)


def test_a_variable_that_the_template_doesnt_use_is_warned_of(llm):
    with pytest.warns(UserWarning, match="doesn't use 'enable_thinking'"):
        llm.generate("a", 1, chat_template_kwargs={"enable_thinking": False})


def agree_as_on_a_gpu(group):
    on_gpu = SimpleNamespace(size=group.size, device=torch.device("cuda"), internals=group.internals)
    return [exchange_on_host(on_gpu, n + group.rank) for n in range(3)] + [exchange(group, 7)]


@only_numba
def test_ranks_agree_on_the_news_without_their_device(ranks):
    assert ranks(2, agree_as_on_a_gpu) == [[[0, 1], [1, 2], [2, 3], [7, 7]]] * 2


def constrained(group, folder, parallel):
    with cr.LLM(folder, group=group, parallel=parallel) as llm:
        generation.run_ahead(llm)
        with pytest.raises(ValueError, match="the schema can't be used"):
            llm.submit("a", Params(json_schema={"type": "nonsense"}))
        params = [Params(4), *(Params(99, 1.0, seed=seed, json_schema=SCHEMA) for seed in range(5))]
        return llm.generate(["a"] * 6, params=params)


@on_real_devices
@pytest.mark.parametrize("parallel", ["tensor", "data"])
def test_output_follows_a_schema(model, ranks, parallel):
    pytest.importorskip("llguidance")
    (free, *outputs), others = ranks(2, constrained, model.folder, parallel)
    assert [free, *outputs] == others and len({output.text for output in outputs}) == 5
    assert free.token_ids == model.greedy(model.tokenizer.encode("<user>a<assistant>"), 4)
    for output in outputs:
        value = json.loads(output.text)
        assert [*value] == ["name", "size"] and len(value["name"]) <= 5 and 3 <= value["size"] <= 40
        assert output.finish_reason == "stop"


def handles_in_a_group(group, folder):
    async def read(handle):
        return "".join([piece async for piece in handle])

    with cr.LLM(folder, group=group) as llm:
        endless, short = llm.submit([5], ENDLESS), llm.submit([6], Params(4))
        assert asyncio.run(read(short)) == short.result().text and endless.cancel()
        followed = llm.generate([[6]], 4, on_text=(lambda *_: None) if group.rank == 0 else None)
        return endless.result().token_ids, followed == [short.result()], generation.stats(llm).num_used_pages


@only_numba
def test_in_a_group_whoever_waits_steps(model, ranks):
    assert ranks(2, handles_in_a_group, model.folder) == [(model.greedy([5], 4), True, 0)] * 2


@pytest.mark.fault
def test_a_dead_rank_fails_every_request(model):
    with cr.LLM(model.folder, ranks=2, device="cpu", max_batch=1) as llm:
        pids, handles = generation.pids(llm), [llm.submit([5], ENDLESS) for _ in range(2)]
        os.kill(pids[1], signal.SIGKILL)
        for call in handles[0].result, lambda: list(handles[1]), lambda: llm.submit([5]):
            with pytest.raises(cr.PeerLostError, match="rank 1"):
                call()
    assert_all_end(pids)


@pytest.mark.slow
@pytest.mark.parametrize("streams", [False, True])
def test_ranks_last_as_long_as_a_handle_or_a_stream_and_no_longer(model, streams):
    llm = cr.LLM(model.folder, ranks=1, device="cpu")
    pids, started = generation.pids(llm), llm.stream([[5]], max_new_tokens=3) if streams else llm.submit([5], Params(3))
    del llm
    assert (next(started) if streams else started.result()).token_ids == model.greedy([5], 3)
    del started
    gc.collect()
    assert_all_end(pids)


@pytest.mark.slow
def test_closing_doesnt_wait_for_a_long_step(model):
    with ThreadPoolExecutor(1) as threads, cr.LLM(model.folder, ranks=1, device="cpu") as llm:
        handle, pids = llm.submit([5], ENDLESS), generation.pids(llm)
        sleeping, start = threads.submit(generation.in_ranks, llm, lambda *_: time.sleep(60)), time.monotonic()
        time.sleep(0.2)
    with pytest.raises(ValueError, match="has been closed"):
        handle.result()
    assert time.monotonic() - start < 10 and sleeping.exception()
    assert_all_end(pids)
