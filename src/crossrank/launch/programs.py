"""Runs a program on several local ranks, with the variables that torchrun would give it."""

import functools
import os
import secrets
import signal
import socket
from collections.abc import Sequence

import torch

from crossrank.launch import mps as mps_service
from crossrank.launch import supervisor
from crossrank.launch.supervisor import GRACE_SECONDS, ExitCodes
from crossrank.runtime.connect import launchers, rendezvous
from crossrank.runtime.group import check_settings
from crossrank.runtime.health import lifeline
from crossrank.runtime.resources import cores

_INTERRUPT_SECONDS = 0.3  # for ranks that the terminal has interrupted too


def run(command: Sequence[str], size: int, mps: bool, survive: bool = False) -> dict[int, int]:
    """The ranks' exit codes, negative for a signal, in the order of their ends.

    After a failure the rest are ended, unless they are to `survive` it.
    """
    check_settings(size, 1)
    if mps:
        mps_service.check_available()
    ours, theirs = socket.socketpair()
    exits = ExitCodes(ours)
    # The store is for a program that uses torch.distributed too; crossrank.init meets on a Unix socket.
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        pid = supervisor.fork(lambda: _supervise(command, size, mps, ours, theirs.fileno(), listener.getsockname()[1]))
        theirs.close()
        try:
            _store = rendezvous.serve_store_on(listener, 600)
            while len(exits.codes) < size and (survive or not any(exits.codes.values())) and exits.read(None):
                pass
            exits.await_all(size, GRACE_SECONDS)
        except KeyboardInterrupt:
            exits.await_all(size, _INTERRUPT_SECONDS)
            raise
        finally:
            ours.close()
            os.waitpid(pid, 0)
    return exits.codes


def _supervise(command: Sequence[str], size: int, mps: bool, ours: socket.socket, line: int, port: int) -> None:
    ours.close()
    launchers.forget()
    defaults = {"OMP_NUM_THREADS": cores.threads_each(size), "GLOO_SOCKET_IFNAME": "lo"}
    job = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": True, launchers.RUN_VARIABLE: secrets.token_hex(16)}
    os.environ.update({name: str(value) for name, value in {**defaults, **os.environ, **job}.items()})
    become = functools.partial(_become, command, line)
    supervisor.supervise(size, become, line, uses_gpu=torch.cuda.device_count() > 0, mps=mps)


def _become(command: Sequence[str], line: int, rank: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    lifeline.bequeath(line)
    if rank:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGINT, signal.SIGPIPE):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command[0], list(command))
