"""A launcher of one process, such as `srun --pty bash`, only lends a machine: commands start their own ranks there."""

import json
import os

import pytest
from support import disposable
from support.checkpoints import tiny_model
from support.ranks import environment

import crossrank as cr
from crossrank.runtime.connect import launchers

ONE_TASK = {
    "srun": "SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=7",
    "torchrun": "RANK=0 LOCAL_RANK=0 WORLD_SIZE=1 TORCHELASTIC_USE_AGENT_STORE=True TORCHELASTIC_RUN_ID=none",
    "Open MPI": "OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 PMIX_NAMESPACE=prte7",
    "MPICH": "PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1",
}
ONE_TASK = {name: dict(pair.split("=") for pair in text.split()) for name, text in ONE_TASK.items()}
SLURM = ONE_TASK["srun"]
under_each = pytest.mark.parametrize("variables", ONE_TASK.values(), ids=list(ONE_TASK))


def output(variables, *words):
    status, text = disposable.command(*words, env=variables)
    assert status == 0, text
    return text


@under_each
def test_perf(variables):
    assert "nRanks 2" in output(variables, *"perf all_reduce -b 1K -e 1K -g 2 --device cpu".split())


def test_doctor():
    assert "Transports of 3 ranks" in output(SLURM, "doctor", "--device", "cpu", "-n", 3)


@pytest.mark.slow
def test_bench_and_its_open_mpi():
    text = output(SLURM, *"bench collectives --only all_reduce --quick --device cpu --ranks 2".split())
    assert "2 ranks" in text and "Open MPI" in text


@pytest.mark.parametrize("tasks", [1, 2])
def test_run_starts_its_ranks_and_warns_if_several_tasks_do(tmp_path, tasks):
    program = "import crossrank as cr, os; os.write(1, b'%d ranks ' % cr.init('cpu').size)"
    (tmp_path / "program.py").write_text(program + "; assert 'SLURM_PROCID' not in os.environ")
    text = output(SLURM | {"SLURM_STEP_NUM_TASKS": str(tasks)}, "run", "-n", 2, tmp_path / "program.py")
    assert text.count("2 ranks") == 2 and ("each of the 2 processes of srun" in text) == (tasks == 2)


def test_launch():
    with environment(SLURM):
        assert cr.launch(lambda group: (group.size, launchers.find()), 2, device="cpu") == [(2, None)] * 2
        with cr.init("cpu") as alone:
            assert alone.size == 1


def test_generate_and_its_llm():
    model, options = tiny_model("granitemoe"), "--device cpu --prompt-ids 5,17,2 --max-new-tokens 3 --json --quiet"
    text = output(SLURM | {"CROSSRANK_DEBUG": "INFO"}, "generate", model.folder, "--ranks", 2, *options.split())
    result = json.loads("".join(line for line in text.splitlines() if " crossrank " not in line))
    assert result["outputs"][0]["token_ids"] == model.greedy([5, 17, 2], 3) and "0[0] -> 1[0] via P2P" in text


def test_several_tasks_are_the_ranks_so_a_count_is_refused():
    for words in "perf all_reduce -g 2", "doctor -n 2":
        status, text = disposable.command(*words.split(), env=SLURM | {"SLURM_STEP_NUM_TASKS": "2"})
        assert status == 1 and "can't be used" in text


@under_each
def test_ranks_forget_the_place_and_keep_the_settings(variables):
    kept = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "4", "OMPI_MCA_btl": "self", "PMIX_MCA_gds": "hash"}
    with environment(variables | kept):
        launchers.forget()
        assert launchers.find() is None and kept.items() <= os.environ.items()


@pytest.mark.parametrize("name", ["RANK", "WORLD_SIZE", "MASTER_ADDR"])
def test_a_programs_own_variable_reaches_the_ranks(name):
    with environment({name: "8"}):
        launchers.forget()
        assert os.environ[name] == "8"
