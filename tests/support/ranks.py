"""Rank processes that tests share."""

import contextlib
import os
import sys

import cloudpickle
import torch

from crossrank.launch.pool import RankPool
from crossrank.runtime.group import form
from crossrank.toolchain import target

TIMEOUT = 120.0  # a peer may be compiling
# Idle pools are bounded by their processes, each of which takes up to half a gigabyte, of a GPU's memory too.
_MOST_PROCESSES = 24 if torch.cuda.is_available() else 32
_pools = {}


def send_by_value(function):
    """Test modules can't be imported by name, so their functions travel as code."""
    name = getattr(function, "__module__", "")
    if name.rpartition(".")[2].startswith("test_"):
        cloudpickle.register_pickle_by_value(sys.modules[name])
    return function


@contextlib.contextmanager
def environment(variables):
    before = dict(os.environ)
    os.environ.update(variables or {})
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def start(backend, size, *, timeout=TIMEOUT, env=None):
    """A pool of the test's own."""
    before, target.triton_on_cpu = target.triton_on_cpu, backend.interpreted
    try:
        with environment(env):
            return RankPool(size, device=backend.device, timeout=timeout)
    finally:
        target.triton_on_cpu = before


def run(backend, size, function, *args, env=None):
    """`function(group, *args)` on shared ranks. A test that breaks its group takes a `fresh_group`."""
    key = backend, size, tuple(sorted((env or {}).items()))
    pool = _pools.pop(key, None)
    if pool is None or pool.closed:
        while _pools and sum(other + 1 for _, other, _ in (key, *_pools)) > _MOST_PROCESSES:
            _pools.pop(next(iter(_pools))).close()
        pool = start(backend, size, env=env)
    _pools[key] = pool
    return pool.run(send_by_value(function), *args)


def fresh_group(group, *, timeout=None, env=None):
    """In a rank: a new group of the same ranks, with its own timeout and settings, which may differ by rank."""
    with environment(env):
        return form(
            group.rank,
            group.size,
            group.device,
            timeout or group.internals.control.timeout,
            lambda value: group.internals.control.gather(value, "fresh_group()"),
        )


def close_all():
    while _pools:
        _pools.popitem()[1].close()
