"""Lanes, pending exchanges, ranks that run ahead, and graphs."""

import random
import time

import pytest
import torch
from support.backends import only_triton, slow_if_interpreted
from support.routing import LAYOUTS, Case, build, is_interpreted

from crossrank import ExpertParallel, all_reduce

_delays = random.Random(1)


def dawdle(group):
    """One rank is slow, by a different amount each time: on a GPU in its stream, so that its host runs ahead too."""
    if group.rank == 1:
        if group.device.type == "cuda":
            torch.cuda._sleep(_delays.randrange(2_000_000))
        else:
            time.sleep(_delays.random() / 500)


@pytest.mark.parametrize("layout", LAYOUTS)
@slow_if_interpreted
def test_two_batches_in_flight_with_a_slow_rank(ranks, layout):
    def on_rank(group):
        ep, rng = build(group, layout), random.Random(0)
        for zero_copy in [True] if is_interpreted(group) else [True, False] * 3:
            a, b = Case(ep, rng.randrange(99)), Case(ep, rng.randrange(99))
            first = a.dispatch(wait=False, zero_copy=zero_copy)
            dawdle(group)
            second = b.dispatch(wait=False)
            a.check_batch(first.wait())
            pending = ep.combine(a.run_experts(first, zero_copy), first, wait=False)  # beside a pending dispatch
            dawdle(group)
            b.check_batch(second.wait())
            b.check_result(ep.combine(b.run_experts(second), second, wait=False).wait())
            dawdle(group)
            assert all_reduce(torch.ones(1, device=group.device), group).item() == group.size
            a.check_result(pending.wait())

    ranks(2, on_rank)


@pytest.mark.parametrize("layout", ["padded", "ranked"])
@slow_if_interpreted
def test_a_fast_rank_runs_ahead_without_barriers(ranks, layout):
    """Every order of dispatches and combines on one lane. Nothing is checked, and so nobody waits, until the end."""

    def on_rank(group):
        ep, rng = build(group, layout), random.Random(0)
        cases = [Case(ep, seed) for seed in range(2)]
        batches = [case.dispatch() for case in cases]
        ys, checks = [case.run_experts(batch) for case, batch in zip(cases, batches, strict=True)], []
        for _ in range(4 if is_interpreted(group) else 200):
            index, kind = rng.randrange(2), rng.randrange(4)
            dawdle(group)
            if kind == 0:
                checks.append((cases[index].check_batch, cases[index].dispatch()))
            elif kind == 1:
                checks.append((cases[index].check_result, ep.combine(ys[index], batches[index])))
            else:
                batch = cases[index].dispatch(zero_copy=True)
                y = batch.tokens.copy_(ys[index]) if kind == 2 or group.rank else ys[index]
                checks.append((cases[index].check_result, ep.combine(y, batch)))
        for check, result in checks:
            check(result)

    ranks(3, on_rank)


def test_a_send_does_not_wait_for_peers(ranks):
    def on_rank(group):
        case = Case(ep := build(group, "ranked"))

        def rank_0_first(send):
            if group.rank == 1:
                group.internals.control.receive([0], "the test")
            result = send()
            if group.rank == 0:
                group.synchronize()
                group.internals.control.send(1, None)
            return result

        batch = rank_0_first(lambda: case.dispatch(wait=False, zero_copy=True))
        y = case.run_experts(batch, in_place=True)
        case.check_result(rank_0_first(lambda: ep.combine(y, batch, wait=False)).wait())

    ranks(2, on_rank)


@slow_if_interpreted
def test_a_third_lane_is_refused_and_nothing_is_lost(ranks):
    def on_rank(group):
        case = Case(ep := build(group, "padded"))
        view, pending = case.dispatch(zero_copy=True), case.dispatch(wait=False)
        with pytest.raises(ValueError, match="both lanes are in use, by a zero-copy batch and a pending dispatch"):
            case.dispatch()
        case.check_batch(view)
        y = case.run_experts(view)
        view.release()
        with pytest.raises(ValueError, match="combined or released"):
            _ = view.tokens
        case.check_result(ep.combine(y, view))
        case.check_batch(pending)

    ranks(2, on_rank)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("layout", LAYOUTS)
