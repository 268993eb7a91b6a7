"""`init` under each launcher's variables, and inside torch.distributed."""

import os
import shutil
import socket
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from support import disposable
from support.backends import CPU
from support.ranks import environment

import crossrank as cr
from crossrank.runtime.connect import launchers

# {r} is the rank, {job} a number of the job's own and {port} a free port.
STORE = "MASTER_ADDR=127.0.0.1 MASTER_PORT={port}"
OPEN_MPI = "OMPI_COMM_WORLD_RANK={r} OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK={r} PMIX_NAMESPACE=prte{job}"
SLURM = "SLURM_PROCID={r} SLURM_STEP_NUM_TASKS=3 SLURM_JOB_ID={job} SLURM_STEP_ID=0"
LAUNCHERS = {
    "variables alone": f"RANK={{r}} WORLD_SIZE=3 {STORE}",
    "Open MPI on one host": f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=3",
    "Open MPI on several": f"{OPEN_MPI} OMPI_COMM_WORLD_LOCAL_SIZE=1 {STORE}",
    "MPICH on one host": "PMI_RANK={r} PMI_SIZE=3 MPI_LOCALRANKID={r} MPI_LOCALNRANKS=3",
    "MPICH on several": f"PMI_RANK={{r}} PMI_SIZE=3 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1 {STORE}",
    "srun on one node": f"{SLURM} SLURM_STEP_NUM_NODES=1 PMI_RANK={{r}} PMI_SIZE=3",
    "srun on several": f"{SLURM} SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=127.0.0.[1-2] MASTER_PORT={{port}}",
    "torchrun within srun": f"RANK={{r}} WORLD_SIZE=3 {STORE} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1",
}


def variables(text, **fields):
    return dict(pair.split("=") for pair in text.format(**fields).split())


def become(world, launcher):
    """The ranks take their places in reverse, to show that they read them."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    port = world.internals.control.gather(port, "the port")[0]
    os.environ.update(variables(LAUNCHERS[launcher], r=2 - world.rank, job=os.getppid(), port=port))


def join_twice(world, launcher):
    become(world, launcher)
    with cr.init("cpu", 60) as first, cr.init("cpu", 60) as second:
        return first.rank, cr.all_gather(torch.tensor(world.rank), second).tolist(), second.transport(1)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_take_the_places_that_the_launcher_gives(launcher):
    expected = {rank: (2 - rank, [2, 1, 0], "P2P") for rank in range(3)}
    assert disposable.attempt(CPU, 3, join_twice, launcher) == (expected, {})


def join_around_torch_distributed(world):
    become(world, "variables alone")
    with cr.init("cpu", 60) as before:
        dist.init_process_group("gloo")
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["MASTER_ADDR"]
        os.environ.update(PMI_ID="0", PMI_PORT="localhost:1")  # which alone would be refused
        with cr.init("cpu", 60) as within:
            dist.all_reduce(x := torch.ones(1))
            return within.rank == before.rank == dist.get_rank(), cr.all_reduce(x, within).item()


def test_torch_distributed_shares_the_port_and_gives_the_places():
    assert disposable.attempt(CPU, 3, join_around_torch_distributed) == (dict.fromkeys(range(3), (True, 9)), {})


def join_without(world, launcher, absent):
    become(world, launcher)
    if 2 - world.rank != absent:
        with pytest.raises(cr.StallError, match="set-up") as caught:
            cr.init("cpu", 0.7)
        world.internals.control.gather(None, "the end", [rank for rank in range(3) if 2 - rank != absent])
        return caught.value.ranks


@pytest.mark.fault
@pytest.mark.parametrize("absent", [0, 2])
@pytest.mark.parametrize("launcher", ["variables alone", "Open MPI on one host"])
def test_a_rank_that_never_joins_is_named(launcher, absent):
    expected = {rank: None if 2 - rank == absent else [absent] for rank in range(3)}
    assert disposable.attempt(CPU, 3, join_without, launcher, absent) == (expected, {})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "found no launcher"),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", "found no launcher"),
        ("PMI_ID=0 PMI_PORT=localhost:1 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", "-pmi-port"),
        ("RANK=2 WORLD_SIZE=2", "RANK=2 is no rank"),
        ("RANK=first WORLD_SIZE=2", "RANK must be a whole number"),
        ("RANK=0 WORLD_SIZE=65", "from 1 to 64"),
        ("RANK=0 WORLD_SIZE=2", "set MASTER_ADDR"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=70000", "MASTER_PORT"),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={port}", "set MASTER_PORT to a free one"),
        ("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=1", "mpirun -x MASTER_ADDR"),
    ],
)
def test_variables_that_make_no_job_are_refused(text, words):
    with socket.create_server(("127.0.0.1", 0)) as taken, environment(variables(text, port=taken.getsockname()[1])):
        with pytest.raises(ValueError, match=words):
            cr.init("cpu")


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("a", "a"),
        ("a,b", "a"),
        ("gpu[03-07,09],login", "gpu03"),
        ("rack[1,2]-n[10-12]", "rack1-n10"),
        ("x,y[1-2]", "x"),
    ],
)
def test_the_master_is_the_first_node_of_a_slurm_list(nodes, first):
    assert launchers.first_node(nodes) == first


def test_under_open_mpi():
    if not (mpirun := shutil.which("mpirun", path=os.path.dirname(sys.executable))):
        pytest.skip("needs the openmpi package")
    program = "import crossrank as cr, torch; g = cr.init('cpu'); assert cr.all_reduce(torch.ones(1), g) == 2 == g.size"
    words = [mpirun, "--allow-run-as-root", "--oversubscribe", "-np", "2", sys.executable, "-c", program]
    subprocess.run(words, check=True, stdin=subprocess.DEVNULL)
