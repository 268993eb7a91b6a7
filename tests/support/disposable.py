"""Ranks that a test may kill or stop. They are forks of one warm process, so they start in milliseconds."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path

import torch

import crossrank as cr
from crossrank import cli
from crossrank.launch.pool import RankPool
from crossrank.runtime.health import lifeline
from crossrank.toolchain import target
from support import ranks
from support.backends import CPU


def attempt(backend, size, function, *args):
    """The results and the exceptions of `function(group, *args)`, by rank. No rank may outlive the pool."""
    return in_nursery(_attempt, backend, size, ranks.send_by_value(function), args)


def outlast(backend, size, function, *args, signals=()):
    """Each rank's result or exception, where none ends the others.

    `signals` are (seconds, rank, signal), counted from the first `pool_rank.emit`.
    """
    return in_nursery(_outlast, backend, size, ranks.send_by_value(function), args, signals)


def in_nursery(function, *args):
    """`function(*args)` in a process that may fork: it has one thread for computing, and no CUDA context."""
    variables = {"OMP_NUM_THREADS": "1", "NURSERY": "1"}
    return ranks.run(CPU, 1, _warm_and_call, ranks.send_by_value(function), args, env=variables)[0]


def command(*words, env=None):
    """The exit status and the output of `crossrank WORDS...`."""
    words = [str(word) for word in words]
    if not torch.cuda.is_available():
        return in_nursery(_command, words, env)
    # Asking that question starts the driver, in the nursery too, and a fork of it then can't use the GPU.
    done = subprocess.run(
        [sys.executable, "-m", "crossrank", *words],
        env={**os.environ, **(env or {})},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return done.returncode, done.stdout


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


def held():
    """This process's descriptors, threads and mappings of shared memory."""
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    return len(os.listdir("/proc/self/fd")), threading.active_count(), maps.count("memfd:crossrank")


def assert_all_end(pids, seconds=15):
    deadline = time.monotonic() + seconds
    while alive := list(filter(is_alive, pids)):
        assert time.monotonic() < deadline, f"processes {alive} are left"
        time.sleep(0.01)


def _warm_and_call(group, function, args):
    cr.all_reduce(torch.ones(1), group)
    return function(*args)


def _command(words, env):
    with tempfile.TemporaryFile("w+") as output:
        if (pid := os.fork()) == 0:
            status = 2
            try:
                os.dup2(output.fileno(), 1), os.dup2(output.fileno(), 2)
                os.environ.update(env or {})
                status = cli.main(words)
            except Exception:
                traceback.print_exc()
            finally:
                lifeline.leave(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return status, output.read()


@contextlib.contextmanager
def _forked(backend, size):
    if backend.name == "triton":
        import crossrank.collectives.cuda  # noqa: F401
    target.triton_on_cpu = backend.interpreted
    try:
        with RankPool(size, device=backend.device, timeout=ranks.TIMEOUT, fork=True) as pool:
            pids = pool.run(lambda group: (os.getpid(), os.getppid()))
            yield pool, [pid for pid, _ in pids]
    finally:
        target.triton_on_cpu = False
    assert_all_end({pid for pair in pids for pid in pair}, 0)


def _attempt(backend, size, function, args):
    with _forked(backend, size) as (pool, _):
        return pool.attempt(function, *args, grace=ranks.TIMEOUT)


def _outlast(backend, size, function, args, signals):
    begun, ended = threading.Event(), threading.Event()

    def send_all(handles):
        begun.wait()
        start = time.monotonic()
        for seconds, rank, number in sorted(signals):
            ended.wait(start + seconds - time.monotonic())
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handles[rank], number)
        for handle in handles:
            os.close(handle)

    with _forked(backend, size) as (pool, pids):
        (sender := threading.Thread(target=send_all, args=([*map(os.pidfd_open, pids if signals else ())],))).start()
        try:
            return pool.outlast(function, *args, on_event=lambda rank, event: begun.set())
        finally:
            begun.set(), ended.set(), sender.join()
