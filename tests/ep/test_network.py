"""Dispatch and combine through shared memory and across islands, bit for bit."""

import pytest
import torch
from support.backends import on_real_devices, only_numba
from support.layouts import WITH_NETWORK, count_sent_bytes, hosts_of, laid_out, on_backends
from support.routing import LAYOUTS, Case, build, same_bits

import crossrank as cr
from crossrank.ep import reference


def round_trips(world, spread, layouts):
    with laid_out(world, spread) as group:
        for layout in layouts:
            ep, hosts = build(group, layout), hosts_of(spread)
            Case(ep, 0).round_trip(hosts=hosts)
            Case(ep, 1, sizes=[0, 2, 1, 0], routing="repeats").round_trip(hosts=hosts, zero_copy=True)
            Case(ep, 2, routing="one expert").round_trip(hosts=hosts)
            Case(ep, 3, sizes=[0] * 4).round_trip(hosts=hosts)


@on_backends(
    ["shm", *WITH_NETWORK],
    gpu=["shm", "two-hosts"],
    interpreter=["one-rank-on-net"],
    names="spread",
    slow_in_interpreter=True,
)
def test_round_trips_equal_the_reference(ranks, backend, spread):
    ranks(4, round_trips, spread, ["padded"] if (backend.name, spread) == ("triton", "shm") else list(LAYOUTS))


def options(world, layout):
    hosts = hosts_of("three-hosts-interleaved")
    with laid_out(world, "three-hosts-interleaved") as group:
        ep = build(group, layout, hidden=131, num_experts=3)
        first, *others = [Case(ep, seed) for seed in range(6)]
        old = first.dispatch()
        pending = [case.dispatch(wait=False) for case in others[:2]]
        for case, batch in zip(others, pending, strict=False):
            case.x.zero_()
            case.check_batch(batch)
        for case in others[2:]:
            case.round_trip(hosts=hosts)
        first.check_batch(ep.dispatch(-first.x, like=old), [-x for x in first.xs])
        first.check_result(ep.combine(first.run_experts(old), old, wait=False).wait(), hosts)
        for round_scales in (False, True):
            batch = first.dispatch(fp8=True, round_scales=round_scales)
            codes, scales = zip(*(reference.quantize(x, round_scales) for x in first.xs), strict=True)
            first.check_batch(batch, codes)
            same_bits(batch.scales[first.rows(batch)], first.expected(group.rank, scales).tokens)
        if ep.mode == "high_throughput":
            _, values = ep.combine(first.run_experts(old), old, slot_values=old.topk_weights)
            same_bits(values, first.weights.where(first.ids >= 0, 0).cpu())
            Case(build(group, layout, max_tokens=None), sizes=[40, 0, 3, 17]).round_trip(hosts=hosts)


@on_backends(LAYOUTS, gpu=["padded", "ranked"], interpreter=["ranked"])
def test_pending_cached_quantised_and_old_batches(ranks, layout):
    ranks(4, options, layout)


def gradients(world, layout):
    """The experts leave their tokens as they are, and in the ranked layout apply the weights."""
    with laid_out(world, "uneven-hosts") as group:
        case = Case(build(group, layout, dtype=torch.float32), 1)
        x, weights = case.x.requires_grad_(), case.weights.requires_grad_()
        batch = case.ep.dispatch(x, case.ids, weights)
        y = batch.tokens * batch.topk_weights.sum(1, keepdim=True) if layout == "ranked" else batch.tokens
        got = torch.autograd.grad(case.ep.combine(y, batch).square().sum(), [x, weights])
        plain = x * weights.where(case.ids >= 0, 0).sum(1, keepdim=True)
        torch.testing.assert_close(got, torch.autograd.grad(plain.square().sum(), [x, weights]))


@only_numba
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients(ranks, layout):
    ranks(4, gradients, layout)


def bytes_crossing(world):
    with laid_out(world, "two-hosts") as group:
        ep = build(group, "ranked", num_experts=4, top_k=4, hidden=1024, max_tokens=64)
        x, sent, rows = torch.ones(1, 1024, dtype=torch.bfloat16), count_sent_bytes(group), []
        for ids, fp8 in ([0, 1, 2, 3], False), ([0, 1, 2, 3], True), ([group.rank] * 4, False):
            batch = ep.dispatch(x, torch.tensor([ids]), fp8=fp8)
            rows.append(sum(sent) // 1024), sent.clear()
            ep.combine(batch.tokens.to(x.dtype), batch)
            rows.append(sum(sent) // 1024), sent.clear()
        return rows


@only_numba
def test_a_token_crosses_the_network_once_a_host(ranks):
    """In KiB: a bfloat16 row out and one float32 sum back, the same with an FP8 row, and nothing for local experts."""
    assert [sum(each) / 4 for each in zip(*ranks(4, bytes_crossing), strict=True)] == [2, 4, 1, 4, 0, 0]


def failures(world):
    with pytest.raises(cr.RoutingError, match="rank 1 dispatched to expert 7"), laid_out(world, "two-hosts") as group:
        case = Case(build(group, "padded"))
        case.ids[0, 0] = 7 if group.rank == 1 else 0
        case.dispatch()
    with pytest.raises(cr.RoutingError, match="capacity is 24"), laid_out(world, "net") as group:
        case = Case(build(group, "padded"), sizes=[6] * 4)
        case.ids.fill_(0)
        case.dispatch(), cr.barrier(group)
    with pytest.raises(cr.MismatchError, match="hidden=25"), laid_out(world, "two-hosts") as group:
        build(group, "padded", hidden=24 + group.rank // 3)
    with pytest.raises(cr.MismatchError, match="another batch"), laid_out(world, "two-hosts") as group:
        case = Case(build(group, "ranked"))
        batch = [case.dispatch(), case.dispatch()][group.rank // 3]
        case.ep.combine(batch.tokens, batch)


@only_numba
def test_bad_routing_and_different_calls_raise_on_every_rank(ranks):
    ranks(4, failures)


def go_on_with_another_batch(world):
    """Ranks 0 and 2 have no step with rank 1, and so begin their next call."""
    with pytest.raises(cr.MismatchError, match="another batch"), laid_out(world, "two-hosts", timeout=30) as group:
        case = Case(build(group, "ranked"))
        batch = [case.dispatch(), case.dispatch()][group.rank == 1]
        case.ep.dispatch(case.x, like=batch, wait=False), case.dispatch(), cr.barrier(group)


@only_numba
def test_a_mismatch_is_found_though_some_ranks_have_gone_on(ranks):
    ranks(4, go_on_with_another_batch)


def mix_compiled_and_eager(world):
    torch.compiler.reset()
    with laid_out(world, "uneven-hosts") as group:
        ep, hosts = build(group, "ranked", hidden=1024, max_tokens=16), hosts_of("uneven-hosts")
        case = Case(ep, sizes=[2, 1, 0, 3])
        with ep.batches_up_to(8):
            batch = case.dispatch()
            with pytest.raises(ValueError, match=r"batches_up_to\(8\)"):
                Case(ep, sizes=[9] * 4).dispatch()
        combine = torch.compile(ep.combine, fullgraph=True, backend="eager")
        case.check_result(combine(case.run_experts(batch), batch), hosts)
        batch = torch.compile(ep.dispatch, fullgraph=True, backend="eager")(case.x, case.ids, case.weights)
        with ep.batches_up_to(4):
            case.check_result(ep.combine(case.run_experts(batch), batch), hosts)


@on_real_devices
def test_a_batch_keeps_its_padding_between_compiled_and_eager_calls(ranks):
    ranks(4, mix_compiled_and_eager)
