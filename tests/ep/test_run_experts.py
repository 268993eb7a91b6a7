"""`run_experts` has the bits of dispatch, the experts and combine, whether it fuses them or not."""

import functools
from unittest import mock

import pytest
import torch
from support.backends import on_real_devices, only_numba, only_triton
from support.layouts import laid_out
from support.ranks import fresh_group
from support.routing import LAYOUTS, build, same_bits

from crossrank import MismatchError, RoutingError, all_reduce, kernels
from crossrank.bench import timing
from crossrank.ep import Placement
from crossrank.ep.cuda.fused import tiles
from crossrank.kernels import Activation, Weight
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.toolchain.cpu import tape

SHAPE = {"num_experts": 5, "hidden": 40, "top_k": 3, "max_tokens": 24}


def experts_of(ep, width=24, biased=False):
    generator, count = torch.Generator(ep.group.device).manual_seed(ep.group.rank), len(ep.local_experts)
    shapes = {"w13": (2 * width, ep.hidden), "w2": (ep.hidden, width)}
    shapes |= {"up_bias": (2 * width,), "down_bias": (ep.hidden,)} if biased else {}
    new = functools.partial(torch.randn, generator=generator, device=ep.group.device, dtype=ep.dtype)
    experts = {name: new(count, *shape) / shape[-1] ** 0.5 for name, shape in shapes.items()}
    return experts | ({"activation": Activation(alpha=1.702, limit=1.0, up_offset=1.0)} if biased else {})


def inputs_of(ep, sizes, seed=0):
    """A sixth of the slots are empty."""
    count, generator = sizes[ep.group.rank], torch.Generator().manual_seed(64 * seed + ep.group.rank)
    x = torch.randn(count, ep.hidden, generator=generator).to(ep.dtype)
    ids = torch.rand(count, ep.num_experts, generator=generator).topk(ep.top_k).indices
    weights = torch.rand(count, ep.top_k, generator=generator)
    return [tensor.to(ep.group.device) for tensor in (x, ids.where(weights > 1 / 6, -1), weights)]


def three_steps(ep, x, ids, weights, w13, w2, up_bias=None, down_bias=None, activation=None, invariant=False):
    batch = ep.dispatch(x, ids, weights)
    if batch.topk_ids is not None:
        options = {"up_bias": up_bias, "down_bias": down_bias, "activation": activation, "invariant": invariant}
        rows = kernels.routed_experts(batch.tokens, w13, w2, batch.topk_ids, batch.topk_weights, **options)
        return ep.combine(rows, batch)
    multiply = functools.partial(kernels.grouped_matmul, sizes=batch.counts, offsets=batch.offsets, invariant=invariant)
    inner = multiply(batch.tokens, w13, swiglu=True, bias=up_bias, activation=activation)
    return ep.combine(multiply(inner, w2, bias=down_bias), batch)


def compare(ep, inputs, experts, link=Interconnect.SAME_GPU):
    """Returns whether this rank fused, with the limits for ranks that `link` joins."""
    ep.expert_load.zero_()
    limits = dict.fromkeys(Interconnect, tiles.MOST_ROWS[link])
    with mock.patch.object(ep, "dispatch", wraps=ep.dispatch) as dispatch, mock.patch.dict(tiles.MOST_ROWS, limits):
        actual = ep.run_experts(*inputs, **experts)
    load = ep.expert_load.clone()
    same_bits(actual, three_steps(ep, *inputs, **experts).cpu())
    assert torch.equal(2 * load, ep.expert_load)
    return not dispatch.called


@pytest.mark.parametrize(
    ("layout", "sizes", "biased", "settings"),
    [
        ("padded", [1, 21], False, {}),  # rank 0 expects few rows, and gets several tiles of them
        ("low-packed", [3, 0], True, {"reserve_views": False, "dtype": torch.float16}),
    ],
)
def test_low_latency(ranks, backend, layout, sizes, biased, settings):
    def on_rank(group):
        ep = build(group, layout, **SHAPE, **settings)
        inputs = inputs_of(ep, sizes)
        inputs[1][:, 0] = 1
        inputs[1][:, 1:][inputs[1][:, 1:] == 1] = -1
        return compare(ep, inputs, experts_of(ep, biased=biased))

    assert ranks(2, on_rank) == [backend.name == "triton"] * 2


