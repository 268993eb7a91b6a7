"""Forks, threads and signal handlers around a group, and errors in a subgroup."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from support import disposable
from support.backends import CPU, on_real_devices, only_numba
from support.ranks import environment, fresh_group

import crossrank as cr

on_both_layouts = pytest.mark.parametrize("hosts", ["aa", "ab"])


def on_hosts(world, hosts):
    return fresh_group(world, env={"CROSSRANK_HOSTID": hosts[world.rank]})


def calls_on(group):
    """Each kind of call, as a function of no arguments that checks its result. It has run already."""
    x, weight = torch.ones(2, 16, device=group.device), torch.ones(16, 16, device=group.device)
    ep = cr.ExpertParallel(group, num_experts=2, hidden=16, top_k=2, max_tokens=2, dtype=torch.float32)
    ids, weights = torch.tensor([[0, 1]] * 2, device=group.device), torch.ones(2, 2, device=group.device)

    def round_trip():
        batch = ep.dispatch(x, ids, weights)
        return ep.combine(batch.tokens, batch)

    calls = {
        "all_reduce": lambda: cr.all_reduce(x.clone(), group),
        "all_gather": lambda: cr.all_gather(x, group) * 2,
        "fused": lambda: cr.matmul_all_reduce(x, weight, group) / 16,
        "dispatch": round_trip,
        "sendrecv": lambda: cr.sendrecv(x, torch.empty_like(x), group, 1 - group.rank, 1 - group.rank) * 2,
        "empty": lambda: group.empty(4).fill_(2),
    }

    def checked(call):
        def run():
            result = call()
            group.synchronize()
            assert result.eq(2).all()

        run(), run()
        return run

    return {name: checked(call) for name, call in calls.items()}


def call_in_a_loaders_worker(world, hosts):
    with on_hosts(world, hosts) as group:
        calls, x = list(calls_on(group).values()), torch.ones(2, 16, device=group.device)
        cr.all_reduce(x, group), cr.all_reduce(x, group)
        tried = [lambda: cr.all_reduce(x, group), lambda: cr.barrier(group), group.synchronize, lambda: group.split(0)]

        def refusal(call):
            with pytest.raises(ValueError, match="a fork of it can't"):
                call[0]()
            group.close()
            return 1

        batches = tried + calls * (group.device.type == "cpu")  # PyTorch's own CUDA calls refuse a fork
        loader = torch.utils.data.DataLoader(batches, num_workers=1, collate_fn=refusal, multiprocessing_context="fork")
        assert sum(loader) == len(batches)
        for call in calls:
            call()


@on_real_devices
@on_both_layouts
def test_a_forked_worker_is_refused_and_the_parent_goes_on(ranks, hosts):
    ranks(2, call_in_a_loaders_worker, hosts)


def call_from_threads(world, hosts):
    with on_hosts(world, hosts) as group, ThreadPoolExecutor(4) as threads:
        for name, call in calls_on(group).items():
            if name != "dispatch":  # whose two calls would have to interleave alike on both ranks
                list(threads.map(lambda _, call=call: call(), range(40)))
        ep = cr.ExpertParallel(group, num_experts=2, hidden=16, top_k=1, max_tokens=1, dtype=torch.float32)
        x, ids = torch.ones(1, 16, device=group.device), torch.tensor([[1 - group.rank]], device=group.device)
        assert all(batch.tokens[0, 0].eq(1).all() for batch in list(threads.map(ep.dispatch, [x] * 40, [ids] * 40)))

        def reduce(value):
            return cr.all_reduce(torch.full((300_000,), value, device=group.device), group).unique().tolist()

        reduce(0.0), reduce(0.0)
        if group.rank:
            time.sleep(0.5)
            return [reduce(value) for value in (1.0, 2.0, 3.0)]
        waiting = [(threads.submit(reduce, value), time.sleep(0.1))[0] for value in (1.0, 2.0, 3.0)]
        return [each.result() for each in waiting]


@on_real_devices
@on_both_layouts
def test_calls_from_several_threads_are_made_in_order(ranks, hosts):
    assert ranks(2, call_from_threads, hosts) == [[[2], [4], [6]]] * 2


def call_from_a_handler(world, hosts):
    with on_hosts(world, hosts) as group:
        calls, refusals = calls_on(group), []
        for call in calls.values():

            def handler(*_, call=call):
                with pytest.raises(ValueError, match="signal handler") as caught:
                    call()
                refusals.append(caught)

            before = signal.signal(signal.SIGALRM, handler)
            time.sleep(0.25) if group.rank else signal.setitimer(signal.ITIMER_REAL, 0.05)
            call()
            signal.signal(signal.SIGALRM, before)
            cr.barrier(group)
        assert len(refusals) == (0 if group.rank else len(calls))


@only_numba
@on_both_layouts
def test_a_signal_handler_is_refused_within_a_call(ranks, hosts):
    ranks(2, call_from_a_handler, hosts)


def close_while_waiting(world, hosts, by_signal):
    for name in "all_reduce", "fused", "dispatch", "sendrecv", "empty":
        group = on_hosts(world, hosts)
        call, start = calls_on(group)[name], time.monotonic()
        world.internals.control.gather(None, "lining up")
        if group.rank == 0:
            closer, before = threading.Timer(0.1, group.close), signal.getsignal(signal.SIGALRM)
            signal.signal(signal.SIGALRM, lambda *_, group=group: group.close())
            signal.setitimer(signal.ITIMER_REAL, 0.1) if by_signal else closer.start()
            start = time.monotonic()
            with pytest.raises(cr.PeerLostError, match=r"by close\(\)"):
                call()
            assert time.monotonic() - start < 5
            signal.signal(signal.SIGALRM, before)
            by_signal or closer.join()
        world.internals.control.gather(None, "lining up")
        with pytest.raises(cr.PeerLostError), group:
            call()


@pytest.mark.fault
@on_real_devices
@on_both_layouts
@pytest.mark.parametrize("by_signal", [False, True])
def test_closing_ends_a_wait_with_an_error(ranks, hosts, by_signal):
    ranks(2, close_while_waiting, hosts, by_signal)


def die_in_a_subgroup(world):
    pair, x = world.split(world.rank // 2), torch.ones(1, device=world.device)
    cr.all_reduce(x, pair), cr.all_reduce(x, world), world.synchronize()
    world.internals.control.gather(None, "lining up")
    if world.rank == 3:
        os.kill(os.getpid(), signal.SIGKILL)
    if world.rank < 2:
        time.sleep(1)  # until rank 2 has left as well
    group = pair if world.rank == 2 else world
    cr.all_reduce(x, group), group.synchronize()


@pytest.mark.fault
@on_real_devices
def test_a_subgroups_error_names_the_jobs_rank_and_no_healthy_one(backend):
    errors = disposable.attempt(backend, 4, die_in_a_subgroup)[1]
    assert (errors[2].rank, errors[2].job_rank) == (1, 3)
    assert str(errors[2]).startswith("rank 1 (rank 3 of the job) has left")
    for rank in 0, 1:
        assert (errors[rank].rank, errors[rank].job_rank) == (3, 3) and str(errors[rank]).startswith("rank 3 has left")


def disagree_in_a_subgroup(world):
    if (pair := world.split(0 if world.rank else None)) is not None:
        with pytest.raises(cr.MismatchError, match=r"rank 1 \(rank 2 of the job\): all_reduce\(float32\[2\]"), pair:
            cr.all_reduce(torch.ones(world.rank), pair)


@only_numba
def test_a_mismatch_in_a_subgroup_shows_the_jobs_ranks(ranks):
    ranks(3, disagree_in_a_subgroup)


def join_a_stopped_store(moment):
    ours, theirs = os.pipe()
    if (server := os.fork()) == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        os.write(theirs, str(store.port).encode())
        time.sleep(30), os._exit(0)
    place = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": os.read(ours, 8).decode()}
    try:
        (timer := threading.Timer(moment, os.kill, (server, signal.SIGSTOP))).start()
        moment or timer.join()
        start = time.monotonic()
        with environment(place), pytest.raises(cr.StallError, match="store doesn't answer") as caught:
            cr.init("cpu", timeout=1)
        return caught.value.ranks, time.monotonic() - start
    finally:
        os.kill(server, signal.SIGKILL), os.waitpid(server, 0)


@pytest.mark.fault
@pytest.mark.parametrize("moment", [0, 0.4])
def test_a_stopped_store_gives_an_error_in_time(moment):
    results, errors = disposable.attempt(CPU, 1, lambda group: join_a_stopped_store(moment))
    assert not errors and results[0][0] == [0] and results[0][1] < 3
