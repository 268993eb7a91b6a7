import itertools
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.backends import only_numba
from support.checkpoints import random_prompts, tiny_chat_model, tiny_model
from support.generation import generate, in_ranks, stats

from crossrank.engine import LLM, Output


@pytest.fixture(scope="module")
def model():
    return tiny_chat_model()


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model.folder, ranks=2, device="cpu", max_batch=4) as llm:
        yield llm


def test_texts_and_messages_go_through_the_chat_template_unless_raw(model, llm):
    ids = model.tokenizer.encode("<user>héllo 世界<assistant>")
    tokens = model.greedy(ids, 6)
    expected = Output(model.tokenizer.decode(tokens), tokens, "length", len(ids))
    assert llm.generate(["héllo 世界", [{"role": "user", "content": "héllo 世界"}], ids], 6) == [expected] * 3
    assert llm.generate("<user>héllo 世界<assistant>", 6, raw=True) == [expected]
    assert llm.generate([]) == []


def test_an_end_token_stops_its_sequence_only(model, llm, monkeypatch):
    prompts = random_prompts(70, 9)
    first, second = (model.greedy(prompt, 8) for prompt in prompts)
    end = next(token for token in first[1:] if token not in second and token != first[0])
    monkeypatch.setattr(llm.internals.client, "eos_ids", frozenset([end]))
    stopped, whole = llm.generate(prompts, 8)
    before = first[: first.index(end)]
    assert stopped == Output(model.tokenizer.decode(before), [*before, end], "stop", 70)
    assert (whole.token_ids, whole.finish_reason) == (second, "length")
    assert llm.generate(prompts, 8, ignore_eos=True)[0].token_ids == first


def test_generation_stops_where_the_context_ends(model, llm):
    prompts = random_prompts(160, 158)
    assert [out.token_ids for out in llm.generate(prompts, 9)] == [
        model.greedy(prompts[0], 1),
        model.greedy(prompts[1], 3),
    ]


def test_streamed_pieces_add_up_to_the_text(llm):
    pieces = [[] for _ in range(6)]
    outputs = llm.generate(
        random_prompts(*range(1, 7)), 60, 5.0, seed=0, on_text=lambda n, text: pieces[n].append(text)
    )
    assert ["".join(texts) for texts in pieces] == [output.text for output in outputs]
    assert max(map(len, pieces)) > 20 and any("\x80" < letter < "\ufffd" for out in outputs for letter in out.text)


def test_a_stream_reads_only_a_little_ahead(model, llm):
    prompts, numbers = random_prompts(3, 1, 7), itertools.count()
    stream = llm.stream((prompts[number % 3] for number in numbers), max_new_tokens=3)
    assert [out.token_ids for out in itertools.islice(stream, 300)] == [model.greedy(p, 3) for p in prompts] * 100
    assert next(numbers) < 320
    assert llm.generate(prompts[:1], 3)[0].token_ids == model.greedy(prompts[0], 3)
    assert next(stream).token_ids == model.greedy(prompts[0], 3)
    stream.close()
    assert stats(llm).num_used_pages == 0


def test_a_stream_yields_all_that_precedes_a_bad_prompt(llm):
    stream = llm.stream([[1], [2], [], [3]], max_new_tokens=2)
    assert [len(next(stream).token_ids) for _ in range(2)] == [2, 2]
    with pytest.raises(ValueError, match="prompt 2: the prompt is empty"):
        next(stream)


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ([[1], [1] * 161], {}, ValueError, "prompt 1: the prompt has 161 tokens, and the context holds 160"),
        ([""], {}, ValueError, "empty"),
        ([[]], {}, ValueError, "empty"),
        ([[1, 257]], {}, ValueError, "token id 257 is outside"),
        ([[-1]], {}, ValueError, "token id -1 is outside"),
        (["\ud800"], {}, ValueError, "isn't valid Unicode"),
        (["a" * (5 << 20)], {}, ValueError, "the limit is 4,194,304"),
        ([[{"role": "user"}]], {}, ValueError, "message 1 needs"),
        ([[1.5]], {}, TypeError, "a prompt is a text"),
        ([b"ab"], {}, TypeError, "a prompt is a text"),
        ([1, 2], {}, TypeError, "inside another list"),
        (["a"], {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        (["a"], {"temperature": float("nan")}, ValueError, "temperature"),
        (["a"], {"top_p": 0}, ValueError, "top_p"),
        (["a"], {"seed": "x"}, TypeError, "seed"),
    ],
)
def test_a_refused_call_leaves_the_model_usable(model, llm, prompts, options, error, message):
    with pytest.raises(error, match=message):
        llm.generate(prompts, **options)
    assert llm.generate([[5]], 2)[0].token_ids == model.greedy([5], 2)


def test_ranks_dont_import_transformers(llm):
    assert not in_ranks(llm, lambda group, core: "transformers" in os.sys.modules)


def test_a_seed_repeats_a_sample_in_any_layout_and_ranks_agree(backend, ranks):
    if backend.interpreted:
        pytest.skip("sampling runs no kernel of ours")
    folder, prompts = tiny_model("qwen3_moe").folder, random_prompts(5, 5, 12)

    def sample(size, seed, **settings):
        options = {"max_new_tokens": 12, "temperature": 1.0, "top_p": 0.95, "seed": seed}
        first, *others = ranks(size, generate, folder, settings, prompts, options)
        assert all(tokens == first for tokens in others)
        return first

    assert sample(2, 7) == sample(2, 7, max_batch=1) == sample(2, 7, parallel="data") == sample(1, 7) != sample(1, 8)
    assert sample(2, None) != sample(2, None)


def refusal_in_rank(group, folder, settings, prompts_by_rank):
    with pytest.raises(ValueError) as caught:
        generate(group, folder, settings, prompts_by_rank[group.rank], {})
    return str(caught.value)


@only_numba
@pytest.mark.parametrize(
    ("settings", "prompts", "message"),
    [
        ({}, [[[1, 2]], [[1, 3]]], "rank 1 and rank 0 were given different"),
        ({}, [["text"]] * 2, "has no tokenizer"),
        ({"cache_tokens": 64}, [[[1] * 65]] * 2, "65 tokens, and the context holds 64"),
        ({"cache_tokens": 1 << 45}, [[[1]]] * 2, "GB for a cache of"),
    ],
)
def test_refusals_reach_every_rank(backend, ranks, settings, prompts, message):
    assert all(
        message in text for text in ranks(2, refusal_in_rank, tiny_model("granitemoe").folder, settings, prompts)
    )


@only_numba
def test_logits_that_arent_finite_are_an_error(backend, ranks, tmp_path):
    tensors = load_file(tiny_model("granitemoe").folder / "model.safetensors")
    tensors["model.norm.weight"][3] = torch.nan
    save_file(tensors, tmp_path / "model.safetensors")
    shutil.copy(tiny_model("granitemoe").folder / "config.json", tmp_path)
    assert "logits aren't finite" in ranks(1, refusal_in_rank, tmp_path, {}, [[[1]]])[0]


def test_a_closed_model_says_so(llm):
    llm.close()
    with pytest.raises(ValueError, match="has been closed"):
        llm.generate([[1]])
