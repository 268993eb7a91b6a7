"""The ranks that are left form a new group."""

import contextlib
import itertools
import json
import os
import random
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from support import disposable, routing
from support.backends import CPU
from support.layouts import LAYOUTS, laid_out, on_backends
from support.ranks import send_by_value

import crossrank as cr
from crossrank.cli.checked_calls import CheckedCalls
from crossrank.launch import pool_rank
from crossrank.runtime.network.engines import ControlStore
from crossrank.runtime.network.workers import Workers

pytestmark = pytest.mark.fault


def join(world, layout, timeout=None):
    hosts, settings = LAYOUTS[layout]
    os.environ.update(CROSSRANK_HOSTID=hosts[world.rank], **settings[world.rank])
    return laid_out(world, layout, timeout=timeout)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def total(group, count=8):
    x = cr.all_reduce(torch.ones(count, device=group.device), group)
    group.synchronize()
    return x[0].item()


def check_everything(group):
    if routing.is_interpreted(group):
        assert total(group) == group.size
        return
    calls = CheckedCalls(group, 1 << 16)
    for kind in calls.kinds:
        calls.make(kind)
    assert not any(calls.wrong().values())
    for layout in routing.LAYOUTS:
        routing.Case(routing.build(group, layout)).round_trip(hosts=group.internals.topology.hosts)


def held_after(world, layout, use):
    with join(world, layout) as group:
        use(group)
    del group
    return disposable.held()


def lose_two(world, layout):
    before, group, notes = held_after(world, layout, check_everything), join(world, layout), []
    for victim in 0, 1:
        group.internals.gather(None, "the line-up")
        start = time.monotonic()
        if group.rank == victim:
            die()
        with pytest.raises(cr.PeerLostError):
            total(group)
        old, group = group, group.regroup()
        notes.append((group.rank, group.previous_ranks, time.monotonic() - start))
        check_everything(group)
        with pytest.raises(ValueError, match="closed"):
            old.regroup()
    group.close()
    del old, group
    assert disposable.held() == before
    return notes


@on_backends(["p2p", "two-hosts"], gpu=["p2p", "two-hosts"], interpreter=["p2p"])
def test_rank_0_dies_and_then_another(backend, layout, record_property):
    first, one, second, three = disposable.outlast(backend, 4, lose_two, layout)
    for outcome in one, three:
        if isinstance(outcome, BaseException):
            raise outcome
    assert (type(first), first.rank, type(second), second.rank) == (cr.PeerLostError, 0, cr.PeerLostError, 2)
    assert [note[:2] for note in one] == [(0, [1, 2, 3]), (0, [0, 2])]
    assert [note[:2] for note in three] == [(2, [1, 2, 3]), (1, [0, 2])]
    record_property("seconds", max(note[2] for note in one + three))


def sleep_through(world, layout, flag):
    total(world)
    group = join(world, layout, timeout=2)
    mine = group.empty(1000).fill_(1)
    total(group), world.close()
    if group.rank == 1:
        while not flag.exists():
            time.sleep(0.01)
        mine.fill_(torch.nan)
        with pytest.raises(cr.Error):
            cr.all_reduce(mine, group)
        return group.regroup()
    with pytest.raises(cr.StallError):
        total(group)
    with group.regroup() as group:
        flag.touch()
        assert {total(group, 1000) for _ in range(300)} == {3}
        return group.previous_ranks


@pytest.mark.parametrize("layout", ["p2p", "two-hosts"])
def test_a_stalled_rank_is_left_out_and_told_so(layout, tmp_path):
    outcomes = disposable.outlast(CPU, 4, sleep_through, layout, tmp_path / "regrouped")
    late = outcomes.pop(1)
    assert outcomes == [[0, 2, 3]] * 3
    assert isinstance(late, cr.RegroupError) and "left out" in str(late)


def come_late(group):
    with contextlib.suppress(cr.StallError):  # rank 0 may be ahead
        total(group)
    if group.rank == 0:
        group.internals.health.abort(cr.StallError([1, 2], "ranks 1 and 2 are slow"))
    else:
        time.sleep(2.5)
    return group.regroup().previous_ranks


def test_an_early_rank_does_not_leave_out_the_majority():
    assert disposable.outlast(CPU, 3, come_late) == [[0, 1, 2]] * 3


def test_a_job_that_comes_after_the_close_leaves_no_thread():
    (workers := Workers()).close()
    before = set(threading.enumerate())
    assert workers.start(lambda: None).wait(5)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


def fail_an_allocation(world):
    before = held_after(world, "p2p", total)
    with join(world, "p2p") as group:
        answers = [[[], []], cr.PeerLostError(1, "rank 1 has left")]  # the memory is mapped between the two
        with mock.patch.object(group.internals.island.heap, "gather", side_effect=answers):
            with pytest.raises(cr.PeerLostError):
                group.internals.island.heap.allocate(64, "a test")
    del group, answers
    return disposable.held() == before


def test_an_allocation_that_fails_half_way_leaves_no_memory():
    assert disposable.outlast(CPU, 2, fail_an_allocation) == [True, True]


