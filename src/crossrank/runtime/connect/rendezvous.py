"""How the ranks of a job find each other, before they have connections of their own."""

import contextlib
import datetime
import hashlib
import ipaddress
import itertools
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist

from crossrank.errors import Error
from crossrank.runtime.connect import addresses, mesh
from crossrank.runtime.connect.control import POLL_SECONDS, Control
from crossrank.runtime.connect.mesh import SET_UP, Rendezvous
from crossrank.runtime.connect.store_meeting import StoreMeeting
from crossrank.runtime.health import failures
from crossrank.runtime.network.workers import Workers

Result = TypeVar("Result")

_meetings = itertools.count()
_stores: dict[tuple[str, int], dist.Store] = {}  # kept, so that no rank reaches a server that is about to close


@contextlib.contextmanager
def on_this_host(job: str, rank: int, size: int, timeout: float) -> Iterator[Rendezvous]:
    """Through rank 0, on a Unix socket that admits this user's processes of this job, and so with no port."""
    digest = hashlib.sha256(f"{os.geteuid()} {job} {next(_meetings)}".encode()).hexdigest()
    name, token = f"crossrank-{digest[:24]}", digest[-32:]
    star = Control(rank, size, timeout + 1 if rank else timeout)  # rank 0 gives up first, and knows who is missing

    def rendezvous(value: Any) -> list[Any]:
        if rank:
            star.send(0, value)
            return list(star.receive([0], SET_UP)[0])
        values = [value, *star.receive(range(1, size), SET_UP).values()]
        for peer in range(1, size):
            star.send(peer, values)
        return values

    try:
        if rank:
            _keep_calling(lambda: mesh.call(star, 0, f"\0{name}", token), rank, timeout, SET_UP)
        else:
            with mesh.listen_locally(name) as listener:
                mesh.admit(star, listener, token, set(range(1, size)))
        yield rendezvous
    except Error as error:
        star.announce(error)
        raise
    finally:
        star.close()


@contextlib.contextmanager
def through_store(store: dist.Store, rank: int, size: int, timeout: float) -> Iterator[Rendezvous]:
    try:
        with contextlib.closing(_Bounded(rank, timeout)) as bounded:
            yield StoreMeeting(store, rank, size, timeout, bounded)
    except dist.DistError as error:
        raise failures.cut_off(0, rank, SET_UP, f"the store on its host has gone: {error}") from None


class _Bounded:
    """Makes calls on a store from another thread: whatever its timeout, it waits for ever for a stopped server."""

    def __init__(self, rank: int, timeout: float) -> None:
        self._rank, self._timeout, self._workers = rank, timeout, Workers()

    def __call__(self, function: Callable[..., Result], *arguments: Any) -> Result:
        results: list[Result] = []
        job = self._workers.start(lambda: results.append(function(*arguments)))
        patience = failures.Patience(self._rank, f"{SET_UP}, in which its host's store doesn't answer", self._timeout)
        while not job.wait(POLL_SECONDS):
            patience.keep_waiting([0])
        if job.error:
            raise job.error
        return results[0]

    def close(self) -> None:
        self._workers.close()


def find_store(host: str, port: int, rank: int, timeout: float) -> dist.Store:
    """The launcher's store, or else one that rank 0 serves."""
    if (host, port) not in _stores:
        if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            _stores[host, port] = _serve_store(host, port, timeout)
        else:
            # The store's own retries are deaf to Ctrl-C.
            call = f"{SET_UP}, at MASTER_ADDR={host} and MASTER_PORT={port}"
            _keep_calling(lambda: socket.create_connection((host, port), min(timeout, 5)).close(), rank, timeout, call)
            with contextlib.closing(_Bounded(rank, timeout)) as bounded:
                limit = datetime.timedelta(seconds=timeout + 1)
                _stores[host, port] = bounded(lambda: dist.TCPStore(host, port, timeout=limit))
    return _stores[host, port]


def serve_store_on(listener: socket.socket, timeout: float) -> dist.Store:
    """Takes over the listener. Left to itself a store listens on every interface."""
    host, port, *_ = listener.getsockname()
    return _serve(host, port, timeout, master_listen_fd=listener.detach())


def _serve_store(host: str, port: int, timeout: float) -> dist.Store:
    try:
        if _is_loopback(host):
            return serve_store_on(socket.create_server((host, port), family=addresses.family_of(host)), timeout)
        return _serve(host, port, timeout)
    except (OSError, dist.DistError) as error:
        raise ValueError(f"rank 0 can't listen on port {port}; set MASTER_PORT to a free one: {error}") from None


def _serve(host: str, port: int, timeout: float, **options: Any) -> dist.Store:
    """A later `init_process_group` in this process shares the server."""
    limit = datetime.timedelta(seconds=timeout)
    return dist.TCPStore(host, port, None, True, limit, wait_for_workers=False, multi_tenant=True, **options)


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _keep_calling(connect: Callable[[], None], rank: int, timeout: float, call: str) -> None:
    patience = failures.Patience(rank, call, timeout)
    while True:
        try:
            return connect()
        except PermissionError:
            raise
        except OSError:
            patience.keep_waiting([0])
            time.sleep(0.01)
