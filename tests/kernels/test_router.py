import pytest
import torch
from support.tensors import Tensors, assert_rounded, each_dtype, padded

from crossrank import kernels
from crossrank.kernels.router import reference


def expected(logits, top_k, scoring="softmax", renormalize=False, bias=None, num_shared=0, groups=(1, 1), scale=1.0):
    weights = logits.new_empty(len(logits), top_k + num_shared, dtype=torch.float32)
    ids = torch.empty_like(weights, dtype=torch.int32)
    reference.router_topk(logits, scoring == "sigmoid", renormalize, bias, num_shared, *groups, scale, weights, ids)
    return weights, ids


def assert_routed(actual, wanted):
    assert torch.equal(actual[1], wanted[1]) and actual[1].dtype == torch.int32
    assert_rounded(actual[0], wanted[0], atol=1e-6)


@each_dtype
@pytest.mark.parametrize(("num_experts", "top_k"), [(1, 1), (5, 5), (256, 8), (896, 22)])
def test_topk(backend, dtype, num_experts, top_k):
    make = Tensors(backend, dtype)
    logits, ids = make.normal(35, num_experts, scale=2), padded(make.integers(-9, -8, 35, top_k))
    with make.guarded(35, top_k, dtype=torch.float32) as weights:
        kernels.router_topk(padded(logits), top_k, out=(weights, ids))
    assert_routed((weights, ids), expected(logits, top_k))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("renormalize", "biased", "num_shared"), [(True, False, 1), (False, True, 0), (True, True, 2)])
def test_options(backend, scoring, renormalize, biased, num_shared):
    make = Tensors(backend, torch.float32)
    logits, bias = make.normal(9, 37 + num_shared), make.normal(37, scale=0.1) if biased else None
    options = {"scoring": scoring, "renormalize": renormalize, "bias": bias, "num_shared": num_shared}
    assert_routed(kernels.router_topk(logits, 4, **options), expected(logits, 4, **options))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_ties_nan_and_infinities(backend, scoring):
    logits = Tensors(backend, torch.float32).normal(7, 37)
    logits[0] = 1.5
    logits[1] = torch.nan
    logits[2] = -torch.inf
    logits[2, 30] = 0
    logits[3] = -0.0
    logits[3, 20:] = 0.0
    logits[4, :35] = torch.nan
    weights, ids = kernels.router_topk(logits, 4, scoring=scoring, renormalize=True)
    assert ids[:4].tolist() == [[0, 1, 2, 3], [0, 1, 2, 3], [30, 0, 1, 2], [0, 1, 2, 3]]
    assert_routed((weights, ids), expected(logits, 4, scoring, True))


@each_dtype
@pytest.mark.parametrize("num_tokens", [0, 1, 5, 70])
def test_route_is_topk_of_float32_logits(backend, dtype, num_tokens):
    make = Tensors(backend, dtype)
    x, gate = make.normal(num_tokens, 96), make.normal(33, 96, scale=0.1)
    options = {"renormalize": True, "num_shared": 1}
    assert_routed(kernels.route(x, gate, 8, **options), expected(x.float() @ gate.float().T, 8, **options))


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_scores_that_underflow_still_renormalise(backend, scoring):
    logits = torch.full((4, 8), -120.0, device=backend.device)
    logits[1, 1], logits[2, :2], logits[3] = -119.0, -torch.inf, -1.0
    logits[:, 7] = 0.0 if scoring == "softmax" else -120.0  # which the bias keeps from being chosen
    options = {"scoring": scoring, "renormalize": True, "bias": torch.tensor([3.0, 2] + [0] * 6, device=backend.device)}
    weights, ids = kernels.router_topk(logits, 2, **options)
    assert_routed((weights, ids), expected(logits, 2, **options))
    share = 1 / (1 + torch.e)
    torch.testing.assert_close(weights.cpu(), torch.tensor([[0.5, 0.5], [share, 1 - share], [0.5, 0.5], [0.5, 0.5]]))


@pytest.mark.parametrize(
    ("num_experts", "groups", "top_k", "scoring", "biased"),
    [(256, (8, 4), 8, "sigmoid", True), (15, (5, 2), 6, "sigmoid", True), (12, (6, 1), 1, "softmax", False)],
)
def test_groups_and_scale(backend, num_experts, groups, top_k, scoring, biased):
    make = Tensors(backend, torch.float32)
    logits, bias = make.normal(35, num_experts + 1), make.normal(num_experts, scale=0.3) - 1 if biased else None
    options = {"scoring": scoring, "renormalize": biased, "bias": bias, "num_shared": 1, "scale": 2.5}
    routed = kernels.router_topk(logits, top_k, groups=groups, **options)
    assert_routed(routed, expected(logits, top_k, groups=groups, **options))
    assert not torch.equal(routed[1], kernels.router_topk(logits, top_k, **options)[1])


def test_a_group_counts_by_its_best_two_and_ties_go_to_the_lower(backend):
    logits = torch.zeros(4, 9, device=backend.device)
    logits[0, :6] = torch.tensor([9.0, -9, -9, -9, 1, 1])
    logits[2], logits[3, :8] = torch.nan, torch.nan
    weights, ids = kernels.router_topk(logits, 2, scoring="sigmoid", groups=(3, 1), scale=3)
    assert ids.tolist() == [[4, 5], [0, 1], [0, 1], [0, 1]] and weights[1].tolist() == [1.5, 1.5]
    assert_routed((weights, ids), expected(logits, 2, "sigmoid", groups=(3, 1), scale=3))


@each_dtype
@pytest.mark.parametrize("num_tokens", [1, 70])
def test_route_adds_its_logit_bias(backend, dtype, num_tokens):
    make = Tensors(backend, dtype)
    x, gate, logit_bias = make.normal(num_tokens, 96), make.normal(32, 96, scale=0.1), make.normal(32)
    options = {"renormalize": True, "groups": (4, 2), "scale": 0.5}
    logits = x.float() @ gate.float().T + logit_bias.float()
    assert_routed(kernels.route(x, gate, 4, logit_bias=logit_bias, **options), expected(logits, 4, **options))


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "must be a pair", {"groups": 2}),
        (ValueError, "top_groups must be at least 1", {"groups": (2, 0)}),
        (ValueError, "only 2 groups", {"groups": (2, 3)}),
        (ValueError, "don't make 3 equal groups", {"groups": (3, 2)}),
        (ValueError, "groups of two or more", {"groups": (8, 4)}),
        (ValueError, "hold only 2 experts", {"groups": (4, 1)}),
        (ValueError, "scale must be finite", {"scale": torch.nan}),
        (TypeError, "scale must be a number", {"scale": "2"}),
        (ValueError, "logit_bias must have shape", {"logit_bias": torch.ones(7)}),
    ],
)
def test_bad_options(error, message, options):
    with pytest.raises(error, match=message):
        kernels.route(torch.ones(1, 4), torch.ones(8, 4), 3, **options)