def die_while_connecting(world, victim):
    def publish_and_die(*arguments, publish=ControlStore.set):
        publish(*arguments)
        time.sleep(0.2)
        die()

    before = held_after(world, "two-hosts", total)
    with mock.patch.object(ControlStore, "set", publish_and_die if world.rank == victim else ControlStore.set):
        with pytest.raises(cr.Error):
            total(join(world, "two-hosts", timeout=6))
    end = time.monotonic() + 6 + 3
    while disposable.held()[1] > before[1] and time.monotonic() < end:
        time.sleep(0.1)
    return disposable.held()[1] <= before[1]


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 3])
def test_a_death_during_gloos_set_up_keeps_no_thread_past_the_timeout(victim):
    outcomes = disposable.outlast(CPU, 4, die_while_connecting, victim)
    assert isinstance(outcomes.pop(victim), cr.PeerLostError) and outcomes == [True] * 3


def disagree(group):
    with pytest.raises(cr.MismatchError):
        total(group, 8 + group.rank)
    with pytest.raises(ValueError, match="timeout"):
        group.regroup(timeout=0)
    group = group.regroup()
    return group.previous_ranks, total(group)


def test_after_a_mismatch_every_rank_is_left():
    assert disposable.outlast(CPU, 3, disagree) == [([0, 1, 2], 3)] * 3


def raise_on_rank_1(group):
    if group.rank == 1:
        raise KeyError("mine")
    with pytest.raises(cr.PeerLostError):
        total(group)
    return total(group.regroup())


def test_launch_lets_the_others_go_on():
    first, error, last = cr.launch(send_by_value(raise_on_rank_1), 3, device="cpu", survive=True)
    assert first == last == 2 and isinstance(error, KeyError)


def test_the_command_lets_the_others_go_on(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import contextlib, os, torch, crossrank as cr\n"
        "group = cr.init('cpu')\n"
        "with contextlib.suppress(cr.Error): group.internals.gather(None, 'the start')\n"
        "if group.rank == 0: os._exit(3)\n"
        "group = group.regroup()\n"
        "print('sum', cr.all_reduce(torch.ones(1), group).item())\n"
    )
    status, output = disposable.command("run", "-n", 3, "--survive", program)
    assert status == 0 and output.count("2.0") == 2 and "rank 0" in output


def work_through_faults(world, layout, timeout, seconds, folder):
    """Notes each group that it forms, and each wrong result, in a file that outlives it."""
    before, group = held_after(world, layout, total), join(world, layout, timeout)
    world.internals.control.gather(None, "the start")
    world.internals.health.raised = True  # so that it takes no notice of what follows
    pool_rank.emit(None)
    end, members = time.monotonic() + seconds, list(range(4))
    with open(folder / str(world.rank), "w", buffering=1) as notes:
        while True:
            try:
                calls = CheckedCalls(group, 1 << 14, seed=len(members))
                while not cr.all_reduce(torch.tensor([time.monotonic() > end]).int(), group, "max"):
                    calls.make()
                    if wrong := [kind for kind, count in calls._wrong.items() if count]:
                        print(json.dumps({"wrong": wrong}), file=notes)
                break
            except (cr.PeerLostError, cr.StallError):
                calls = None
            group = group.regroup()
            members = [members[rank] for rank in group.previous_ranks]
            print(json.dumps({"round": group.internals.membership.round, "members": members}), file=notes)
    group.close()
    del group, calls
    end = time.monotonic() + timeout + 5  # Gloo's wait for a connection from a dead rank can't be cut short
    while disposable.held()[1] > before[1] and time.monotonic() < end:
        time.sleep(0.1)
    return members if disposable.held() == before else f"it holds {disposable.held()}, and held {before}"


def faults_of(seed):
    """The later faults tend to fall into the regrouping that the first one causes."""
    choices, signals, moment = random.Random(seed), [], 0.0
    stops = seed % 3 == 0
    for rank in choices.sample(range(4), choices.randint(1, 3)):
        moment += choices.uniform(0, 0.1)
        if stops and choices.random() < 0.7:
            pause = choices.choice([0.2, 0.5, 1.1, 2]) * choices.uniform(0.8, 1.2)
            signals += [(moment, rank, signal.SIGSTOP), (moment + pause, rank, signal.SIGCONT)]
            moment += choices.choice([0, 0.5])
        else:
            signals.append((moment, rank, signal.SIGKILL))
    return signals, stops


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed > 5)) for seed in range(300)])
def test_ranks_are_killed_and_stopped_at_random_moments(seed, tmp_path):
    layout, (signals, stops) = ("p2p", "two-hosts")[seed % 2], faults_of(seed)
    arguments = layout, 0.5 if stops else 60, max(signals)[0] + 0.1 if not stops else 0.7, tmp_path
    try:
        outcomes = disposable.outlast(CPU, 4, work_through_faults, *arguments, signals=signals)
    except cr.RegroupError as error:
        outcomes = [error] * 4
    notes = [json.loads(line) for file in tmp_path.iterdir() for line in file.read_text().splitlines()]
    assert not [note for note in notes if "wrong" in note]
    for first, second in itertools.product(notes, notes):
        assert first["round"] > second["round"] or set(first["members"]) >= set(second["members"]), notes
    killed = {rank for _, rank, number in signals if number == signal.SIGKILL}
    may_give_up = stops or (layout == "two-hosts" and len(killed) > 1)  # a host that has gone can't vouch for its ranks
    for rank, outcome in enumerate(outcomes):
        excused = isinstance(outcome, cr.RegroupError) and may_give_up
        excused |= isinstance(outcome, cr.PeerLostError) and rank in killed
        assert excused or isinstance(outcome, list), outcomes
        assert stops or excused or set(outcome) >= set(range(4)) - killed or rank in killed, outcomes
