import functools
import os
import signal
import tempfile

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")

import support.ranks
from support import shared_memory
from support.backends import CPU, TRITON

from crossrank.toolchain import target

_LOG = pytest.StashKey()


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and so would its children
    if os.environ.get("CROSSRANK_MAX_SHARED_MEMORY") and not hasattr(config, "workerinput"):  # workers inherit it
        log = config.stash[_LOG] = tempfile.NamedTemporaryFile()
        config.add_cleanup(log.close)
        os.environ.update(shared_memory.checking_environment(log.name))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            if parameters.get("backend") == TRITON and "ranks" in item.fixturenames and parameters.get("size", 0) > 3:
                item.add_marker(pytest.mark.slow)  # an interpreted exchange's time grows as the ranks squared


@pytest.fixture(params=[CPU, TRITON], ids=lambda backend: backend.name)
def backend(request, monkeypatch):
    """Runs a test on Numba, and again on Triton: on the GPU, or without one in the interpreter."""
    monkeypatch.setattr(target, "triton_on_cpu", request.param.interpreted)
    return request.param


@pytest.fixture
def ranks(backend):
    """`ranks(size, function, *args, env=None)` runs `function(group, *args)` on every rank and returns the results."""
    return functools.partial(support.ranks.run, backend)


def pytest_sessionfinish(session):
    support.ranks.close_all()
    if _LOG in session.config.stash:  # a test that expects an error may have swallowed the check's
        if any(needed > limit for needed, limit, _ in shared_memory.read_log(session.config.stash[_LOG].name)):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter, config):
    if _LOG in config.stash:
        needs = shared_memory.read_log(config.stash[_LOG].name)
        terminalreporter.section(f"shared memory: {len({name for *_, name in needs})} kernels checked; the largest")
        for needed, limit, name in needs[:5]:
            terminalreporter.line(f"{name}: {needed} of {limit} bytes", red=needed > limit)
