"""ExpertParallelMoE equals the unsharded layer, forwards and backwards."""

import pytest
import torch
from support.backends import only_numba, slow_if_interpreted
from support.routing import LAYOUTS, build

from crossrank.ep import ExpertParallelMoE
from crossrank.toolchain.cpu import tape

NUM_EXPERTS, HIDDEN, WIDTH, TOP_K = 5, 32, 16, 2


def whole_layer(num_experts=NUM_EXPERTS, num_shared=0):
    generator, count = torch.Generator().manual_seed(0), num_experts + num_shared
    shapes = (count, HIDDEN), (count, 2 * WIDTH, HIDDEN), (count, HIDDEN, WIDTH)
    return [(torch.randn(shape, generator=generator) / 4).requires_grad_() for shape in shapes]


def unsharded(x, gate, w13, w2, num_experts=NUM_EXPERTS):
    logits = x @ gate.T
    scores, ids = logits[:, :num_experts].softmax(1).topk(TOP_K)
    routed = x.new_zeros(len(x), num_experts).scatter(1, ids, scores / scores.sum(1, keepdim=True))
    first, second = torch.einsum("th,eih->tei", x, w13).chunk(2, -1)
    weights = torch.cat([routed, logits[:, num_experts:].sigmoid()], 1)
    return torch.einsum("te,tei,ehi->th", weights, torch.nn.functional.silu(first) * second, w2)


def shard(group, layout, gate, w13, w2, num_experts=NUM_EXPERTS):
    ep = build(group, layout, num_experts=num_experts, hidden=HIDDEN, top_k=TOP_K, dtype=torch.float32)
    gate, w13, w2 = (tensor.detach().to(group.device) for tensor in (gate, w13, w2))
    mine, shared = slice(ep.local_experts.start, ep.local_experts.stop), (w13[num_experts:], w2[num_experts:])
    return ExpertParallelMoE(ep, gate, w13[mine], w2[mine], renormalize=True, shared=shared if len(shared[0]) else None)


def tokens(sizes, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, HIDDEN, generator=generator) for size in sizes]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("layout", "num_experts", "num_shared"),
    [("padded", 5, 0), ("ranked", 5, 1), ("low-packed", 2, 2), ("high-packed", 2, 0)],
)
@slow_if_interpreted
def test_inference(ranks, layout, num_experts, num_shared):
    def on_rank(group):
        weights, x = whole_layer(num_experts, num_shared), tokens([4, 0, 6])[group.rank]
        with torch.inference_mode():
            layer = shard(group, layout, *weights, num_experts)
            assert_close(layer(x[None].to(group.device))[0], unsharded(x, *weights, num_experts))

    ranks(3, on_rank)


@pytest.mark.parametrize(
    ("layout", "num_experts", "num_shared"),
    [("padded", 2, 0), ("ranked", 2, 1), ("low-packed", 5, 0), ("high-packed", 5, 0)],
)
@slow_if_interpreted
def test_gradients_equal_the_unsharded_layers(ranks, layout, num_experts, num_shared):
    def on_rank(group):
        weights, sizes = whole_layer(num_experts, num_shared), [4, 0, 6]
        xs, directions = [x.requires_grad_() for x in tokens(sizes)], tokens(sizes, 2)
        losses = [(unsharded(x, *weights, num_experts) * d).sum() for x, d in zip(xs, directions, strict=True)]
        own = torch.autograd.grad(losses[group.rank], [xs[group.rank], weights[0]], retain_graph=True)
        w13, w2 = torch.autograd.grad(sum(losses), weights[1:])

        layer, x = (
            shard(group, layout, *weights, num_experts),
            xs[group.rank].detach().to(group.device).requires_grad_(),
        )
        loss = (layer(x) * directions[group.rank].to(group.device)).sum()
        loss.backward()
        assert_close(loss, losses[group.rank])
        assert_close(x.grad, own[0])
        assert_close(layer.gate.grad, own[1])
        if mine := list(layer.ep.local_experts):
            assert_close(layer.w13.grad, w13[mine])
            assert_close(layer.w2.grad, w2[mine])

    ranks(3, on_rank)


@only_numba
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tape_replays_the_layer_with_new_tokens(ranks, layout):
    def on_rank(group):
        weights = whole_layer(num_shared=1)
        with torch.inference_mode():
            layer, x, recording = shard(group, layout, *weights), tokens([3, 2])[group.rank], tape.Tape()
            with recording.record():
                y = layer(x)
            for seed in range(3):
                x.copy_(tokens([3, 2], seed)[group.rank])
                if group.rank == seed:
                    y.copy_(layer(x))
                else:
                    recording.replay()
                assert_close(y, unsharded(x, *weights))

    ranks(2, on_rank)


def route_by_tiny_scores(group):
    ep = build(group, next(iter(LAYOUTS)), num_experts=NUM_EXPERTS, hidden=HIDDEN, top_k=TOP_K, dtype=torch.float32)
    _, w13, w2 = (tensor.detach()[: len(ep.local_experts)].to(group.device) for tensor in whole_layer())
    gate, bias = torch.full((NUM_EXPERTS, HIDDEN), -120 / HIDDEN).to(w2), torch.arange(NUM_EXPERTS).to(w2)
    layer = ExpertParallelMoE(ep, gate, w13, w2, scoring="sigmoid", renormalize=True, bias=bias)
    x = torch.ones(2, HIDDEN, device=group.device, requires_grad=True)
    (y := layer(x)).sum().backward()
    with torch.no_grad():
        assert_close(layer(x), y.cpu())
    assert all(tensor.isfinite().all() and tensor.any() for tensor in (y, x.grad))
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@slow_if_interpreted
def test_sigmoid_scores_that_underflow_give_finite_results(ranks):
    ranks(2, route_by_tiny_scores)
