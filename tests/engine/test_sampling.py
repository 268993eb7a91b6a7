import pytest
import torch
from support.compiler import H100, compile_for

from crossrank.engine import SamplingParams
from crossrank.engine.request import Job, Request
from crossrank.engine.sampler import Sampler
from crossrank.engine.sampling import DRAW_BITS, cpu, draw

PROBABILITIES = torch.tensor([0.1, 0.5, 0.0, 0.15, 0.25])


def settings(temperature=0.0, top_p=1.0, **others):
    return SamplingParams(temperature=temperature, top_p=top_p, **others)


def choose(params, logits, device, logit_scale=1.0):
    """`params` is one for all rows, or a list. Row n has the seed (0, n), at position 1."""
    params = params if isinstance(params, list) else [params] * len(logits)
    requests = [Request(n, Job([0], each, 1, seed=(0, n))) for n, each in enumerate(params)]
    seats = torch.arange(len(logits), dtype=torch.int32).flip(0)
    tokens = torch.full([len(logits) + 1], -7, dtype=torch.int32, device=device)
    Sampler(logit_scale, None).choose(logits.to(device).clone(), requests, seats.to(device), tokens)
    assert tokens[-1] == -7
    return tokens[:-1].flip(0).long().cpu()


@pytest.mark.parametrize(
    ("sampling", "logit_scale", "weights"),
    [
        (settings(1.0), 1.0, PROBABILITIES),
        (settings(0.5), 1.0, PROBABILITIES**2),
        (settings(1.0), 2.0, PROBABILITIES**2),
        (settings(1.0, top_p=0.7), 1.0, torch.tensor([0, 0.5, 0, 0, 0.25])),
        (settings(1.0, top_p=0.8), 1.0, torch.tensor([0, 0.5, 0, 0.15, 0.25])),
        (settings(1.0, top_p=1e-99), 1.0, torch.eye(5)[1]),
        (settings(1e-300), 1.0, torch.eye(5)[1]),
        (settings(1e300), 1.0, torch.tensor([1.0, 1, 0, 1, 1])),
        (settings(), 1.0, torch.eye(5)[1]),
        (settings(1.0, top_k=3), 1.0, torch.tensor([0, 0.5, 0, 0.15, 0.25])),
        (settings(1.0, top_k=99), 1.0, PROBABILITIES),
        (settings(1.0, top_k=2, top_p=0.6), 1.0, torch.eye(5)[1]),
        (settings(1.0, min_p=0.25), 1.0, torch.tensor([0, 0.5, 0, 0.15, 0.25])),
        (settings(1.0, min_p=0.2), 2.0, torch.tensor([0, 0.25, 0, 0, 0.0625])),
        (settings(1e300, min_p=0.5), 1.0, torch.tensor([1.0, 1, 0, 1, 1])),
        (settings(1.0, logit_bias={0: 1.0, 4: -100}), 2.0, PROBABILITIES**2 * torch.tensor([torch.e, 1, 1, 1, 0])),
    ],
)
def test_the_distribution(sampling, logit_scale, weights):
    tokens = choose(sampling, PROBABILITIES.log().expand(6000, -1), "cpu", logit_scale)
    frequencies = tokens.bincount(minlength=5) / 6000
    torch.testing.assert_close(frequencies, weights / weights.sum(), atol=0.02, rtol=0)
    assert torch.equal(frequencies == 0, weights == 0)


@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3])
def test_triton_picks_the_same_tokens(backend, top_p):
    logits = torch.randn(8, 17_001, generator=torch.Generator().manual_seed(0)) * 4
    tokens = choose(settings(0.8, top_p), logits, backend.device)
    masses = (logits.double() / 0.8).softmax(1)
    heavier = (masses * (masses > masses.gather(1, tokens[:, None]))).sum(1)
    assert (heavier < top_p).all() and len(tokens.unique()) == 8
    expected = torch.empty(8, dtype=torch.int64)
    draws = torch.tensor([draw(0, n, 1) for n in range(8)])
    cpu.sample(logits, torch.tensor([[1 / 0.8, top_p]] * 8), draws, torch.arange(8), expected)
    assert torch.equal(tokens, expected)


def test_each_row_has_its_own_settings(backend):
    logits = torch.randn(6, 300, generator=torch.Generator().manual_seed(0))
    params = [settings(), settings(2.0), settings(9.0, top_k=1), settings(9.0, min_p=1), settings(0.5, 0.5, top_k=40)]
    params.append(settings(logit_bias={7: 50}))
    tokens, best = choose(params, logits, backend.device), logits.argmax(1)
    assert tokens.tolist() == [choose(each, logits, backend.device)[n] for n, each in enumerate(params)]
    assert (tokens == best)[:4].tolist() == [True, False, True, True] and tokens[5] == 7


def test_greedy_takes_the_first_of_the_best(backend):
    logits = torch.randn(3, 17_001, generator=torch.Generator().manual_seed(0))
    logits[0, [8200, 9, 8201]] = logits[1, 17_000] = logits[2, [8300, 16_390]] = 9.0
    assert choose(settings(), logits, backend.device).tolist() == [9, 17_000, 8300]


@pytest.mark.parametrize("sampling", [settings(), settings(1.0, top_p=0.5)])
def test_a_row_that_overflowed_is_marked(backend, sampling):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [-torch.inf, 0, 99]])
    assert choose(sampling, logits, backend.device).tolist() == [-1, -1, -1, 2]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_greedy_sees_an_overflow_in_any_block(backend, value):
    logits = torch.zeros(4, 17_001)
    logits[[0, 1, 2], [0, 9000, 17_000]], logits[3, :9000] = value, -torch.inf
    assert choose(settings(), logits, backend.device).tolist() == [-1, -1, -1, 9000]


def test_draws_are_uniform_and_depend_on_seed_request_and_position():
    draws = [draw(s, r, p) for s in range(10) for r in range(10) for p in range(10)]
    assert len(set(draws)) == 1000
    assert (torch.tensor(draws) >> DRAW_BITS - 2).bincount().tolist() == pytest.approx([250] * 4, abs=45)


def launch_both():
    for params in settings(), settings(1.0, 0.9):
        requests, rows = [Request(n, Job([0], params, 1)) for n in range(2)], torch.zeros(2, dtype=torch.int32)
        Sampler(1.0, None).choose(torch.zeros(2, 248320), requests, rows, rows)


def test_the_kernels_compile_with_wide_loads():
    kernels = compile_for(H100, launch_both)
    assert len(kernels) == 3 and all("cp.async.cg" in k.ptx or "ld.global.v4" in k.ptx for k in kernels)
