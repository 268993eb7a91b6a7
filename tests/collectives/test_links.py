"""What changes when ranks have a GPU each: the thresholds, and relays for broadcast and reduce."""

import functools
import re
from unittest import mock

import pytest
import torch
from support.backends import only_triton
from support.collectives import Guarded, assert_equal, inputs
from support.fake_gpus import on_own_gpus
from support.fused import check_norm, check_reductions
from support.layouts import laid_out
from support.ranks import fresh_group

import crossrank as cr
from crossrank.bench import thresholds
from crossrank.bench.thresholds import best_threshold
from crossrank.cli import doctor
from crossrank.cli.checked_calls import CheckedCalls
from crossrank.collectives import choice, reference, relay
from crossrank.collectives.calls import NOTHING, Exchange
from crossrank.launch import mps
from crossrank.numerics.formats import rule_for
from crossrank.runtime.connect.interconnect import Interconnect

ALWAYS_RELAY = {"CROSSRANK_RELAY_BYTES": "1"}


def to_and_from_each_root(group, lengths):
    for root, (length, dtype) in enumerate(lengths):
        xs, root = inputs(group, (length,), dtype, root), root % group.size
        x = Guarded(xs[group.rank], group.device, shift=group.rank % 2)
        cr.reduce(x.tensor, group, root, "avg")
        x.check(reference.all_reduce(xs, "avg") if group.rank == root else xs[group.rank])
        x = Guarded(xs[group.rank], group.device)
        cr.broadcast(x.tensor, group, root)
        x.check(xs[root])


def relay_if_one_rank_asks(world, lengths):
    with fresh_group(world, env=ALWAYS_RELAY if world.rank == 1 else {}) as group:
        assert choice.thresholds(group.internals.island.link).relay == 1
        to_and_from_each_root(group, lengths)


@only_triton
@pytest.mark.parametrize("size", [3, 4])
def test_relays_give_the_same_bits(ranks, backend, size):
    longest = 20_001 if backend.interpreted else 9_000_001
    ranks(size, relay_if_one_rank_asks, [(3, torch.bfloat16), (1003, torch.float64), (longest, torch.float32)])


def stop_between_the_steps(world):
    with fresh_group(world, timeout=20, env=ALWAYS_RELAY) as group:
        x, link = torch.ones(64, device=group.device), group.internals.island.link
        cr.broadcast(x, group, 0), group.synchronize(), world.internals.control.gather(None, "lining up")
        if group.rank == 2:
            steps = iter([link.run, mock.Mock(side_effect=MemoryError)])
            link.run = lambda *arguments: next(steps)(*arguments)
        with pytest.raises(MemoryError if group.rank == 2 else cr.PeerLostError):
            cr.broadcast(x, group, 0), group.synchronize()
        world.internals.control.gather(None, "the end")  # so that it isn't rank 2's leaving that the others see


@pytest.mark.fault
@only_triton
def test_a_rank_that_stops_between_a_relays_steps_closes_the_group(ranks):
    ranks(3, stop_between_the_steps)


def relay_behind_the_network(world):
    with laid_out(world, "uneven-hosts", env=ALWAYS_RELAY) as group:
        for root in (0, 2):
            xs = inputs(group, (1003,), seed=root)
            assert_equal(cr.broadcast(xs[group.rank].to(group.device, copy=True), group, root), xs[root])


@only_triton
@pytest.mark.parametrize("size", [4])
def test_an_island_relays_a_broadcast_from_another_host(ranks, size):
    ranks(size, relay_behind_the_network)


@pytest.mark.parametrize("rule", [None, rule_for(torch.float32, "sum")], ids=["broadcast", "reduce"])
def test_a_relay_puts_the_message_on_the_roots_link_once_each_way(rule):
    size, root, nbytes = 8, 3, 1_000_004
    call = Exchange("", "", torch.float32, (NOTHING,) * size, (NOTHING,) * size, nbytes, rule, root)
    steps = relay.steps(call, root)
    assert sum(piece.nbytes for step in steps for piece in step.sends) == nbytes
    assert sum(piece.nbytes for step in steps for piece in step.receives) == (nbytes if rule else 0)


@pytest.mark.parametrize("link", [Interconnect.NVLINK, Interconnect.PCIE], ids=str)
def test_with_more_peers_one_shot_ends_sooner_and_a_relay_begins_sooner(link):
    by_size = [choice.default_thresholds(link, size) for size in range(2, 65)]
    for fewer, more in zip(by_size, by_size[1:], strict=False):
        assert fewer.one_shot >= more.one_shot > 0 and fewer.relay > more.relay > 0


def choose_and_call(world, path):
    with on_own_gpus(world, path) as group:
        calls = CheckedCalls(group, 1 << 21 if group.device.type == "cuda" else 1 << 12)
        for kind in calls.kinds if group.device.type == "cuda" else ["all_reduce, rsag_zero_copy"]:
            for _ in range(3):
                calls.make(kind)
        assert not any(calls.wrong().values())
        return [
            choice.on_cuda(nbytes, group.internals.island.link) for nbytes in (1 << 10, 100 << 10, 500 << 10, 2 << 20)
        ]


@only_triton
@pytest.mark.parametrize(
    ("path", "chosen"),
    [
        ("NVL", ["allpair_packet", "allpair_packet", "packet", "rsag_zero_copy"]),
        ("PHB", ["allpair_packet", "packet", "fullmesh", "fullmesh"]),
    ],
)
def test_the_choice_follows_the_link_and_results_stay_right(ranks, path, chosen):
    assert ranks(3, choose_and_call, path) == [chosen] * 3


def reduce_in_place_over_links(world):
    with on_own_gpus(world, "NVL") as group:
        xs = inputs(group, (4096,))
        x = group.empty(4096, torch.float32).copy_(xs[group.rank])
        assert_equal(cr.all_reduce(x, group, algorithm="rsag_zero_copy"), reference.all_reduce(xs))
        check_reductions(group, torch.bfloat16, 2, 32, 64, algorithm="fused")
        check_norm(group, torch.bfloat16, (2, 64), algorithm="fused")


@only_triton
@pytest.mark.parametrize("size", [3, 5])
def test_visiting_peers_in_rotated_order_keeps_the_order_of_the_sum(ranks, size):
    ranks(size, reduce_in_place_over_links)


def test_tuning_finds_the_crossover_and_ignores_noise():
    times = {1000: (1.0, 2.0), 2000: (2.0, 2.02), 4000: (4.0, 2.0), 8000: (8.0, 2.0)}
    assert best_threshold(times, 8000) == (2000, 4.0)
    assert best_threshold(times, 1) == (2000, 2.0)
    assert best_threshold(times, 1500) == (1500, 1.0)


def tune(group):
    before = choice.thresholds(group.internals.island.link)
    briefly = functools.partial(thresholds.measure, seconds=0.001, most_bytes=4096)
    with mock.patch.object(thresholds, "measure", briefly), mock.patch.object(mps, "is_running", lambda: True):
        output = "\n".join(doctor._thresholds(group))
    assert choice.thresholds(group.internals.island.link) == before
    return output


@pytest.mark.gpu
@pytest.mark.slow
@only_triton
def test_doctor_prints_thresholds_that_can_be_set(ranks):
    settings = dict(re.findall(r"export (\w+)=(\d+)", ranks(2, tune)[0]))
    assert list(settings) == [f"CROSSRANK_{name}_BYTES" for name in ("ONE_SHOT", "PACKET", "FUSED_PACKET", "RING")]
    ranks(2, to_and_from_each_root, [(1000, torch.float32)], env=settings)
