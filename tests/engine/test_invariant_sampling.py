"""Given equal logits, a request's scores and seeded samples don't depend on the rest of the batch."""

from types import SimpleNamespace

import pytest
import torch
from support.backends import on_real_devices
from support.sequences import Maker, assert_same

from crossrank.engine import SamplingParams, scoring
from crossrank.engine.request import Chunk, Job, Request
from crossrank.engine.sampler import Sampler


def generated_scores(logits, tokens, logit_scale, width):
    requests = [Request(n, Job([0], SamplingParams(logprobs=width), 1)) for n in range(len(logits))]
    return scoring.table(scoring.of_rows(logits, requests, logit_scale)[1], tokens, width)


def prompt_scores(logits, tokens, logit_scale, width):
    request = Request(0, Job([0, *tokens.tolist()], SamplingParams(prompt_logprobs=width), 0))
    chunk = Chunk(request, 0, len(tokens), 0, [], False, False, range(len(tokens)), [])
    vocabulary = SimpleNamespace(size=logits.shape[1], logit_scale=logit_scale, logits=lambda rows: rows)
    return torch.cat(scoring.score_prompts(vocabulary, logits, [chunk], width))


@on_real_devices
@pytest.mark.parametrize(("size", "logit_scale"), [(131, 1.0), (49155, 1 / 6), (49155, 1.0), (151936, 1.0)])
def test_a_prompt_is_scored_as_it_was_generated(backend, size, logit_scale):
    make, count = Maker(backend.device), 1031 if backend.device == "cuda" else 9
    logits, tokens = (4 * make.normal(count, size + 5))[:, :size], make.permutation(count) % size
    whole = prompt_scores(logits, tokens, logit_scale, 5)
    exact = (logits.double() * logit_scale).log_softmax(1)
    expected = torch.cat([exact.gather(1, tokens[:, None]), *exact.topk(5)], 1)
    torch.testing.assert_close(whole[:, :6].double(), expected[:, :6], rtol=0, atol=1e-4)
    assert_same(whole[:9, 6:].double(), expected[:9, 6:])
    for span in *(slice(n, n + 1) for n in range(5)), slice(1, 8), slice(2, count):
        assert_same(generated_scores(logits[span], tokens[span], logit_scale, 5), whole[span])
        assert_same(prompt_scores(logits[span], tokens[span], logit_scale, 0), whole[span, :1])


def test_scores_on_any_number_of_threads():
    logits, tokens, before = 4 * Maker("cpu").normal(7, 49155), torch.arange(7), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = generated_scores(logits, tokens, 1.0, 3)
        torch.set_num_threads(3)
        for count in 1, 2, 7:
            assert_same(generated_scores(logits[:count], tokens[:count], 1.0, 3), expected[:count])
    finally:
        torch.set_num_threads(before)


@on_real_devices
@pytest.mark.parametrize("size", [23, 1000, 49155])
def test_alternatives_that_tie_are_listed_by_token_whatever_others_ask_for(backend, size):
    logits = Maker(backend.device).normal(4, size).int().float()
    logits[1], logits[2, -1], logits[3, 2:] = 0, 200, -torch.inf
    expected = logits.sort(descending=True, stable=True).indices.float()
    for width in 1, 5, 20:
        assert_same(generated_scores(logits, expected[:, 0], 1.0, width)[:, 1 + width :], expected[:, :width])


SETTINGS = [
    SamplingParams(temperature=0.0),
    SamplingParams(temperature=1.3),
    SamplingParams(temperature=0.9, top_p=0.8),
    SamplingParams(temperature=2.0, top_k=40, repetition_penalty=1.3),
    SamplingParams(temperature=2.0, min_p=0.05, frequency_penalty=0.5, logit_bias={7: 3}),
]


def test_a_seeded_sample_depends_on_its_own_request_alone(backend):
    make, (size, num_steps) = Maker(backend.device), (49155, 16) if backend.device == "cuda" else (301, 3)
    logits, count = 3 * make.normal(num_steps, len(SETTINGS), size), len(SETTINGS)

    def generate(batches):
        """Every step has new seats, and a new sampler that knows only the requests' tokens."""
        requests = [Request(n, Job([1, 2], params, num_steps, seed=(n, 0))) for n, params in enumerate(SETTINGS)]
        for step in logits:
            for rows in batches():
                seats, tokens = make.permutation(count)[: len(rows)].int(), make.ints([-1] * count)
                Sampler(0.5, None).choose(step[rows], [requests[row] for row in rows], seats, tokens)
                for row, token in zip(rows, tokens[seats].tolist(), strict=True):
                    requests[row].tokens.append(token)
        return [request.tokens[2:] for request in requests]

    alone = generate(lambda: [[row] for row in range(count)])
    assert [tokens == best for tokens, best in zip(alone, logits.argmax(2).T.tolist(), strict=True)].count(True) == 1
    assert generate(lambda: [make.permutation(count).tolist()]) == alone
    assert generate(lambda: [rows.tolist() for rows in make.permutation(count).split(3)]) == alone
