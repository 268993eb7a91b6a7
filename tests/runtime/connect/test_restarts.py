"""A job that starts again meets in a store that still holds the keys of its earlier attempts."""

import concurrent.futures
import sys
import time

import pytest
import torch.distributed as dist
from support import isolated

import crossrank as cr
from crossrank.runtime.connect.store_meeting import StoreMeeting

WORKER = """
import os, pathlib, sys, time, torch, torch.distributed as dist, crossrank as cr
interface, failing, moment = sys.argv[1:]
first = not (mark := pathlib.Path(__file__).with_name("failed")).exists()

def fail_if(now):
    if first and now == moment and os.environ["NODE"] == failing:
        mark.touch()
        os._exit(3)

fail_if("before")
if interface == "backend":
    dist.init_process_group("crossrank")
    subgroup = dist.new_group()
    reduce = lambda x: dist.all_reduce(x, group=subgroup)
else:
    group = cr.init("cpu", 60)
    reduce = lambda x: cr.all_reduce(x, group)
reduce(x := torch.ones(1))
fail_if("after")
if first and moment == "after":
    time.sleep(float(os.environ["BUSY"]))
reduce(x)
os.write(1, f"sum {x.item()} restarts {os.environ['TORCHELASTIC_RESTART_COUNT']}\\n".encode())
"""
NODES = """
for node in 0 1; do NODE=$node CROSSRANK_HOSTID=node$node "$@" --node-rank $node $WORKER & pids="$pids $!"; done
for pid in $pids; do wait $pid || exit; done
"""
RENDEZVOUS = {
    "static": "--master-addr 127.0.0.1 --master-port 29400",
    "c10d": "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:29400 --rdzv-id job --local-addr 127.0.0.1",
}


def meet(store, rank, name, rounds=2, delay=0.0, timeout=30.0):
    time.sleep(delay)
    meeting = StoreMeeting(store, rank, 3, timeout)
    return [meeting(f"{name}{number}{rank}") for number in range(rounds)]


def together(function, ranks=range(3)):
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        return list(threads.map(function, ranks))


def expected(name):
    return [[f"{name}{number}{rank}" for rank in range(3)] for number in range(2)]


@pytest.mark.parametrize("late", range(3))
@pytest.mark.parametrize("earlier", ["ended", "stopped halfway", "lacked a rank"])
def test_stale_keys_do_no_harm(earlier, late):
    store = dist.HashStore()
    if earlier == "lacked a rank":
        together(lambda rank: pytest.raises(cr.StallError, meet, store, rank, "old", timeout=0.05), [0, 1])
    else:
        together(lambda rank: meet(store, rank, "old", rounds=3 if earlier == "ended" else 1))
    assert together(lambda rank: meet(store, rank, "new", delay=0.05 * (rank == late))) == [expected("new")] * 3


def test_meetings_follow_each_other_at_any_pace():
    store, names = dist.HashStore(), list(map(str, range(30)))
    assert together(lambda rank: [meet(store, rank, name) for name in names]) == [list(map(expected, names))] * 3


def test_a_rank_that_does_not_come_back_is_named():
    store = dist.HashStore()
    together(lambda rank: meet(store, rank, "old"))
    caught = together(lambda rank: pytest.raises(cr.StallError, meet, store, rank, "new", timeout=1), [0, 2])
    assert [each.value.ranks for each in caught] == [[1], [1]]


def test_a_peer_that_starts_over_halfway_is_lost():
    store = dist.HashStore()
    meetings = [StoreMeeting(store, rank, 3, 30) for rank in range(3)]
    together(lambda rank: meetings[rank](None))
    meetings[0].check()
    StoreMeeting(store, 2, 3, 30)
    for call in meetings[0].check, lambda: meetings[1](None):
        with pytest.raises(cr.PeerLostError) as caught:
            call()
        assert caught.value.rank == 2


def restart(folder, rendezvous, worker, busy):
    (folder / "worker.py").write_text(WORKER)
    torchrun = f"-m torch.distributed.run --nnodes 2 --max-restarts 1 {RENDEZVOUS[rendezvous]}".split()
    variables = {"WORKER": f"{folder}/worker.py {worker}", "BUSY": str(busy), "OMP_NUM_THREADS": "1"}
    lines = isolated.run("sh", "-c", NODES, "sh", sys.executable, *torchrun, env=variables, seconds=120).splitlines()
    return sorted(lines)


@pytest.mark.fault
@pytest.mark.parametrize("interface", ["init", pytest.param("backend", marks=pytest.mark.slow)])
def test_torchrun_restarts_nodes_that_count_differently(tmp_path, interface):
    """The healthy node's worker is busy, so its agent restarts it for the other's sake, and doesn't count that."""
    assert restart(tmp_path, "c10d", f"{interface} 1 after", 100) == ["sum 4.0 restarts 0", "sum 4.0 restarts 1"]


@pytest.mark.slow
@pytest.mark.fault
@pytest.mark.parametrize("interface", ["init", "backend"])
@pytest.mark.parametrize("rendezvous", RENDEZVOUS)
@pytest.mark.parametrize("failure", ["0 after", "1 after", "1 before"])
def test_torchrun_restarts_after_a_failure_on_one_node(tmp_path, rendezvous, interface, failure):
    lines = restart(tmp_path, rendezvous, f"{interface} {failure}", 0)
    assert [line.split()[1] for line in lines] == ["4.0"] * 2 and lines[1].endswith("restarts 1")
