"""Which NUMA node each CPU belongs to, and putting shared memory on the nodes where this process runs."""

import ctypes
import os
import platform
import re
from collections.abc import Collection

from crossrank.runtime import logs
from crossrank.runtime.memory import address_space
from crossrank.runtime.resources import limits

_libc = ctypes.CDLL(None, use_errno=True)
_SYSCALLS = {"x86_64": (237, 239), "aarch64": (235, 236)}  # mbind and get_mempolicy, which glibc doesn't wrap
_DEFAULT, _PREFERRED, _INTERLEAVE = 0, 1, 3
_MOST_TAKEN_EARLY = 64 << 20  # covers the scratch of 64 CPU ranks, which peers write to


def by_node(cpus: Collection[int]) -> dict[int, list[int]]:
    """These CPUs by their node, in order. A kernel without NUMA has only node 0."""
    node_of = _node_of_cpus()
    nodes: dict[int, list[int]] = {}
    for node, cpu in sorted((node_of.get(cpu, 0), cpu) for cpu in cpus):
        nodes.setdefault(node, []).append(cpu)
    return nodes


def keep_near(descriptor: int, nbytes: int) -> None:
    """Bind a new shared file to this process's nodes. A page otherwise lies on the node of whoever touches it first."""
    if not (nodes := _home_nodes()):
        return
    address = address_space.map_anywhere(descriptor, nbytes, shared=True)
    bound = _prefer(nodes, address, nbytes)  # the policy stays with the file
    address_space.unmap(address, nbytes)
    if bound:
        return
    if nbytes <= _MOST_TAKEN_EARLY:  # taking the pages now places them too, but takes even those that stay unused
        os.posix_fallocate(descriptor, 0, nbytes)
    else:
        logs.info("INIT", "mbind was refused, so %d bytes of shared memory may lie on a peer's NUMA node", nbytes)


def _home_nodes() -> list[int]:
    """Where this process's memory belongs. Empty if it runs on every node, or has a policy, as from numactl."""
    node_of = _node_of_cpus()
    nodes = sorted({node_of.get(cpu, 0) for cpu in os.sched_getaffinity(0)})
    if len(nodes) >= len(set(node_of.values())):
        return []
    mode = ctypes.c_int(_DEFAULT)
    if platform.machine() in _SYSCALLS:  # a refusal leaves the default
        _syscall(_SYSCALLS[platform.machine()][1], ctypes.addressof(mode), 0, 0, 0, 0)
    return nodes if mode.value == _DEFAULT else []


def _prefer(nodes: list[int], address: int, nbytes: int) -> bool:
    """Take a mapped file's pages from these nodes while they have room, whichever process touches them first.

    False if the kernel refuses, as it does in a container without CAP_SYS_NICE.
    """
    if platform.machine() not in _SYSCALLS:
        return False
    mask = (ctypes.c_uint64 * (max(nodes) // 64 + 1))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    mode = _PREFERRED if len(nodes) == 1 else _INTERLEAVE
    num_bits = 64 * len(mask) + 1  # the kernel reads one fewer
    return _syscall(_SYSCALLS[platform.machine()][0], address, nbytes, mode, ctypes.addressof(mask), num_bits, 0) == 0


def _syscall(*words: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, words)))


def _node_of_cpus() -> dict[int, int]:
    return {
        cpu: int(file.parent.name.removeprefix("node"))
        for file in (limits.ROOT / "sys/devices/system/node").glob("node[0-9]*/cpulist")
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", limits.read(file))
        for cpu in range(int(first), int(last or first) + 1)
    }
