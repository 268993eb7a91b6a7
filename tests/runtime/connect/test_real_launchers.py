"""MPICH and Ray themselves, where they are installed. MPICH is found as `mpiexec.hydra` on the PATH."""

import importlib.util
import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from support import isolated
from support.checkpoints import tiny_model

from crossrank.toolchain.cache import cache_folder

EXAMPLES = Path(__file__).parents[3] / "examples"
SUM = """
import os, torch, crossrank as cr
with cr.init("cpu", 60) as g:
    os.write(1, f"{g.rank} {cr.all_reduce(torch.tensor(g.rank + 1), g).item()} {g.transport(1 - g.rank)}\\n".encode())
"""
DEATH = """
import ray, crossrank as cr, os, sys, torch
from ray_actors import Rank
ray.init(include_dashboard=False)

class Member(Rank):
    def try_sum(self):
        try:
            return self.sum([1.0])
        except cr.PeerLostError as error:
            return error.rank

    def join_torch(self, rank, host, port):
        torch.distributed.init_process_group("crossrank", f"tcp://{host}:{port}", rank=rank, world_size=2)
        self.group = cr.init("cpu")

    def launch(self):
        return cr.launch(lambda group: (group.size, os.environ.get("RANK")), 2, device="cpu")

make = ray.remote(Member).options(num_cpus=0).remote
first, second = make(), make()
place = ray.get(first.free_address.remote())
ray.get([first.join.remote(0, 2, *place), second.join.remote(1, 2, *place)])
ray.kill(second)
results = [ray.get(first.try_sum.remote())]
second = make()
ray.get([first.join.remote(0, 2, *place), second.join.remote(1, 2, *place)])
results += ray.get([first.try_sum.remote(), second.try_sum.remote()])
place = ray.get(first.free_address.remote())
ray.get([first.join_torch.remote(0, *place), second.join_torch.remote(1, *place)])
results += ray.get([first.try_sum.remote(), second.try_sum.remote(), first.launch.remote()])
print(results)
"""


def mpich(*words):
    if not (mpiexec := shutil.which("mpiexec.hydra")):
        pytest.skip("needs MPICH")
    return isolated.run(mpiexec, "-launcher", "fork", *words)


@pytest.mark.parametrize(
    ("flags", "wrapper"),
    [
        ("", ""),
        ("", '"$@"; exit'),
        ("-hosts 127.0.0.1,127.0.0.2 -genv MASTER_ADDR 127.0.0.1", 'CROSSRANK_HOSTID=host$PMI_RANK "$@"'),
    ],
)
def test_a_program_under_mpich(flags, wrapper):
    shell = ["sh", "-c", wrapper, "sh"] if wrapper else []
    lines = mpich(*flags.split(), "-n", 2, *shell, sys.executable, "-c", SUM).splitlines()
    assert sorted(lines) == [f"{rank} 3 {'NET' if '-hosts' in flags else 'P2P'}" for rank in range(2)]


def test_mpichs_port_mode_is_refused_and_not_taken_for_separate_jobs():
    command = ["sh", "-c", '! "$@" 2>&1', "sh", sys.executable, *"-m crossrank perf all_reduce --device cpu".split()]
    assert mpich("-pmi-port", "-n", 2, *command).count("leave that option out") == 2


@pytest.mark.parametrize(("processes", "flags"), [(2, ""), (1, "-g 2")])
def test_perf_under_mpich(processes, flags):
    words = f"-m crossrank perf all_reduce -b 1K -e 1K --device cpu {flags}".split()
    text = mpich("-n", processes, sys.executable, *words)
    assert text.count("nRanks 2") == text.count("values : 0 OK") == 1


@pytest.mark.slow
def test_generate_and_doctor_under_mpich():
    model, command = tiny_model("granitemoe"), ["-n", 2, sys.executable, "-m", "crossrank"]
    options = "--device cpu --prompt-ids 5,17,2 --max-new-tokens 4 --json".split()
    (output,) = json.loads(mpich(*command, "generate", model.folder, *options))["outputs"]
    assert output["token_ids"] == model.greedy([5, 17, 2], 4)
    assert mpich(*command, "doctor", "--device", "cpu").count("Transports of 2 ranks") == 1


def with_ray(*words):
    if not importlib.util.find_spec("ray"):
        pytest.skip("needs Ray")
    with tempfile.TemporaryDirectory() as folder:  # pytest's own is too long for the names of Ray's sockets
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "RAY_ADDRESS": "local"}
        # Without a cluster's file Ray asks the clouds' metadata servers where it is, and without the second variable it
        # looks for a route to a public address.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        variables |= {"HOME": folder, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        variables["CROSSRANK_CACHE_DIR"] = str(cache_folder())
        variables["PYTHONPATH"] = ":".join([str(EXAMPLES), *sys.path])
        return isolated.run(sys.executable, *words, env=variables)


@pytest.mark.slow
def test_the_ray_example():
    assert "[[2.0, 10.0], [2.0, 10.0]]" in with_ray(EXAMPLES / "ray_actors.py")


@pytest.mark.slow
@pytest.mark.fault
def test_a_killed_ray_actor_is_named_and_replaced():
    assert "[1, [2.0], [2.0], [2.0], [2.0], [(2, None), (2, None)]]" in with_ray("-c", DEATH)
