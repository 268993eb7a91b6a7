"""`launch` and its pool: results, failures, and that nothing is left behind."""

import contextlib
import os
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from support import disposable
from support.backends import CPU
from support.ranks import send_by_value

import crossrank as cr
from crossrank.launch import mps
from crossrank.launch.pool import RankPool
from crossrank.launch.pool_rank import emit


def fail_on_rank_1(group, folder):
    (folder / str(os.getpid())).touch(), (folder / str(os.getppid())).touch()
    cr.barrier(group)
    if group.rank == 1:
        raise LookupError("no such thing")
    cr.barrier(group)


def test_a_rank_that_raises_gives_its_traceback_and_leaves_no_process(tmp_path):
    with pytest.raises(LookupError, match="no such thing") as caught:
        cr.launch(send_by_value(fail_on_rank_1), 3, tmp_path, device="cpu")
    assert "Raised in rank 1" in caught.value.__notes__[0] and "in fail_on_rank_1" in caught.value.__notes__[0]
    disposable.assert_all_end([int(path.name) for path in tmp_path.iterdir()], 0)


@pytest.mark.parametrize(
    ("arguments", "options", "kind", "words"),
    [
        ((print, 0), {}, ValueError, "from 1 to 64"),
        ((print, 65), {}, ValueError, "from 1 to 64"),
        ((print, 2.5), {}, TypeError, "integer"),
        ((2, print), {}, TypeError, "callable"),
        ((print, 2), {"device": "tpu"}, ValueError, "'cpu', 'cuda'"),
        ((print, 2), {"device": "cpu", "mps": True}, ValueError, "MPS is for CUDA"),
        ((print, 2), {"timeout": 0}, ValueError, "timeout"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, options, kind, words):
    with pytest.raises(kind, match=words):
        cr.launch(*arguments, **options)


def forked_pool(size=2):
    return RankPool(size, "cpu", timeout=60, fork=True)


class Awkward(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def raise_awkwardly(group):
    raise Awkward("hard to pickle", 2)


def check_endings():
    endings = [
        (lambda group: group.rank and os._exit(3), cr.PeerLostError, "rank 1 exited with status 3"),
        (lambda group: cr.barrier(group) if group.rank else os.kill(os.getpid(), 9), cr.PeerLostError, "0 .* SIGKILL"),
        (lambda group: sys.exit(5), SystemExit, "5"),
        (lambda group: group, TypeError, "can't be pickled"),
        (raise_awkwardly, RuntimeError, "Awkward: hard to pickle"),
        (lambda group: cr.all_reduce(torch.ones(group.rank), group), cr.MismatchError, r"float32\[0\]"),
    ]
    for function, kind, words in endings:
        with forked_pool() as pool:
            with pytest.raises(kind, match=words):
                pool.run(function)
            with pytest.raises(ValueError, match="have been ended"):
                pool.run(print)


@pytest.mark.fault
def test_each_way_to_end_is_reported_as_its_cause():
    disposable.in_nursery(check_endings)


def check_two_jobs():
    def total(group, value):
        return {cr.all_reduce(torch.full((5,), value + group.rank), group)[0].item() for _ in range(300)}

    with forked_pool() as first, forked_pool() as second:
        results = []
        thread = threading.Thread(target=lambda: results.append(second.run(total, 100)))
        thread.start()
        assert first.run(total, 1) == [{3}, {3}]
        thread.join()
        assert results == [[{201}, {201}]]
        for pid in first.run(lambda group: os.getpid()):
            os.kill(pid, signal.SIGINT)  # as a terminal does when Ctrl-C is pressed at the launcher's prompt
        assert first.run(lambda group: group.rank) == [0, 1]


def test_two_jobs_share_a_host_and_idle_ranks_outlive_a_ctrl_c():
    disposable.in_nursery(check_two_jobs)


def get_stuck(group):
    emit((os.getpid(), os.getppid()))
    with contextlib.suppress(KeyboardInterrupt):
        time.sleep(60) if group.rank else cr.barrier(group)
    time.sleep(60)


def signal_a_job(number, targets):
    """Returns the launcher's exit code and how long it took."""
    reading, writing = os.pipe()
    if (launcher := os.fork()) == 0:
        try:
            with forked_pool() as pool:
                pool.run(get_stuck, on_event=lambda rank, pids: os.write(writing, b"%d %d\n" % pids))
        except KeyboardInterrupt:
            os._exit(130)
        finally:
            os._exit(1)
    with open(reading) as lines:
        (first, supervisor), (second, _) = (map(int, lines.readline().split()) for _ in range(2))
    os.close(writing)
    pids, start = {"launcher": launcher, "supervisor": supervisor, "first": first, "second": second}, time.monotonic()
    for name in targets.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[name], number)
    code, seconds = os.waitstatus_to_exitcode(os.waitpid(launcher, 0)[1]), time.monotonic() - start
    disposable.assert_all_end(pids.values(), 0 if number == signal.SIGINT else 5)
    return code, seconds


@pytest.mark.fault
@pytest.mark.parametrize("targets", ["launcher", "launcher supervisor first second"])
def test_ctrl_c_ends_the_job_within_a_second(targets):
    code, seconds = disposable.in_nursery(signal_a_job, signal.SIGINT, targets)
    assert code == 130 and seconds < 1


@pytest.mark.fault
@pytest.mark.parametrize(
    "targets", ["launcher", "supervisor", "launcher supervisor", "launcher supervisor first second"]
)
def test_sigkill_leaves_no_process(targets):
    assert disposable.in_nursery(signal_a_job, signal.SIGKILL, targets)[0] == (-9 if "launcher" in targets else 1)


def named_things(group):
    """What a rank has open or mapped for writing, apart from its standard streams."""
    kept = group.empty(1 << 20)
    cr.all_reduce(kept, group)
    maps = [line.split(maxsplit=5) for line in open("/proc/self/maps")]
    shared = {fields[5].strip() for fields in maps if fields[1].startswith("rw") and fields[1].endswith("s")}
    paths = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd") if int(name) > 2]
    return shared | {target for path in paths if os.path.exists(path) and (target := os.readlink(path))[0] == "/"}


def test_a_rank_holds_nothing_with_a_name_that_could_outlive_it():
    results, _ = disposable.attempt(CPU, 2, named_things)
    assert results[0] - {"/dev/null"} == {"/memfd:crossrank (deleted)"}


FAKE_MPS = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 1
if [ "$1" = -f ]; then
    mkfifo waiting && echo $$ >pid && mv waiting control && read -r _ <control
else
    [ -p control ] && cat >control
fi
"""


def serve_and_end(folder, number):
    """Returns the service's folder and process."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.environ.update(PATH=f"{folder}:{os.environ['PATH']}", CUDA_MPS_PIPE_DIRECTORY="")
            with mps.private_service():
                pipes = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
                os.write(writing, f"{pipes} {Path(pipes, 'pid').read_text()}".encode())
                os.kill(os.getpid(), number)
        finally:
            os._exit(0)
    os.close(writing), os.waitpid(pid, 0)
    with open(reading) as text:
        return text.readline().split()


@pytest.mark.parametrize("number", [0, signal.SIGKILL])
def test_the_mps_service_and_its_folder_end_with_the_job(tmp_path, number):
    (control := tmp_path / "nvidia-cuda-mps-control").write_text(FAKE_MPS)
    control.chmod(0o755)
    folder, pid = disposable.in_nursery(serve_and_end, tmp_path, number)
    disposable.assert_all_end([int(pid)], 5 if number else 0)
    deadline = time.monotonic() + (5 if number else 0)
    while os.path.exists(folder):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def add_under_mps(group):
    return cr.all_reduce(torch.ones(8, device=group.device), group)[0].item(), os.environ["CUDA_MPS_PIPE_DIRECTORY"]


@pytest.mark.gpu
@pytest.mark.fault
def test_launch_starts_and_ends_a_real_mps_service():
    if mps.is_running() or not shutil.which("nvidia-cuda-mps-control"):
        pytest.skip("needs MPS to be installed and not running")
    for total, folder in cr.launch(send_by_value(add_under_mps), 2, device="cuda", mps=True):
        assert total == 2 and not os.path.exists(folder)


@pytest.mark.fault
def test_a_stopped_rank_that_is_sent_a_long_message_is_a_stall():
    def attempt():
        with RankPool(1, device="cpu", timeout=1, fork=True) as pool:
            os.kill(pool.run(lambda group: os.getpid())[0], signal.SIGSTOP)
            with pytest.raises(cr.StallError, match="rank 0, whose process is stopped"):
                pool.run(lambda group, message: None, bytes(1 << 24))

    disposable.in_nursery(attempt)