@only_triton
@pytest.mark.parametrize("reserve_views", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_ranks_may_differ_in_whether_they_fuse(ranks, reserve_views):
    def on_rank(group):
        ep = build(group, "low-packed", **SHAPE, reserve_views=reserve_views)
        widths = [(24, 20)[group.rank], (20, 24)[group.rank], 24]  # the last finds the places that others have left
        return [compare(ep, inputs_of(ep, [2, 3], seed), experts_of(ep, width)) for seed, width in enumerate(widths)]

    assert ranks(2, on_rank) == [[True, False, True], [False, True, True]]


@only_triton
@pytest.mark.slow
def test_links_fuse_few_rows_and_an_idle_rank_expects_many(ranks):
    def on_rank(group):
        ep = build(group, "low-packed", **SHAPE)
        links = Interconnect.NVLINK, Interconnect.PCIE
        return [compare(ep, inputs_of(ep, [2, 0]), experts_of(ep), link) for link in links]

    assert ranks(2, on_rank) == [[True, False], [False, False]]


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_setting(ranks, layout):
    def on_rank(group):
        ep = build(group, layout, **SHAPE | {"hidden": 64})
        inputs, experts = inputs_of(ep, [4, 0, 7]), experts_of(ep, 32, biased=True)
        compare(ep, inputs, experts | {"invariant": True})
        compare(ep, inputs, experts | {name: Weight.quantize(experts[name], "int8") for name in ("w13", "w2")})
        with_shared = ep.run_experts(*inputs, **experts, shared=lambda: inputs[0])
        same_bits(with_shared, (three_steps(ep, *inputs, **experts) + inputs[0]).cpu())
        for settings in {"num_experts": 2, "top_k": 2}, {"placement": Placement.contiguous(5, 3, 4)}:
            ep = build(group, layout, **SHAPE | settings)
            compare(ep, inputs_of(ep, [4, 1, 7]), experts_of(ep))

    ranks(3, on_rank)


@pytest.mark.slow
@on_real_devices
def test_across_hosts(ranks):
    def on_rank(world):
        with laid_out(world, "two-hosts") as group:
            ep = build(group, "low-packed", **SHAPE)
            assert not compare(ep, inputs_of(ep, [4, 0, 7, 1]), experts_of(ep))

    ranks(4, on_rank)


@on_real_devices
def test_replays_follow_their_inputs(ranks):
    def on_rank(group):
        ep = build(group, "low-packed", **SHAPE)
        inputs, experts, results = inputs_of(ep, [5, 2]), experts_of(ep), []
        ep.run_experts(*inputs, **experts)

        def call():
            results.append(ep.run_experts(*inputs, **experts))

        if group.device.type == "cuda":
            replay = timing.capture([call]).replay
        else:
            recorded = tape.Tape()
            with recorded.record():
                call()
            replay = recorded.replay
        for seed in range(1, 4):
            for tensor, new in zip(inputs, inputs_of(ep, [5, 2], seed), strict=True):
                tensor.copy_(new)
            replay()
            same_bits(results[0], three_steps(ep, *inputs, **experts).cpu())

    ranks(2, on_rank)


@pytest.mark.gpu
@only_triton
def test_every_tile_at_a_models_shape(ranks):
    def on_rank(group):
        ep = build(group, "low-packed", num_experts=32, hidden=2048, top_k=8, max_tokens=128)
        experts = experts_of(ep, 768)
        return [compare(ep, inputs_of(ep, [count, 2], count), experts) for count in (1, 16, 40, 100, 128)]

    assert ranks(2, on_rank) == [[True] * 4 + [False], [True] * 5]


@only_numba
def test_a_refused_call_has_sent_nothing(ranks):
    def on_rank(group):
        ep = build(group, "padded", **SHAPE)
        (x, ids, weights), experts = inputs_of(ep, [2, 2]), experts_of(ep)
        good = {"x": x, "topk_ids": ids, "topk_weights": weights, **experts}
        for wrong, kind, match in [
            ({"w2": experts["w2"][1:]}, ValueError, "w2 must have shape"),
            ({"w13": experts["w13"].float()}, TypeError, "w13 must be"),
            ({"down_bias": x[:1]}, ValueError, "down_bias must have shape"),
            ({"activation": Activation("gelu")}, ValueError, "only alpha"),
            ({"topk_weights": None}, TypeError, "topk_weights"),
            ({"x": x.clone().requires_grad_()}, ValueError, "autograd can't follow run_experts"),
            ({"shared": x}, TypeError, "shared must be a function"),
        ] * (group.rank == 0):
            with pytest.raises(kind, match=match):
                ep.run_experts(**good | wrong)
        compare(ep, [x, ids, weights], experts)

    ranks(2, on_rank)


@pytest.mark.parametrize(
    ("fault", "kind", "match"),
    [("id", RoutingError, "expert 9"), ("repeats", RoutingError, "12 rows"), ("call", MismatchError, "all_reduce")],
)
def test_a_failure_closes_the_group(ranks, fault, kind, match):
    def on_rank(world):
        with fresh_group(world) as group:
            ep, y = build(group, "padded", **SHAPE | {"max_tokens": 2}), None
            (x, ids, weights), experts = inputs_of(ep, [2, 2]), experts_of(ep)
            ids.fill_({"id": (-1, 9)[group.rank], "repeats": 0, "call": -1}[fault])
            with pytest.raises(kind, match=match):
                if fault == "call" and group.rank:
                    all_reduce(x, group)
                else:
                    y = ep.run_experts(x, ids, weights, **experts)
                group.synchronize()
            assert y is None or y.isnan().all()

    ranks(2, on_rank)
