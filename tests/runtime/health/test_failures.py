"""Ranks that disagree, die, stall or are interrupted, on each transport."""

import concurrent.futures
import contextlib
import gc
import logging.handlers
import os
import select
import signal
import threading
import time
from unittest import mock

import pytest
import torch
from support import disposable
from support.backends import only_numba
from support.layouts import laid_out, on_backends
from support.ranks import fresh_group

import crossrank as cr
from crossrank.runtime.connect.control import Control
from crossrank.runtime.network.steps import Mark
from crossrank.toolchain import target

pytestmark = pytest.mark.fault
LAYOUTS = ["p2p", "shm", "net", "two-hosts"]


@contextlib.contextmanager
def raises_promptly(kind, group, seconds=0.0):
    """Within a second of `seconds`. Afterwards the device must still work."""
    gc.disable()  # four ranks' full collections take half a second on two cores
    start = time.monotonic()
    try:
        with pytest.raises(kind) as caught:
            yield caught
            group.synchronize()
    finally:
        gc.enable()
    slack = 20 if target.triton_on_cpu else 1  # the interpreter takes about that long over one kernel
    assert time.monotonic() - start < seconds + slack
    assert torch.ones(3, device=group.device).sum() == 3


def ones(group, count=8, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=group.device)


def warm(group):
    cr.all_reduce(ones(group), group)
    group.synchronize()


def line_up(group):
    group.internals.control.gather(None, "line_up()")


def reducing(count, dtype=torch.float32, op="sum", accum=None):
    return lambda group: cr.all_reduce(ones(group, count, dtype), group, op, accum=accum)


def broadcasting(root):
    return lambda group: cr.broadcast(ones(group), group, root)


# The last rank makes the second call.
MISMATCHES = [
    ("[0]", reducing(0), "[8]", reducing(8)),
    ("sum", reducing(8), "max", reducing(8, op="max")),
    ("broadcast", broadcasting(0), "all_reduce", reducing(8)),
    ("[409600]", reducing(409_600), "[409598]", reducing(409_598)),
    ("[4]", reducing(4), "[1048576]", reducing(1_048_576)),
    ("float32", reducing(8), "int32", reducing(8, torch.int32)),
    ("root=0", broadcasting(0), "root=3", broadcasting(3)),
    ("all_reduce", reducing(8), "empty", lambda group: group.empty(8)),
    ("accum=float32", reducing(8, torch.float16), "accum=float16", reducing(8, torch.float16, accum=torch.float16)),
    ("root=0", lambda g: cr.reduce(ones(g, 8), g, 0), "root=1", lambda g: cr.reduce(ones(g, 8), g, 1)),
]


def check_mismatches(world, layout, cases):
    for usual_words, usual, odd_words, odd in cases:
        with laid_out(world, layout) as group:
            usual(group), odd(group), group.synchronize(), line_up(world)
            with raises_promptly(cr.MismatchError, group) as caught:
                (odd if group.rank == 3 else usual)(group)
            calls = caught.value.calls
            assert usual_words in calls[0] and odd_words in calls[3] and calls[0] == calls[1] == calls[2]
            assert calls[0] in str(caught.value) and calls[3] in str(caught.value)
            with pytest.raises(cr.MismatchError):
                cr.barrier(group)


@on_backends(LAYOUTS, gpu=LAYOUTS, interpreter=["p2p"])
def test_different_calls_raise_on_every_rank_and_show_both(ranks, backend, layout):
    ranks(
        4, check_mismatches, layout, MISMATCHES[: None if backend.name == "numba" else 1 if backend.interpreted else 3]
    )


def check_counts_and_messages(world, layout):
    with laid_out(world, layout) as group, pytest.raises(cr.MismatchError, match=r"recv_counts=\[2, 1, 1, 1\]"):
        cr.all_to_all(ones(group, 4), group, [1] * 4, [2 if group.rank == 3 else 1, 1, 1, 1])
    with laid_out(world, layout) as group, pytest.raises(cr.MismatchError) as caught:
        if group.rank == 0:
            cr.send(ones(group, 8), group, 3)
        if group.rank == 3:
            cr.recv(ones(group, 1 << 20), group, 0)
        cr.barrier(group)
    assert "[8]" in caught.value.calls[0] and "[1048576]" in caught.value.calls[3]


@only_numba
@pytest.mark.parametrize("layout", LAYOUTS)
def test_counts_and_messages_that_differ_are_mismatches(ranks, layout):
    ranks(4, check_counts_and_messages, layout)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def lose_a_rank(world, layout, victim, how):
    group = laid_out(world, layout)
    warm(group)
    x = ones(group, 1 << 21 if how == "in a call" else 8)
    pids = world.internals.control.gather(os.getpid(), "pids")
    if group.rank == victim and how == "with a forked child":
        survivor = os.pidfd_open(pids[1])
        if os.fork() == 0:
            select.select([survivor], [], [], 3)
            os._exit(0)
    line_up(world)
    if group.rank == victim:
        if how == "in a call":
            threading.Timer(0.05, die).start()
        else:
            os._exit(0) if how == "exits" else die()
    with raises_promptly(cr.PeerLostError, group, 0.05) as caught:
        cr.all_reduce(x, group)
        while how == "in a call":
            cr.all_reduce(x.fill_(1), group)
    return caught.value.rank, str(caught.value)


