"""Which CPUs each rank gets, and where its shared memory lies. The nodes are made up, but node 0 is real too."""

import ctypes
import os
from pathlib import Path

import pytest
from support import machine

from crossrank.runtime.memory import address_space
from crossrank.runtime.memory.host_memory import HostMemory
from crossrank.runtime.resources import cores, limits, numa

TWO_SOCKETS = machine.nodes("0-3,8-11", "4-7,12-15") | {
    f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list": f"{cpu % 8},{cpu % 8 + 8}" for cpu in range(16)
}
ALTERNATING = machine.nodes("0,2,4,6", "1,3,5,7", "")  # the last has only memory
MIB = 1 << 20


@pytest.fixture
def host(monkeypatch, tmp_path):
    def be_on(files, cpus):
        monkeypatch.setattr(limits, "ROOT", machine.write(tmp_path, files))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))

    return be_on


@pytest.mark.parametrize(
    ("files", "cpus", "expected"),
    [
        (TWO_SOCKETS, range(16), [list(range(16))]),
        (TWO_SOCKETS, range(16), [[0, 1, 2, 3, 8, 9, 10, 11], [4, 5, 6, 7, 12, 13, 14, 15]]),
        (TWO_SOCKETS, range(16), [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13]]),
        (TWO_SOCKETS, [0, 8, 4, 12], [[0], [8], [4], [12]]),
        (TWO_SOCKETS, [0, 1, 2, 3, 4, 5], [[0, 1], [2, 3], [4, 5]]),
        (ALTERNATING, range(8), [[0, 2, 4, 6], [1, 3, 5, 7]]),
        (ALTERNATING, [2, 3], [[2, 3]] * 3),
        ({}, range(5), [[0, 1], [2, 3]]),
    ],
)
def test_ranks_get_whole_cores_of_one_node(host, files, cpus, expected):
    host(files, cpus)
    assert cores.divide(len(expected)) == expected
    assert cores.threads_each(len(expected)) == (len(expected[0]) if len(expected) <= len(cpus) else 1)


def new_memory(nbytes):
    """Its policy, as a process that maps it later finds it, and the bytes that it has taken."""
    descriptor = HostMemory(2).create(nbytes)
    address = address_space.map_anywhere(descriptor, nbytes, shared=True)
    lines = Path("/proc/self/numa_maps").read_text().splitlines()
    taken = os.fstat(descriptor).st_blocks * 512
    address_space.unmap(address, nbytes)
    os.close(descriptor)
    return next(line.split()[1] for line in lines if line.startswith(f"{address:x} ")), taken


def has_memory_policies():
    mode, calls = ctypes.c_int(-1), numa._SYSCALLS.get(os.uname().machine)
    return calls and numa._syscall(calls[1], ctypes.addressof(mode), 0, 0, 0, 0) == 0 and mode.value == 0


@pytest.mark.skipif(not has_memory_policies(), reason="needs mbind, and no policy from numactl")
class TestSharedMemory:
    def test_it_is_bound_to_its_owners_node(self, host):
        host(ALTERNATING, [0, 2])
        assert new_memory(MIB) == ("prefer:0", 0)

    def test_it_is_left_alone_by_a_rank_on_every_node(self, host):
        host(ALTERNATING, [0, 1])
        assert new_memory(MIB) == ("default", 0)

    def test_a_policy_from_numactl_stands(self, host):
        host(ALTERNATING, [0, 2])
        set_mempolicy, local = {"x86_64": 238, "aarch64": 237}[os.uname().machine], 4
        assert numa._syscall(set_mempolicy, local, 0, 0) == 0
        try:
            assert new_memory(MIB) == ("local", 0)
        finally:
            numa._syscall(set_mempolicy, 0, 0, 0)

    def test_if_the_kernel_refuses_its_owner_takes_the_pages_of_scratch(self, host, caplog):
        host({**machine.nodes("0"), "sys/devices/system/node/node1000/cpulist": "1"}, [1])  # no such node
        with caplog.at_level("INFO", "crossrank"):
            assert new_memory(MIB) == ("default", MIB)
            assert new_memory(1024 * MIB) == ("default", 0)
        assert len(caplog.messages) == 1 and "mbind was refused" in caplog.messages[0]
