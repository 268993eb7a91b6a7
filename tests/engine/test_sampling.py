import pytest
import torch
from support.compiler import H100, compile_for

from crossrank.engine.sampling import DRAW_BITS, Sampling, cpu

PROBABILITIES = torch.tensor([0.1, 0.5, 0.0, 0.15, 0.25])


def choose(sampling, logits, draws, device, logit_scale=1.0):
    seats = torch.arange(len(logits), dtype=torch.int32).flip(0)
    tokens = torch.full([len(logits) + 1], -7, dtype=torch.int32, device=device)
    sampling.choose(logits.to(device), logit_scale, draws.int().to(device), seats.to(device), tokens)
    assert tokens[-1] == -7
    return tokens[:-1].flip(0).long().cpu()


def random_draws(count):
    return torch.randint(1 << DRAW_BITS, [count], generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("sampling", "logit_scale", "weights"),
    [
        (Sampling(1.0), 1.0, PROBABILITIES),
        (Sampling(0.5), 1.0, PROBABILITIES**2),
        (Sampling(1.0), 2.0, PROBABILITIES**2),
        (Sampling(1.0, top_p=0.7), 1.0, torch.tensor([0, 0.5, 0, 0, 0.25])),
        (Sampling(1.0, top_p=0.8), 1.0, torch.tensor([0, 0.5, 0, 0.15, 0.25])),
        (Sampling(1.0, top_p=1e-99), 1.0, torch.eye(5)[1]),
        (Sampling(1e-300), 1.0, torch.eye(5)[1]),
        (Sampling(1e300), 1.0, torch.tensor([1.0, 1, 0, 1, 1])),
        (Sampling(), 1.0, torch.eye(5)[1]),
    ],
)
def test_the_distribution(sampling, logit_scale, weights):
    tokens = choose(sampling, PROBABILITIES.log().expand(6000, -1), random_draws(6000), "cpu", logit_scale)
    frequencies = tokens.bincount(minlength=5) / 6000
    torch.testing.assert_close(frequencies, weights / weights.sum(), atol=0.02, rtol=0)
    assert torch.equal(frequencies == 0, weights == 0)


@pytest.mark.parametrize("top_p", [1.0, 0.9, 0.3])
def test_triton_picks_the_same_tokens(backend, top_p):
    logits = torch.randn(8, 17_001, generator=torch.Generator().manual_seed(0)) * 4
    draws, sampling = random_draws(8), Sampling(0.8, top_p)
    draws[0] = 0
    tokens = choose(sampling, logits, draws, backend.device)
    masses = (logits.double() / 0.8).softmax(1)
    heavier = (masses * (masses > masses.gather(1, tokens[:, None]))).sum(1)
    assert (heavier < top_p).all() and len(tokens.unique()) == 8
    expected = torch.empty(8, dtype=torch.int64)
    cpu.sample(logits, 1 / 0.8, top_p, draws, torch.arange(8), expected)
    assert torch.equal(tokens[1:], expected[1:])


def test_greedy_takes_the_first_of_the_best(backend):
    logits = torch.randn(3, 17_001, generator=torch.Generator().manual_seed(0))
    logits[0, [8200, 9, 8201]] = logits[1, 17_000] = logits[2, [8300, 16_390]] = 9.0
    assert choose(Sampling(), logits, torch.zeros(3), backend.device).tolist() == [9, 17_000, 8300]


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0, top_p=0.5)])
def test_a_row_that_overflowed_is_marked(backend, sampling):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3, [-torch.inf, 0, 99]])
    assert choose(sampling, logits, random_draws(4), backend.device).tolist() == [-1, -1, -1, 2]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_greedy_sees_an_overflow_in_any_block(backend, value):
    logits = torch.zeros(4, 17_001)
    logits[[0, 1, 2], [0, 9000, 17_000]], logits[3, :9000] = value, -torch.inf
    assert choose(Sampling(), logits, torch.zeros(4), backend.device).tolist() == [-1, -1, -1, 9000]


def test_draws_are_uniform_and_depend_on_seed_request_and_position():
    draws = [Sampling(1.0, seed=s).draw(r, p) for s in range(10) for r in range(10) for p in range(10)]
    assert len(set(draws)) == 1000
    assert (torch.tensor(draws) >> DRAW_BITS - 2).bincount().tolist() == pytest.approx([250] * 4, abs=45)


def launch_both():
    logits, rows = torch.zeros(2, 248320), torch.zeros(2, dtype=torch.int32)
    for sampling in Sampling(), Sampling(1.0, 0.9):
        sampling.choose(logits, 1.0, rows, rows, rows)


def test_the_kernels_compile_with_wide_loads():
    kernels = compile_for(H100, launch_both)
    assert len(kernels) == 3 and all("cp.async.cg" in k.ptx or "ld.global.v4" in k.ptx for k in kernels)
