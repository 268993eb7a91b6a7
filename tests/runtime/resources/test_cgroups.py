"""CPU quotas and memory limits, read from made-up trees of /proc and /sys."""

import os
import time
from pathlib import Path

import pytest
import torch
from support import disposable, machine
from support.backends import CPU
from support.machine import GIB, in_cgroup
from support.ranks import fresh_group

import crossrank as cr
from crossrank.collectives.choice import ALGORITHMS
from crossrank.engine import memory
from crossrank.launch.pool import RankPool
from crossrank.runtime.resources import cores, limits


def version_1(path, top, files):
    """Beside an empty hierarchy of version 2, as systemd mounts them. `top` is the cgroup that is mounted."""
    mounts = [
        f"31 24 0:27 {top} /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset",
        f"32 24 0:28 {top} /sys/fs/cgroup/cpu,cpuacct rw master:7 - cgroup cgroup rw,cpu,cpuacct",
        f"33 24 0:29 {top} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory",
        "34 24 0:30 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
    ]
    own = {"proc/self/cgroup": f"5:memory:{path}\n4:cpu,cpuacct:{path}\n3:cpuset:/\n0::/"}
    own["proc/self/mountinfo"] = "\n".join(mounts)
    return own | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def limits_1(folder, quota, nbytes):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
        f"memory/{folder}/memory.limit_in_bytes": nbytes,
    }


def limits_2(folder, quota, nbytes):
    return {f"{folder}/cpu.max": f"{quota} 100000", f"{folder}/memory.max": nbytes}


