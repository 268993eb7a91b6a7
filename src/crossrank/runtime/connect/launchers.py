"""What each launcher tells a process about its place in the job."""

import contextlib
import os
import re
import socket
import struct
from typing import NamedTuple

from crossrank.runtime import logs

RUN_VARIABLE = "CROSSRANK_RUN_ID"
_DEFAULT_PORT = 29500
# By the variables that show a launcher: those with which it gives a process its place. Its settings aren't among them.
_PLACE_VARIABLES = {
    "RANK WORLD_SIZE": r"((LOCAL|GROUP|ROLE)_)?(RANK|WORLD_SIZE)|ROLE_NAME",
    "TORCHELASTIC_USE_AGENT_STORE": rf"TORCHELASTIC_.*|MASTER_(ADDR|PORT)|{RUN_VARIABLE}",
    "OMPI_COMM_WORLD_SIZE": r"OMPI_(COMM_WORLD_.*|WORLD_.*|UNIVERSE_SIZE|MCA_(ess|orte|pmix).*)|PRTE_LAUNCHED",
    "PMIX_RANK": r"PMIX_(?!MCA_).*",
    "PMI_SIZE": r"PMI_.*|MPI_LOCAL(RANKID|NRANKS)",
    "PMI_ID PMI_PORT": r"PMI_.*|MPI_LOCAL(RANKID|NRANKS)",
    "SLURM_STEP_NUM_TASKS": r"SLURM_(PROCID|LOCALID|GTIDS|NTASKS|NPROCS|STEP_NUM_TASKS)",
}


class Place(NamedTuple):
    launcher: str
    rank: int
    size: int
    local_rank: int | None
    local_job: str | None = None  # if all ranks are on this host, something that they alone have in common
    master: tuple[str, int] | None = None  # unless MASTER_ADDR and MASTER_PORT say otherwise


def find() -> Place | None:
    """Launchers nest, as torchrun does in srun, so the one that is usually innermost comes first."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        job = None if "TORCHELASTIC_RUN_ID" in env else env.get(RUN_VARIABLE)  # a torchrun within `crossrank run`
        return _place("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK")._replace(local_job=job)
    if "OMPI_COMM_WORLD_SIZE" in env:
        place = _place("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK")
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid") or _starter()
        return place._replace(local_job=job if _number("OMPI_COMM_WORLD_LOCAL_SIZE") == place.size else None)
    if "PMI_ID" in env and "PMI_PORT" in env and "PMI_SIZE" not in env:
        raise ValueError("with -pmi-port, MPICH's mpirun doesn't tell a process the job's size; leave that option out")
    # sbatch sets SLURM_PROCID too, but only srun sets the step's variables. It may also speak MPICH's PMI.
    is_step = "SLURM_STEP_NUM_TASKS" in env and "SLURM_PROCID" in env
    if "PMI_SIZE" in env and ("MPI_LOCALRANKID" in env or not is_step):
        place = _place("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
        return place._replace(local_job=_starter() if _number("MPI_LOCALNRANKS") == place.size else None)
    if is_step:
        place = _place("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        number, step, nodes = (
            _number("SLURM_JOB_ID") or 0,
            _number("SLURM_STEP_ID") or 0,
            env.get("SLURM_STEP_NODELIST"),
        )
        master = (first_node(nodes), 20000 + (number * 64 + step) % 9000) if nodes else None
        return place._replace(
            local_job=f"{number}.{step}" if _number("SLURM_STEP_NUM_NODES") == 1 else None, master=master
        )
    return None


def find_several() -> Place | None:
    """The place in a job of several processes. A launcher of one, such as `srun --pty bash`, only lends a machine."""
    place = find()
    return place if place and place.size > 1 else None


def warn_if_several(starter: str, remedy: str) -> None:
    """For what always starts ranks of its own, which a user may expect to span the launcher's processes."""
    with contextlib.suppress(ValueError):  # variables that make no job
        if (place := find_several()) and place.rank == 0:
            text = "%s starts separate ranks in each of the %d processes of %s; %s"
            logs.warning(text, starter, place.size, place.launcher, remedy)


def forget() -> None:
    """Before starting ranks, which would otherwise take this process's place in an outer job for their own."""
    names = set(os.environ)
    patterns = [pattern for signs, pattern in _PLACE_VARIABLES.items() if names.issuperset(signs.split())]
    for name in names:
        if any(re.fullmatch(pattern, name) for pattern in patterns):
            del os.environ[name]


def master_of(place: Place) -> tuple[str, int]:
    host, port = place.master or ("", _DEFAULT_PORT)
    host, port = os.environ.get("MASTER_ADDR") or host, _number("MASTER_PORT") or port
    if not host:
        how = ": mpirun -x MASTER_ADDR=HOST, or with MPICH -genv MASTER_ADDR HOST" if place.launcher == "mpirun" else ""
        raise ValueError(f"set MASTER_ADDR to the name or address of rank 0's host{how}")
    if port > 65535:
        raise ValueError(f"MASTER_PORT must be at most 65535, not {port}")
    return host.removeprefix("[").removesuffix("]"), port


def first_node(nodes: str) -> str:
    """The first host in a Slurm list such as `rack[1-2]-gpu[03,07-09],login`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _place(launcher: str, rank_variable: str, size_variable: str, local_variable: str) -> Place:
    rank, size = _number(rank_variable), _number(size_variable)
    if rank is None or size is None or rank >= size:
        raise ValueError(f"{rank_variable}={rank} is no rank of a job with {size_variable}={size}")
    return Place(launcher, rank, size, _number(local_variable))


def _number(variable: str) -> int | None:
    value = os.environ.get(variable, "").strip()
    if value and not value.isdecimal():
        raise ValueError(f"{variable} must be a whole number, not {value!r}")
    return int(value) if value else None


def _starter() -> str:
    """The process that started this host's ranks. A wrapper script may stand between, but PMI's socket leads to it."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        with socket.fromfd(int(os.environ["PMI_FD"]), socket.AF_UNIX, socket.SOCK_STREAM) as pmi:
            return str(struct.unpack("iII", pmi.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0])
    return os.environ.get("PMI_PORT") or str(os.getppid())