def test_graphs_share_one_expert_parallel_in_any_order(ranks, layout):
    def on_rank(group):
        ep, rng = build(group, layout, max_tokens=8), random.Random(0)

        def step(case, y, wait):
            batch = case.dispatch(zero_copy=True, wait=wait)
            seen = batch.tokens.clone()
            result = ep.combine(batch.tokens.copy_(y), batch, wait=wait)
            return seen, result if wait else result.wait()

        graphs = []
        for size in (1, 2, 4, 8):
            case, graph = Case(ep, sizes=[size] * group.size), torch.cuda.CUDAGraph()
            y = case.run_experts(case.dispatch())
            step(case, y, size != 2)
            with torch.cuda.graph(graph):
                graphs.append((graph, case, y, *step(case, y, size != 2)))
        for seed in range(30):
            graph, inputs, y, seen, result = rng.choice(graphs)
            case = Case(ep, seed, sizes=[len(inputs.x)] * group.size)
            for name in ("x", "ids", "weights"):
                getattr(inputs, name).copy_(getattr(case, name))
            batch = case.dispatch()
            y.copy_(case.run_experts(batch))
            for _ in range(1 + seed % 2):
                dawdle(group)
                graph.replay()
            assert torch.equal(seen[case.rows(batch)], batch.tokens[case.rows(batch)])
            case.check_result(result)

    ranks(3, on_rank)


def test_a_late_receive_of_a_released_batch_leaves_the_next_combine_alone(ranks):
    def on_rank(group):
        ep = build(group, "padded")
        kept, dropped = Case(ep, sizes=[6, 6]), Case(ep, 1, sizes=[6, 6])
        y = kept.run_experts(batch := kept.dispatch())
        pending = dropped.dispatch(zero_copy=True, wait=False)
        if group.rank == 1:
            group.internals.control.receive([0], "the test")
        pending.release()
        result = ep.combine(y, batch, wait=False)
        if group.rank == 0:
            group.synchronize()
            group.internals.control.send(1, None)
        kept.check_result(result.wait())

    ranks(2, on_rank)


@pytest.mark.gpu
@only_triton
def test_a_replay_between_a_send_and_its_wait(ranks):
    def on_rank(group):
        case, graph, x = Case(build(group, "ranked")), torch.cuda.CUDAGraph(), torch.ones(8, device=group.device)
        total = all_reduce(x, group, out=torch.empty_like(x))
        with torch.cuda.graph(graph):
            all_reduce(x, group, out=total)
        for step in range(5):
            x.fill_(step)
            dawdle(group)
            batch = case.dispatch(wait=False)
            graph.replay()
            graph.replay()
            case.check_batch(batch)
            assert (total == step * group.size).all()

    ranks(3, on_rank)


def drop_what_holds_the_lanes(group):
    ep = ExpertParallel(group, num_experts=2, hidden=16, top_k=1, max_tokens=1, dtype=torch.float32)
    x, weights = torch.ones(1, 16, device=group.device), torch.ones(1, 1, device=group.device)
    arguments = x, torch.tensor([[1 - group.rank]], device=group.device), weights
    batch = ep.dispatch(*arguments)
    for hold in (
        lambda: ep.dispatch(*arguments, zero_copy=True),
        lambda: ep.dispatch(*arguments, wait=False),
        lambda: ep.combine(batch.tokens, batch, wait=False),
    ):
        hold(), hold()
        with pytest.raises(ValueError, match=r"release_lanes\(\)"):
            ep.dispatch(*arguments)
        ep.release_lanes()
        first, second = (ep.dispatch(*arguments, zero_copy=True) for _ in range(2))
        assert all(torch.equal(ep.combine(each.tokens, each), x) for each in (first, second))


@slow_if_interpreted
def test_lanes_whose_holders_were_dropped_can_be_released(ranks):
    ranks(2, drop_what_holds_the_lanes)
