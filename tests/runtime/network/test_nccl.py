"""Calls over NCCL, which takes ranks with different host ids for different hosts and then lets them share a GPU."""

import os
import signal
import time

import pytest
import torch
from support import disposable
from support.backends import only_triton
from support.ranks import fresh_group
from support.routing import LAYOUTS, Case, build

import crossrank as cr
from crossrank.cli.checked_calls import CheckedCalls

pytestmark = [pytest.mark.gpu, only_triton]
OWN_PROCESSES = {"FOR_NCCL": "1"}  # it reads its host id once


def over_nccl(world, letters, timeout=None):
    os.environ["NCCL_HOSTID"] = f"host{world.rank}"
    group = fresh_group(world, timeout=timeout, env={"CROSSRANK_HOSTID": letters[world.rank]})
    assert group.internals.network.name == "NCCL"
    return group


def hosts_of(letters):
    return [[rank for rank, letter in enumerate(letters) if letter == host] for host in dict.fromkeys(letters)]


def ones(group, count=8):
    return torch.ones(count, device=group.device)


def line_up(world):
    world.internals.control.gather(None, "line_up()")


def make_every_call(world, letters):
    with over_nccl(world, letters) as group:
        calls = CheckedCalls(group, 1 << 18)
        for kind in [kind for kind in calls.kinds if not kind.startswith("all_reduce,") or "default" in kind] * 3:
            calls.make(kind)
        assert not any(calls.wrong().values())
        x = torch.arange(5 << 20, device=group.device) % 1001.0  # in chunks
        assert torch.equal(cr.all_reduce(x * (group.rank == 1), group), x)
        assert torch.equal(cr.broadcast(x * (group.rank == 1), group, 1), x)


def dispatch_in_every_layout(world, letters):
    with over_nccl(world, letters) as group:
        for layout in LAYOUTS:
            ep = build(group, layout, hidden=2048, max_tokens=12)  # at which ranks exchange their sizes
            Case(ep, 0).round_trip(hosts=hosts_of(letters))
            Case(ep, 1, sizes=[0, 2, 1, 0][: group.size], routing="repeats").round_trip(
                hosts=hosts_of(letters), zero_copy=True
            )


@pytest.mark.parametrize("letters", ["ab", "aabb", "aaab", "abac"])
@pytest.mark.parametrize("program", [make_every_call, dispatch_in_every_layout])
def test_results_are_exact(ranks, letters, program):
    ranks(len(letters), program, letters, env=OWN_PROCESSES)


def capture(call):
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = call()
    return graph, result


def replay_graphs(world, letters):
    with over_nccl(world, letters) as group:
        x, large, ep = ones(group), ones(group, 5 << 20), build(group, "padded", hidden=2048, max_tokens=12)
        sums = capture(lambda: (cr.all_reduce(x.clone(), group), cr.all_reduce(large * x[0], group)))
        cases = [Case(ep, 0, sizes=[size + rank % 2 for rank in range(group.size)]) for size in (1, 7)]

        def round_trip(case):
            batch = case.dispatch()
            return ep.combine(batch.tokens, batch)

        for case in cases:
            round_trip(case)
        trips = [capture(lambda case=case: round_trip(case)) for case in cases]
        for value in range(4):
            x.fill_(value), sums[0].replay()
            assert all(result.eq(value * group.size).all() for result in sums[1])
            for case, (graph, result) in list(zip(cases, trips, strict=True))[:: -1 if value % 2 else 1]:
                case.x.normal_(), case.ids.copy_(case.ids.roll(1, 1)), graph.replay()
                assert torch.equal(result, round_trip(case))
        with ep.batches_up_to(8):
            graph, result = capture(lambda: round_trip(cases[0]))
            graph.replay() if group.rank % 2 else result.copy_(round_trip(cases[0]))
            assert torch.equal(result, round_trip(cases[0]))
            # Rank 0 makes repeated calls while the others haven't begun, and so can't be waiting for them.
            group.synchronize()
            group.rank and line_up(world)
            cr.all_reduce(x, group), round_trip(cases[0])
            group.rank or line_up(world)
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            x += 1
            with pytest.raises(ValueError, match="must have run once"):
                cr.all_gather(x, group)
        assert cr.all_reduce(ones(group), group).eq(group.size).all()


@pytest.mark.parametrize("letters", ["ab", "aabb"])
def test_graphs_replay_among_eager_calls_and_nothing_waits_for_the_host(ranks, letters):
    ranks(len(letters), replay_graphs, letters, env=OWN_PROCESSES)


def disagree(world, letters):
    def reducing(count):
        return lambda group: cr.all_reduce(ones(group, count), group)

    def sending(count):
        return lambda group: cr.all_to_all(ones(group, count * group.size), group)

    pairs = [
        ("[8]", reducing(8), "[9]", reducing(9)),
        ("[8]", reducing(8), "[1048576]", reducing(1 << 20)),
        ("broadcast", lambda group: cr.broadcast(ones(group), group, 0), "all_reduce", reducing(8)),
        ("[4, 4", sending(4), "[5, 5", sending(5)),
    ]
    for usual_text, usual, odd_text, odd in pairs:
        group = over_nccl(world, letters, timeout=60)
        usual(group), odd(group), group.synchronize(), line_up(world)
        result, start = None, time.monotonic()
        with pytest.raises(cr.MismatchError) as caught, group:
            result = odd(group) if group.rank == group.size - 1 else usual(group)
            group.synchronize()
        assert usual_text in str(caught.value) and odd_text in str(caught.value) and time.monotonic() - start < 10
        assert result is None or usual_text == "broadcast" or result.isnan().all()
    assert ones(world).sum() == 8


@pytest.mark.fault
@pytest.mark.parametrize("letters", ["ab", "aabc"])
def test_ranks_that_disagree_are_named(ranks, letters):
    ranks(len(letters), disagree, letters, env=OWN_PROCESSES)


def lose_the_last_rank(world, letters, how):
    group, last = over_nccl(world, letters, timeout=60), world.size - 1
    cr.all_reduce(ones(group), group), group.close()  # which compiles, for longer than the next group may wait
    group = over_nccl(world, letters, timeout=8)
    graph, result = capture(lambda: cr.all_reduce(ones(group), group))
    graph.replay(), group.synchronize(), line_up(world)
    if group.rank == last:
        os.kill(os.getpid(), signal.SIGKILL) if how == "dies" else line_up(world)
        with pytest.raises(cr.StallError), group:
            time.sleep(0.5), group.check()
        return True
    with pytest.raises(cr.PeerLostError if how == "dies" else cr.StallError) as caught, group:
        graph.replay(), graph.replay(), group.synchronize()
    assert (caught.value.rank if how == "dies" else caught.value.ranks) in (last, [last]) and result.isnan().all()
    how == "dies" or line_up(world)
    return bool(ones(world).sum() == 8)


@pytest.mark.fault
@pytest.mark.parametrize(("letters", "how"), [("ab", "dies"), ("aab", "dies"), ("abb", "stalls")])
def test_a_rank_that_dies_or_stalls_ends_a_replay(backend, letters, how):
    results, errors = disposable.attempt(backend, len(letters), lose_the_last_rank, letters, how)
    assert list(results.values()) == [True] * (len(letters) - (how == "dies")), errors
