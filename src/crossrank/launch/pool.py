"""Starts local ranks and runs functions in them."""

import contextlib
import functools
import json
import math
import os
import socket
import struct
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import cloudpickle
import torch

from crossrank.errors import Error, PeerLostError, StallError
from crossrank.launch import mps as mps_service
from crossrank.launch import pool_rank, supervisor
from crossrank.launch.supervisor import GRACE_SECONDS
from crossrank.runtime import devices, logs
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.group import check_settings
from crossrank.runtime.health import failures
from crossrank.runtime.resources import cores
from crossrank.toolchain import target

Result = TypeVar("Result")
EventHandler = Callable[[int, Any], None]

_START = (
    "import json, os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); job = json.loads(sys.argv.pop()); "
    "sys.path[:] = job['path']; from crossrank.launch.pool_rank import main; main(job); os._exit(0)"
)
_LOOK_SECONDS = 0.2

_pools: "weakref.WeakSet[RankPool]" = weakref.WeakSet()


def launch(
    fn: Callable[..., Result],
    world_size: int,
    *args: Any,
    device: devices.DeviceLike = None,
    mps: bool = False,
    timeout: float = 600.0,
    survive: bool = False,
) -> list[Result]:
    """Call `fn(group, *args)` in `world_size` new processes, and return their results in rank order.

    If a rank raises or dies, the others are ended and the first cause is raised here, with the rank's traceback. With
    `survive` they go on, and may `regroup`: that rank's entry is then its exception, which is raised only if all fail.
    `mps=True` lets ranks that share a GPU run at once. `timeout` bounds each wait for a peer, in seconds.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {type(fn).__name__}")
    with RankPool(world_size, device=device, mps=mps, timeout=timeout) as pool:
        return pool.outlast(fn, *args) if survive else pool.run(fn, *args)


class RankPool:
    """Ranks that stay up between runs. A failed run ends them."""

    def __init__(
        self,
        world_size: int,
        device: devices.DeviceLike = None,
        mps: bool = False,
        timeout: float = 600.0,
        *,
        fork: bool = False,
    ) -> None:
        """`fork` saves importing PyTorch again. It is for a process that hasn't yet computed on several threads."""
        check_settings(world_size, timeout)
        self.size, self.device, self._timeout = world_size, devices.resolve(device, fork=fork), timeout
        if mps and self.device.type != "cuda":
            raise ValueError("MPS is for CUDA devices, but the device is the CPU")
        if mps:
            mps_service.check_available()
        pipes = [Pipe() for _ in range(world_size)]
        self._channels = [ours for ours, _ in pipes]
        for channel in self._channels:
            _limit_transfers(channel, timeout)
        self._lost: dict[int, BaseException] | None = None  # during `outlast`
        self._lifeline, line = socket.socketpair()
        self._exits = supervisor.ExitCodes(self._lifeline)
        job = {"path": [os.fspath(entry) for entry in sys.path], "device": str(self.device), "timeout": timeout}
        job |= {"mps": mps, "triton_on_cpu": target.triton_on_cpu, "lifeline": line.fileno()}
        job["channels"] = channels = [theirs.fileno() for _, theirs in pipes]
        if fork and not devices.driver_has_started():
            wait_for_end = _fork(job, [self._lifeline, *self._channels])
        else:
            wait_for_end = subprocess.Popen(
                [sys.executable, "-c", _START, json.dumps(job)],
                stdin=subprocess.DEVNULL,
                env={"OMP_NUM_THREADS": str(cores.threads_each(world_size)), **os.environ},
                pass_fds=[line.fileno(), *channels],
            ).wait
        _close(line, *(theirs for _, theirs in pipes))
        self._end = weakref.finalize(self, _end, wait_for_end, self._lifeline, self._channels)
        _pools.add(self)
        self._raise_first(self._collect(None, GRACE_SECONDS))

    @property
    def closed(self) -> bool:
        return not self._end.alive

    def run(self, fn: Callable[..., Result], *args: Any, on_event: EventHandler | None = None) -> list[Result]:
        """`fn(group, *args)` on every rank, in rank order."""
        results, errors = self.attempt(fn, *args, on_event=on_event)
        self._raise_first((results, errors))
        return [results[rank] for rank in range(self.size)]

    def outlast(self, fn: Callable[..., Any], *args: Any, on_event: EventHandler | None = None) -> list[Any]:
        """As `run`, but a rank's failure ends no other, and takes the place of its result. This is the last run."""
        if self.closed:
            raise ValueError("the ranks have been ended")
        lost = self._lost = dict[int, BaseException]()
        try:
            self._write_to_all(cloudpickle.dumps((fn, args)))
            results = self._collect_survivors(lost, on_event)
        except BaseException:
            self._end()
            raise
        if not results:  # the last failure is the one that the ranks didn't get over
            raise max(reversed(lost.values()), key=lambda error: not isinstance(error, PeerLostError | StallError))
        return [results[rank] if rank in results else lost[rank] for rank in range(self.size)]

    def attempt(
        self, fn: Callable[..., Any], *args: Any, on_event: EventHandler | None = None, grace: float = GRACE_SECONDS
    ) -> tuple[dict[int, Any], dict[int, BaseException]]:
        """The results and the failures, by rank. A rank still busy `grace` seconds after a failure is in neither."""
        if self.closed:
            raise ValueError("the ranks have been ended")
        self._send_to_all(cloudpickle.dumps((fn, args)))
        return self._collect(on_event, grace)

    def post(self, value: Any) -> None:
        """From another thread: send every rank a value, which the run in progress must take with `take_post`."""
        self._write_to_all(cloudpickle.dumps(value))

    def abort(self) -> None:
        """From another thread: end the ranks, and with them the run in progress."""
        with contextlib.suppress(OSError):  # they have ended already
            self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Let the ranks close their groups, and wait until no process is left."""
        if not self.closed:
            try:
                self._send_to_all(b"")
                self._exits.await_all(self.size, GRACE_SECONDS)
            finally:
                self._end()

    def __enter__(self) -> "RankPool":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _send_to_all(self, message: bytes) -> None:
        try:
            self._write_to_all(message)
        except StallError:
            self._end()
            raise

    def _write_to_all(self, message: bytes) -> None:
        for rank, channel in enumerate(self._channels):
            try:
                channel.send_bytes(message)
            except BlockingIOError:
                if self._lost is None:
                    raise self._stalled([rank]) from None
                self._lost.setdefault(rank, self._stalled([rank]))
                _hang_up(channel)  # half a message is of no use to it
            except OSError:
                pass  # `_collect` names a rank that has died

    def _stalled(self, ranks: list[int]) -> StallError:
        waited = f"{self._timeout:g} s of waiting for {failures.name_ranks(ranks)}"
        return StallError(ranks, f"the launcher gave up after {waited}, whose process is stopped")

    def _wait(self, busy: dict[Connection, int], deadline: float | None) -> list[Any]:
        """What can be read, or nothing after the deadline. A rank may be busy for any time, but not stopped."""
        stopped = {rank: since for rank, since in self._exits.stopped.items() if rank in busy.values()}
        patience = min(stopped.values(), default=math.inf) + self._timeout
        end = min(patience, deadline or math.inf)
        ready = wait([*busy, self._lifeline], None if end == math.inf else end - time.monotonic())
        if not ready and end == patience:
            raise self._stalled(list(stopped))
        return ready

    def _collect(self, on_event: EventHandler | None, grace: float) -> tuple[dict[int, Any], dict[int, BaseException]]:
        results: dict[int, Any] = {}
        errors: dict[int, BaseException] = {}
        cards: dict[int, str] = {}
        deadline = None
        try:
            while busy := {c: r for r, c in enumerate(self._channels) if r not in results and r not in errors}:
                ready = self._wait(busy, deadline)
                if not ready or (deadline and time.monotonic() > deadline):
                    if cards and not errors:
                        raise failures.stalled(list(set(busy.values()) - set(cards)), min(cards), SET_UP, self._timeout)
                    break
                ended = self._lifeline in ready and not self._exits.read(0)
                for channel, rank in busy.items():
                    if channel in ready or ended or rank in self._exits.codes:
                        kind, value = self._receive(rank)
                        if kind == "card":
                            cards[rank] = value
                            deadline = deadline or time.monotonic() + max(self._timeout, 60)
                        elif kind == "event" and on_event:
                            on_event(rank, value)
                        elif kind == "result":
                            results[rank] = value
                        elif kind == "error":
                            deadline = deadline if errors else time.monotonic() + grace
                            errors[rank] = value
                if len(cards) == self.size:
                    self._send_to_all(cloudpickle.dumps([cards.pop(rank) for rank in range(self.size)]))
                    deadline = None
                elif cards and errors:
                    break
        except BaseException:
            self._end()
            raise
        if errors:
            self._end()
        return results, errors

    def _collect_survivors(self, lost: dict[int, BaseException], on_event: EventHandler | None) -> dict[int, Any]:
        """Once only ranks that were left out or are stopped remain, they get a moment to say what became of them."""
        results: dict[int, Any] = {}
        members, deadline = set(range(self.size)), None
        while busy := {c: r for r, c in enumerate(self._channels) if r not in results and r not in lost}:
            stopped = {r for r, since in self._exits.stopped.items() if time.monotonic() > since + self._timeout}
            if members.intersection(busy.values()) - stopped:
                deadline = None
            elif time.monotonic() > (deadline := deadline or time.monotonic() + GRACE_SECONDS):
                for rank in busy.values():
                    if rank in members:
                        lost[rank] = self._stalled([rank])
                    elif results:  # else it would pass for the cause of the others' end
                        lost[rank] = StallError([rank], f"rank {rank} was left out of the group, and hasn't returned")
                break
            ready = wait([*busy, self._lifeline], _LOOK_SECONDS)
            ended = self._lifeline in ready and not self._exits.read(0)
            for channel, rank in busy.items():
                if channel in ready or ended or rank in self._exits.codes:
                    try:
                        kind, value = self._receive(rank)
                    except StallError as error:
                        kind, value = "error", error
                    if kind == "event" and on_event:
                        on_event(rank, value)
                    elif kind == "members":
                        members.intersection_update(value)
                    elif kind == "result":
                        results[rank] = value
                    elif kind == "error":
                        lost.setdefault(rank, _public(value))
                        _hang_up(channel)
                        logs.warning("rank %d is lost: %s: %s", rank, type(lost[rank]).__name__, lost[rank])
        return results

    def _receive(self, rank: int) -> tuple[str, Any]:
        try:
            if self._channels[rank].poll():
                message: tuple[str, Any] = cloudpickle.loads(self._channels[rank].recv_bytes())
                return message
        except BlockingIOError:
            raise self._stalled([rank]) from None
        except (EOFError, OSError):
            pass
        while rank not in self._exits.codes and self._exits.read(1):
            pass
        return "error", _Died(rank, supervisor.describe_end(rank, self._exits.codes.get(rank)))

    @staticmethod
    def _raise_first(outcome: tuple[dict[int, Any], dict[int, BaseException]]) -> None:
        """A group's error is often the consequence of a death or of another exception."""
        errors = list(outcome[1].values())
        for error in sorted(errors, key=lambda error: isinstance(error, Error) and not isinstance(error, _Died)):
            raise _public(error)