DEATHS = [(0, "between calls"), (2, "exits"), (0, "in a call"), (3, "in a call"), (2, "with a forked child")]


# On a GPU, a process must not be killed or forked while its kernels run.
@on_backends(
    [(layout, *death) for layout in LAYOUTS for death in DEATHS],
    gpu=[("p2p", *DEATHS[0]), ("p2p", *DEATHS[1]), ("shm", *DEATHS[1]), ("net", *DEATHS[0])],
    interpreter=[("p2p", *DEATHS[0])],
    names="layout,victim,how",
)
def test_a_lost_rank_is_named_on_every_survivor(backend, layout, victim, how):
    results, errors = disposable.attempt(backend, 4, lose_a_rank, layout, victim, how)
    assert list(errors) == [victim], errors
    for rank, message in results.values():
        assert rank == victim and f"rank {victim}" in message and "all_reduce(float32[" in message


def lose_a_rank_in_set_up(world, layout, victim, messages):
    """The victim dies just before it would send its nth control message of the new group."""
    send, left = Control.send, [messages]

    def counting(control, *args, **options):
        left[0] -= 1
        die() if left[0] < 0 else send(control, *args, **options)

    if world.rank == victim:
        Control.send = counting
    with pytest.raises((cr.PeerLostError, cr.StallError)) as caught, laid_out(world, layout, timeout=3) as group:
        while True:
            cr.barrier(group) if group.rank != victim else die()
    return getattr(caught.value, "ranks", None) or [caught.value.rank]


@only_numba
@pytest.mark.parametrize(
    ("layout", "victim", "messages"),
    [
        ("p2p", 0, 0),
        ("p2p", 0, 10),
        ("p2p", 2, 16),
        ("two-hosts", 0, 7),
        ("two-hosts", 3, 21),
        ("net", 1, 12),
        ("net", 0, 15),
    ],
)
def test_a_rank_lost_during_set_up_is_named(backend, layout, victim, messages):
    results, errors = disposable.attempt(backend, 4, lose_a_rank_in_set_up, layout, victim, messages)
    assert list(errors) == [victim], errors
    assert list(results.values()) == [[victim]] * 3


def fail_while_a_rank_still_forms(world, layout):
    """Rank 2 is slow to send to rank 3, which it does last, so ranks 0 and 1 reach their first call well before."""
    send = Control.send

    def slowly(control, peer, *args, **options):
        time.sleep(0.1 * (world.rank == 2 and peer == 3))
        send(control, peer, *args, **options)

    with mock.patch.object(Control, "send", slowly):
        group = laid_out(world, layout)
    with group, pytest.raises(cr.MismatchError, match=r"float32\[16\]"):
        if group.rank == 0:
            cr.send(ones(group, 8), group, 1)
        if group.rank == 1:
            cr.recv(ones(group, 16), group, 0)
        cr.barrier(group)


@only_numba
@pytest.mark.parametrize("layout", ["shm", "two-hosts"])
def test_a_first_call_that_fails_leaves_slower_ranks_their_group(ranks, layout):
    ranks(4, fail_while_a_rank_still_forms, layout)


def leave_after_last_call(world, layout, root):
    group = laid_out(world, layout)
    x = torch.full((1 << 20,), float(group.rank))
    if group.rank == 3:  # each of its steps comes late
        signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.004))
        signal.setitimer(signal.ITIMER_REAL, 0.005, 0.005)
    cr.broadcast(x, group, root)
    if group.rank != 3:
        os._exit(0)
    signal.setitimer(signal.ITIMER_REAL, 0)
    time.sleep(0.2)
    group.close()
    return x.unique().tolist()


@only_numba
@pytest.mark.parametrize("layout", LAYOUTS)
def test_leaving_right_after_the_last_call_is_no_failure(backend, layout):
    results, errors = disposable.attempt(backend, 4, leave_after_last_call, layout, 1)
    assert results == {3: [1.0]}, errors


def stall(world, layout, how):
    with laid_out(world, layout) as group:
        warm(group)  # with the long timeout, since it may compile
    pids, timeout = world.internals.control.gather(os.getpid(), "pids"), 1.5
    with laid_out(world, layout, timeout=timeout) as group:
        warm(group)
        if group.rank != 2:
            try:
                with raises_promptly(cr.StallError, group, timeout) as caught:
                    cr.all_reduce(ones(group), group)
            finally:
                os.kill(pids[2], signal.SIGCONT)
            assert caught.value.ranks == [2] and "rank 2 in all_reduce(float32[8]" in str(caught.value)
        elif how == "stopped":
            os.kill(os.getpid(), signal.SIGSTOP)
        line_up(world)
        with pytest.raises(cr.StallError):  # the group has closed on the late rank too
            warm(group)


STALLS = [("p2p", "stopped"), ("shm", "absent"), ("net", "stopped"), ("two-hosts", "absent")]


