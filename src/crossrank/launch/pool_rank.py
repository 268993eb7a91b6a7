"""The ranks' side of a pool. The supervisor imports PyTorch and the kernels once, and the ranks are its forks."""

import contextlib
import functools
import json
import os
import select
import signal
import traceback
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle
import torch

from crossrank.errors import Error
from crossrank.launch import supervisor
from crossrank.runtime import devices
from crossrank.runtime.connect import launchers
from crossrank.runtime.group import Group, close_all, form, latest
from crossrank.runtime.health import lifeline
from crossrank.toolchain import target

_launcher: Connection | None = None


def emit(value: Any) -> None:
    """In a rank of a pool: hand a value to the `on_event` of the run in progress."""
    assert _launcher is not None
    _launcher.send_bytes(cloudpickle.dumps(("event", value)))


def tell_members(group: Group) -> None:
    """After a regrouping, so that the launcher doesn't wait for ranks that were left out."""
    assert _launcher is not None
    _launcher.send_bytes(cloudpickle.dumps(("members", group.internals.membership.ranks)))


def has_post(seconds: float = 0.0) -> bool:
    """Whether a value from the pool's `post` has come, or comes within `seconds`."""
    assert _launcher is not None
    (poll := select.poll()).register(_launcher, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


def take_post() -> Any:
    assert _launcher is not None
    return cloudpickle.loads(_launcher.recv_bytes())


def main(job: dict[str, Any]) -> None:
    launchers.forget()
    target.triton_on_cpu = job["triton_on_cpu"]
    uses_gpu, channels = job["device"] != "cpu", job["channels"]
    from crossrank.runtime.health import watchdog  # not at import, since it loads Numba

    watchdog.prepare()
    if uses_gpu or target.triton_on_cpu:
        import crossrank.runtime.cuda.link  # noqa: F401
    be_rank = functools.partial(_be_rank, job)
    supervisor.supervise(len(channels), be_rank, job["lifeline"], uses_gpu=uses_gpu, mps=job["mps"], theirs=channels)


def _be_rank(job: dict[str, Any], rank: int) -> None:
    global _launcher
    for descriptor in job["channels"][:rank] + job["channels"][rank + 1 :]:
        os.close(descriptor)
    os.set_inheritable(job["channels"][rank], False)
    lifeline.hold(job["lifeline"])
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _launcher = Connection(job["channels"][rank])
    _serve(_launcher, rank, len(job["channels"]), torch.device(job["device"]), job["timeout"])


def _serve(launcher: Connection, rank: int, size: int, device: torch.device, timeout: float) -> None:
    def rendezvous(value: Any) -> list[Any]:
        launcher.send_bytes(cloudpickle.dumps(("card", json.dumps(value))))
        return [json.loads(card) for card in cloudpickle.loads(launcher.recv_bytes())]

    def report(result: Any) -> bytes:
        """Returns the next request. A Ctrl-C at the launcher's prompt meanwhile is not meant for the ranks."""
        message = cloudpickle.dumps(("result", result))
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        launcher.send_bytes(message)
        request = launcher.recv_bytes()
        signal.signal(signal.SIGINT, handler)
        return request

    group, result = None, None
    try:
        torch.seed()  # as in a process of its own, not a fork
        group = form(rank, size, devices.claim(device, rank), timeout, rendezvous)
        while request := report(result):
            function, arguments = cloudpickle.loads(request)
            result = function(group, *arguments)
            if group.internals.successor:
                tell_members(group := latest(group))
            if not (group.internals.health.closed or group.internals.health.raised):
                group.synchronize()
            lifeline.flush_output()
    except BaseException as error:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            launcher.send_bytes(_pack_exception(error, rank))
        finally:
            if group:
                latest(group).internals.health.interrupt(f"its program, by {type(error).__name__}")
    finally:
        with contextlib.suppress(Error):  # nobody is left to tell
            close_all()


def _pack_exception(error: BaseException, rank: int) -> bytes:
    text = "".join(traceback.format_exception(error)).rstrip()
    try:
        error = cloudpickle.loads(cloudpickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"Raised in rank {rank}. {text}")
    return bytes(cloudpickle.dumps(("error", error)))