class _Died(PeerLostError):
    pass


def _public(error: BaseException) -> BaseException:
    return PeerLostError(error.rank, str(error)) if isinstance(error, _Died) else error


def _hang_up(channel: Connection) -> None:
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(channel.fileno())) as same:
        same.shutdown(socket.SHUT_RDWR)


def _limit_transfers(channel: Connection, seconds: float) -> None:
    """A rank that is stopped in the middle of a long message would otherwise hold the launcher for ever."""
    limit = struct.pack("ll", *divmod(math.ceil(max(seconds, GRACE_SECONDS) * 1e6), 10**6))
    with socket.socket(fileno=os.dup(channel.fileno())) as same:
        same.setblocking(True)
        for option in socket.SO_SNDTIMEO, socket.SO_RCVTIMEO:
            same.setsockopt(socket.SOL_SOCKET, option, limit)


def _fork(job: dict[str, Any], ours: list[Any]) -> Callable[[], object]:
    def supervise() -> None:
        _close(*ours)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(cores.threads_each(len(job["channels"])))
        pool_rank.main(job)

    return functools.partial(os.waitpid, supervisor.fork(supervise), 0)


def _end(wait_for_end: Callable[[], object], line: socket.socket, channels: list[Connection]) -> None:
    _close(line, *channels)
    with contextlib.suppress(ChildProcessError):
        wait_for_end()


def _close(*ends: socket.socket | Connection) -> None:
    for end in ends:
        end.close()


def _forget_in_child() -> None:
    for pool in _pools:
        if pool._end.detach():
            _close(pool._lifeline, *pool._channels)


os.register_at_fork(after_in_child=_forget_in_child)
