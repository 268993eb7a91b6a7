"""Seeded random programs on several hosts, in which a rank may make another call than the rest, or die."""

import os
import random
import signal
import threading

import pytest
import torch
from support import disposable
from support.backends import CPU
from support.ranks import fresh_group

import crossrank as cr
from crossrank.cli.checked_calls import CheckedCalls

pytestmark = pytest.mark.fault
HOSTS = ["ab", "aabb", "aaab", "aabc"]
PROGRAMS_IN_A_JOB = 10  # of which the last ends with a death


def run_program(world, hosts, seed, dies):
    choices = random.Random(seed)
    hosts, odd_one = "".join(choices.sample(hosts, len(hosts))), choices.randrange(world.size)
    group = fresh_group(world, timeout=60, env={"CROSSRANK_HOSTID": hosts[world.rank]})
    calls, x = CheckedCalls(group, 4096, seed=seed), torch.ones(7777)
    cr.all_reduce(x, group)  # so that the odd call may be an old plan among new ones
    world.internals.control.gather(None, "the start")
    ordered, delay, disagrees = [kind for kind in calls.kinds if kind != "sendrecv"], choices.random() / 20, seed % 2
    error = None
    try:
        if dies and group.rank == odd_one:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        for _ in range(100_000 if dies else choices.randint(1, 12)):
            calls.make()
        world.internals.control.gather(None, "the last right call")
        if disagrees:
            kind = choices.choice(ordered)
            cr.all_reduce(x, group) if group.rank == odd_one else calls.make(kind)
    except cr.Error as caught:
        error = caught
    assert not any(calls._wrong.values()), seed
    if dies:
        assert isinstance(error, cr.PeerLostError) and error.rank == odd_one, (seed, error)
    elif disagrees:
        assert isinstance(error, cr.MismatchError) and "[7777]" in error.calls[odd_one], (seed, error)
    else:
        assert error is None, (seed, error)
    group.close()


def run_job(world, hosts, first_seed):
    for index in range(PROGRAMS_IN_A_JOB):
        run_program(world, hosts, first_seed + index, index == PROGRAMS_IN_A_JOB - 1)


@pytest.mark.parametrize(
    "job", [pytest.param(job, marks=[pytest.mark.slow] * (job >= len(HOSTS))) for job in range(100)]
)
def test_no_wrong_result_hang_or_abort(job):
    hosts = HOSTS[job % len(HOSTS)]
    results, errors = disposable.attempt(CPU, len(hosts), run_job, hosts, job * PROGRAMS_IN_A_JOB)
    assert len(results) == len(hosts) - 1 and ["SIGKILL" in str(error) for error in errors.values()] == [True], errors