NO_LIMIT_1 = 9223372036854771712
FOUR_CPUS_AND_8_GIB = {
    "a pod": in_cgroup("/", limits_2(".", 450000, 8 * GIB)),
    "an ancestor": in_cgroup("/a/b/c", limits_2("a", 400000, 8 * GIB) | limits_2("a/b/c", "max", "max")),
    "the least of each": in_cgroup("/a/b", limits_2("a", 400000, 9 * GIB) | limits_2("a/b", 800000, 8 * GIB)),
    "not a sibling": in_cgroup("/a", limits_2("a", 400000, 8 * GIB) | limits_2("b", 100000, GIB)),
    "a mount with a space": in_cgroup("/a:b", limits_2("x y/a:b", 400000, 8 * GIB))
    | {"proc/self/mountinfo": machine.V2.replace("/cgroup ", r"/cgroup/x\040y ")},
    "a mount from outside the namespace": in_cgroup("/", limits_2(".", 400000, 8 * GIB))
    | {"proc/self/mountinfo": machine.V2.replace(" / ", " /../.. ")},
    "v1, an ancestor": version_1("/a/b", "/", limits_1("a", 400000, 8 * GIB) | limits_1("a/b", -1, NO_LIMIT_1)),
    "v1, a container": version_1("/docker/1f", "/docker/1f", limits_1(".", 400000, 8 * GIB)),
    "v1, a hidden ancestor": version_1(
        "/pod/1f",
        "/pod/1f",
        limits_1(".", 400000, NO_LIMIT_1) | {"memory/memory.stat": f"hierarchical_memory_limit {8 * GIB}"},
    ),
}
UNLIMITED = {
    "no cgroups": {},
    "v1": version_1("/a", "/", limits_1("a", -1, NO_LIMIT_1)),
    "v2": in_cgroup("/a", limits_2("a", "max", "max")),
    "outside the mount": in_cgroup("/../b", limits_2(".", 100000, GIB)),
}


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Call it with files, to be on a host of 32 CPUs that has them."""
    monkeypatch.setattr(limits, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)))
    return lambda files: machine.write(tmp_path, files)


@pytest.mark.parametrize("layout", FOUR_CPUS_AND_8_GIB)
def test_the_tightest_limits_are_found(host, layout):
    host(FOUR_CPUS_AND_8_GIB[layout])
    assert (limits.usable_cores(), cores.threads_each(2), cores.threads_each(8)) == (4, 2, 1)
    assert min(found.limit for found in limits.memory_limits().values()) == 8 * GIB


@pytest.mark.parametrize("layout", UNLIMITED)
def test_without_limits_the_whole_host_counts(host, layout):
    host(UNLIMITED[layout])
    assert (limits.usable_cores(), cores.threads_each(2), limits.memory_limits()) == (32, 16, {})


def test_cached_files_count_as_free_and_shared_memory_does_not(host):
    stat = f"shmem {GIB}\nactive_file {GIB}\ninactive_file {2 * GIB}\n"
    host(in_cgroup("/", {"memory.max": 8 * GIB, "memory.current": 5 * GIB, "memory.stat": stat}))
    assert [found.free for found in limits.memory_limits().values()] == [6 * GIB]
    usage = {"memory/memory.usage_in_bytes": 5 * GIB, "memory/memory.stat": f"active_file 1\ntotal_active_file {GIB}"}
    host(version_1("/", "/", limits_1(".", -1, 8 * GIB) | usage))
    assert [found.free for found in limits.memory_limits().values()] == [4 * GIB]


def on_tasks(folder, files, function, *args):
    """`function(group, *args)` on two ranks of a host with 32 CPUs, which have the cgroups /job/0 and /job/1."""
    results, errors = disposable.attempt(CPU, 2, _as_task, machine.tasks_of_a_job(folder, 2, files), function, args)
    assert not errors
    return [results[0], results[1]]


def _as_task(group, roots, function, args):
    limits.ROOT, os.sched_getaffinity = roots[group.rank], lambda pid: set(range(32))
    cores._crowding.clear()  # as a rank that another launcher has just started
    return function(group, *args)


def threads_and_crowding(group, threads, variables):
    del os.environ["OMP_NUM_THREADS"]
    torch.set_num_threads(threads)
    with fresh_group(group, env=variables) as group, group.split(group.rank) as alone:
        assert alone.internals.island.crowding == group.internals.island.crowding
        return torch.get_num_threads(), group.internals.island.link.crowded


@pytest.mark.parametrize(
    ("files", "threads", "variables", "expected"),
    [
        ({}, 32, {}, [(16, False)] * 2),
        ({"job/cpu.max": "600000 100000"}, 32, {}, [(3, False)] * 2),
        ({"job/cpu.max": "150000 100000"}, 32, {}, [(1, True)] * 2),
        ({"job/0/cpu.max": "50000 100000", "job/1/cpu.max": "200000 100000"}, 32, {}, [(1, True), (2, False)]),
        ({"job/cpu.max": "600000 100000"}, 5, {}, [(5, False)] * 2),
        ({"job/cpu.max": "600000 100000"}, 32, {"OMP_NUM_THREADS": "32"}, [(32, False)] * 2),
    ],
    ids=["no quota", "a shared quota", "under a CPU each", "own quotas", "the program's choice", "the user's choice"],
)
def test_threads_and_spinning_follow_the_quota(tmp_path, files, threads, variables, expected):
    assert on_tasks(tmp_path, files, threads_and_crowding, threads, variables) == expected


def launched_threads(root):
    limits.ROOT = root
    before = os.environ.pop("OMP_NUM_THREADS")
    try:
        with RankPool(1, device="cpu", fork=True) as pool:
            return pool.run(lambda group: (torch.get_num_threads(), os.sched_getaffinity(0))), os.sched_getaffinity(0)
    finally:
        limits.ROOT, os.environ["OMP_NUM_THREADS"] = Path("/"), before


def test_a_launched_rank_has_the_quotas_threads_and_all_its_cpus(tmp_path):
    root = machine.write(tmp_path, in_cgroup("/", {"cpu.max": "100000 100000"}))
    ranks, cpus = disposable.in_nursery(launched_threads, root)
    assert ranks == [(1, cpus)]


def cpu_seconds_of_short_waits(group):
    with fresh_group(group) as group:
        cr.barrier(group)
        cpu, wall = time.thread_time(), time.monotonic()
        for _ in range(200):
            time.sleep(0.0015 * group.rank)
            cr.barrier(group)
        return time.thread_time() - cpu, time.monotonic() - wall


def test_waits_dont_use_up_a_small_quota(tmp_path):
    (cpu, wall), _ = on_tasks(tmp_path, {"job/cpu.max": "100000 100000"}, cpu_seconds_of_short_waits)
    assert cpu < 0.075  # of the 0.3 s that it waits
    assert wall < 200 * 0.02  # a sleeper that isn't woken looks again after 20 ms


def median_seconds_of_each_call(group):
    with fresh_group(group) as group:
        peer, large = 1 - group.rank, torch.ones(1 << 18)

        def send_and_recv():
            (cr.recv if group.rank else cr.send)(large, group, peer)

        def all_reduce(algorithm):
            assert cr.all_reduce(torch.ones(100), group, algorithm=algorithm).eq(2).all()

        calls = [send_and_recv, *(lambda a=a: all_reduce(a) for a in ALGORITHMS if a != "nvls_packet")]
        medians = []
        for call in calls:
            starts = [(time.monotonic(), call())[0] for _ in range(40)]
            medians.append(torch.tensor(starts, dtype=torch.float64).diff().median().item())
        return medians


def test_ranks_that_sleep_at_once_are_woken_by_every_protocol(tmp_path):
    for medians in on_tasks(tmp_path, {"job/cpu.max": "100000 100000"}, median_seconds_of_each_call):
        assert max(medians) < 0.015


def refusal_of_3_gib(group):
    with fresh_group(group) as group:
        try:
            group.empty(3 * GIB, torch.uint8)
        except MemoryError as error:
            cr.barrier(group)
            return str(error)


def test_shared_memory_beyond_a_limit_is_refused_on_all_ranks(tmp_path):
    first, second = on_tasks(tmp_path, {"job/memory.max": 4 * GIB}, refusal_of_3_gib)
    assert first == second and f"job/memory.max allows {4 * GIB:,} bytes for 2 of the ranks" in first


def test_ranks_with_limits_of_their_own_dont_share_them(tmp_path):
    files = {"job/0/memory.max": 4 * GIB, "job/1/memory.max": 4 * GIB}
    assert on_tasks(tmp_path, files, refusal_of_3_gib) == [None, None]


@pytest.mark.parametrize(
    ("files", "expected", "cause"),
    [
        ({}, 24 * GIB, ""),
        ({"job/memory.max": 8 * GIB, "job/memory.current": 2 * GIB}, 3 * GIB, "job/memory.max allows 8.59 GB"),
        ({"job/memory.max": 8 * GIB, "job/memory.high": 4 * GIB}, 2 * GIB, "job/memory.high allows 4.29 GB"),
        ({"job/0/memory.max": 8 * GIB, "job/1/memory.max": 6 * GIB}, 6 * GIB, "job/1/memory.max allows 6.44 GB"),
    ],
)
def test_the_engine_plans_for_its_share_of_what_the_limits_leave(tmp_path, files, expected, cause):
    first, second = on_tasks(tmp_path, files, memory.find_room)
    assert first == second and first.nbytes == expected and first.cause.endswith(cause)
