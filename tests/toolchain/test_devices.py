"""Launches follow their tensors' device. Here that is a faked second GPU, while the current one is the first."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import triton
from support.compiler import H100, L40S
from triton.runtime.interpreter import InterpretedFunction

from crossrank import kernels
from crossrank.engine import replay, sampling, transfers
from crossrank.numerics.fold import fold
from crossrank.numerics.formats import rule_for
from crossrank.toolchain import torch_private
from crossrank.toolchain.cuda import cards

SECOND = torch.device("cuda", 1)


class OnSecondGpu(torch.Tensor):
    device, is_cuda, is_cpu = SECOND, True, False

    def get_device(self):
        return 1


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(*shape, dtype=dtype).as_subclass(OnSecondGpu)


@pytest.fixture
def gpus(monkeypatch):
    """Records the current device and the options of each launch, and the device of each event."""
    gpus = SimpleNamespace(current=0, launches=[], options=[], events=[])

    def index(device):
        return gpus.current if device is None else getattr(device, "index", device)

    @contextlib.contextmanager
    def select(device):
        before, gpus.current = gpus.current, index(device)
        yield
        gpus.current = before

    def stream(device=None):
        own = index(device)
        return SimpleNamespace(index=own, record_event=lambda: gpus.events.append(own))

    def launch(kernel, *arguments, **options):
        gpus.launches.append(gpus.current)
        gpus.options.append(options)

    monkeypatch.setattr(torch, "empty", lambda *shape, dtype=None, device: zeros(*shape, dtype=dtype))
    monkeypatch.setattr(torch.cuda, "device", select)
    monkeypatch.setattr(torch_private, "current_device", lambda: gpus.current)
    monkeypatch.setattr(torch.cuda, "Stream", stream)
    monkeypatch.setattr(torch.cuda, "current_stream", stream)
    monkeypatch.setattr(cards, "_ask_driver", [H100, L40S].__getitem__)
    for kind in triton.JITFunction, InterpretedFunction:
        monkeypatch.setattr(kind, "run", launch)
    yield gpus
    assert gpus.current == 0


ROWS = zeros(2, dtype=torch.int32)
CALLS = {
    "norm": lambda: kernels.rms_norm(zeros(2, 64), zeros(64), 1e-6),
    "grouped product": lambda: kernels.grouped_matmul(zeros(2, 64), zeros(1, 64, 64), zeros(1, dtype=torch.int32)),
    "fold": lambda: fold([zeros(4), zeros(4)], zeros(4), rule_for(torch.float32, "sum")),
    "greedy choice": lambda: sampling.choose_best(zeros(2, 64), ROWS, ROWS),
    "sample": lambda: sampling.sample(zeros(2, 64), zeros(2, 2), ROWS, ROWS, ROWS),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_launch_is_on_its_tensors_device(gpus, name):
    CALLS[name]()
    assert set(gpus.launches) == {1}
    assert not any(options.get("launch_pdl") for options in gpus.options)  # only the first card has it


def test_a_step_is_captured_on_its_groups_device(gpus, monkeypatch):
    captures = []

    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        captures.append((gpus.current, stream.index, capture_error_mode))
        return contextlib.nullcontext()

    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: SimpleNamespace(replay=lambda: None))
    monkeypatch.setattr(replay, "stream_for", replay.stream_for.__wrapped__)
    internals = SimpleNamespace(capturable=True, turn=SimpleNamespace(run=lambda call: call()))
    replayer = replay.Replayer(SimpleNamespace(device=SECOND, internals=internals, check=lambda: None), None)
    for _ in range(3):
        replayer.run(1, lambda: zeros(1))
    assert captures == [(1, 1, "thread_local")] and replayer.num_replays == 2


def test_the_host_waits_for_tokens_on_their_device(gpus):
    transfers.download([zeros(1, 4, dtype=torch.int32)])
    assert gpus.events == [1]