@on_backends(STALLS, gpu=STALLS[:2], names="layout,how")
def test_a_stalled_rank_is_named_with_the_call(backend, layout, how):
    assert not disposable.attempt(backend, 4, stall, layout, how)[1]


def only_begin_an_all_reduce(group):
    group.internals.network.mark(Mark(group.internals.island.sign("all_reduce(float32[8], op=sum, accum=float32)")))


def stop_while_data_moves(world):
    pids, group = world.internals.control.gather(os.getpid(), "pids"), laid_out(world, "net", timeout=1.5)
    if group.rank == 2:
        only_begin_an_all_reduce(group)
        os.kill(os.getpid(), signal.SIGSTOP)
        return
    with contextlib.ExitStack() as stack:
        stack.callback(os.kill, pids[2], signal.SIGCONT)
        stack.callback(world.internals.control.gather, None, "the waits' end", [0, 1, 3])
        with raises_promptly(cr.StallError, group, 1.5) as caught:
            cr.all_reduce(ones(group), group)
        group.close()
        assert caught.value.ranks == [2]
        assert not any(thread.name == "crossrank network" for thread in threading.enumerate())


@only_numba
def test_a_rank_that_stops_while_data_moves_leaves_no_wait_in_gloo(backend):
    assert not disposable.attempt(backend, 4, stop_while_data_moves)[1]


def stop_after_the_island_has_agreed(world):
    pids, group = world.internals.control.gather(os.getpid(), "pids"), laid_out(world, "two-hosts", timeout=1.5)
    warm(group)
    if group.rank == 3:
        group.internals.network._engine.post = lambda transfer: os.kill(os.getpid(), signal.SIGSTOP) or os._exit(0)
    with raises_promptly(cr.StallError, group, 1.5) as caught:
        cr.all_reduce(ones(group, 4096), group)
    world.internals.control.gather(None, "the waits' end", [0, 1, 2])
    group.rank or os.kill(pids[3], signal.SIGCONT), group.close()
    return caught.value.ranks


@only_numba
def test_a_stall_in_the_middle_of_a_call_names_no_rank_that_only_waits(backend):
    assert disposable.attempt(backend, 4, stop_after_the_island_has_agreed)[0] == dict.fromkeys(range(3), [3])


def interrupt(world, layout, call):
    group = laid_out(world, layout)
    warm(group)
    if call == "recv":  # a Ctrl-C while its kernel compiles would end no wait, and leave the group open
        if group.rank in (0, 3):
            cr.send(ones(group), group, 0) if group.rank else cr.recv(ones(group), group, 3)
        group.synchronize(), line_up(world)
    if group.rank == 1 and call == "in Gloo":
        only_begin_an_all_reduce(group)
    if group.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with raises_promptly(KeyboardInterrupt, group, 0.2):
            cr.recv(ones(group), group, 3) if call == "recv" else cr.all_reduce(ones(group), group)
    elif group.rank > 1:
        with raises_promptly(cr.PeerLostError, group, 0.2) as caught:
            cr.all_reduce(ones(group), group)
        assert caught.value.rank == 0 and "interrupted" in str(caught.value)
    line_up(world)
    with contextlib.suppress(cr.PeerLostError):
        group.close()


WAITS = [*((layout, "all_reduce") for layout in LAYOUTS), ("net", "in Gloo"), ("net", "recv"), ("p2p", "recv")]


@on_backends(WAITS, gpu=[WAITS[0], *WAITS[-3:]], names="layout,call")
def test_ctrl_c_ends_a_wait_for_a_stuck_peer(ranks, layout, call):
    ranks(4, interrupt, layout, call)


LONG_WAITS = [
    ("p2p", lambda group: (cr.all_reduce(ones(group), group), group.synchronize())),
    ("two-hosts", lambda group: cr.all_reduce(ones(group), group)),
    ("p2p", lambda group: fresh_group(group).close()),
    ("net", lambda group: cr.sendrecv(ones(group), ones(group), group, 3 - group.rank, 3 - group.rank)),
]


def wait_long(world, waits):
    """All the waits at once, in a thread and a group each."""
    groups = [laid_out(world, layout) for layout, _ in waits]
    warm(groups[0]), line_up(world)
    logging.getLogger("crossrank").addHandler(handler := logging.handlers.BufferingHandler(100))
    time.sleep(11.5 if world.rank == 3 else 0)
    with concurrent.futures.ThreadPoolExecutor(len(waits)) as threads:
        for job in [threads.submit(call, group) for (_, call), group in zip(waits, groups, strict=True)]:
            job.result()
    logging.getLogger("crossrank").removeHandler(handler)
    for group in groups:
        group.close()
    return sorted(record.getMessage() for record in handler.buffer)


@on_backends([4], gpu=[1], names="count")
def test_a_long_wait_is_logged_once_with_the_rank_and_the_call(ranks, count):
    first, *_, last = ranks(4, wait_long, LONG_WAITS[:count])
    calls = ["all_reduce(float32[8], op=sum, accum=float32)"] * 2 + ["fresh_group()", "recv(float32[8], src=3)"]
    assert first == [f"rank 0 has waited 10 s for rank 3 in {call}" for call in calls[:count]]
    assert last == []
