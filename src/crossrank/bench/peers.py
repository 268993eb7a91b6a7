"""Ranks that can also call the libraries we are compared with: Open MPI, and torch.distributed."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import torch
import torch.distributed as dist

from crossrank.bench.timing import gather
from crossrank.errors import require_extra
from crossrank.runtime.connect.mpi import join_communicator
from crossrank.runtime.group import Group
from crossrank.runtime.resources import cores, limits

Result = TypeVar("Result")


def under_mpirun(fn: Callable[..., Result], size: int, *args: Any) -> Result:
    """Rank 0's result of `fn(group, comm, *args)` on CPU ranks that Open MPI starts and joins by shared memory."""
    require_extra("mpi4py", "bench")
    # Open MPI 5 calls its shared memory "sm", but still takes version 4's name.
    settings = {"pml": "ob1", "btl": "self,vader", "mpi_yield_when_idle": str(int(size > limits.usable_cores()))}
    command = [_mpirun(), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", str(size)]
    command += [word for setting in settings.items() for word in ("--mca", *setting)]
    threads = cores.threads_each(size)
    environment = {"OMP_NUM_THREADS": str(threads), **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "call").write_bytes(cloudpickle.dumps((fn, args)))
        # Run as a module of mpi4py, a rank that raises ends the others.
        command += [sys.executable, "-m", "mpi4py", "-m", __name__, folder]
        if status := subprocess.call(command, env=environment, stdin=subprocess.DEVNULL):
            raise ChildProcessError(f"mpirun exited with status {status}")
        result: Result = cloudpickle.loads(Path(folder, "result").read_bytes())
    return result


@contextlib.contextmanager
def process_group(group: Group, backend: str = "gloo") -> Iterator[None]:
    """Collective: makes these local ranks torch.distributed's default group for a while."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # A FileStore opens its file again whenever it is collected, and would wait minutes for a folder that has just gone.
    with tempfile.NamedTemporaryFile(prefix="crossrank-store-") as file:
        path = gather(file.name, group)[0]
        dist.init_process_group(backend, store=dist.FileStore(path), rank=group.rank, world_size=group.size)
        try:
            yield
            gather(None, group)
        finally:
            dist.destroy_process_group()
        gather(None, group)


def _mpirun() -> str:
    beside_python = shutil.which("mpirun", path=os.path.dirname(sys.executable))
    if found := beside_python or shutil.which("mpirun"):
        return found
    raise FileNotFoundError("mpirun is missing; it comes with crossrank's 'bench' extra")


def _be_rank(folder: Path) -> None:
    comm = require_extra("mpi4py.MPI", "bench").COMM_WORLD
    os.sched_setaffinity(0, cores.divide(comm.size)[comm.rank])
    fn, args = cloudpickle.loads((folder / "call").read_bytes())
    with join_communicator(comm, torch.device("cpu")) as group:
        result = fn(group, comm, *args)
    if comm.rank == 0:
        (folder / "result").write_bytes(cloudpickle.dumps(result))


if __name__ == "__main__":
    _be_rank(Path(sys.argv[1]))
