"""Made-up trees of /proc and /sys, for `limits.ROOT`, and real limits on address space."""

import contextlib
import mmap
import resource
from pathlib import Path

GIB = 1 << 30
V2 = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"


def write(root, files):
    """A host of 64 GiB, of which 48 are available, with these files."""
    meminfo = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {48 << 20} kB"
    for name, text in ({"proc/meminfo": meminfo} | files).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


def in_cgroup(path, files):
    """The files of a process in a cgroup of version 2. Those given are named from the mount."""
    own = {"proc/self/cgroup": f"0::{path}", "proc/self/mountinfo": V2}
    return own | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def tasks_of_a_job(root, size, files):
    """A tree for each rank, which is in the cgroup /job/RANK. They all see the same cgroups."""
    shared = write(root / "shared", in_cgroup("/", {f"job/{rank}/cgroup.procs": "" for rank in range(size)} | files))
    for rank in range(size):
        (write(root / str(rank), in_cgroup(f"/job/{rank}", {})) / "sys").symlink_to(shared / "sys")
    return [root / str(rank) for rank in range(size)]


def nodes(*cpulists):
    return {f"sys/devices/system/node/node{node}/cpulist": cpus for node, cpus in enumerate(cpulists)}


def mapped_bytes():
    return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE


@contextlib.contextmanager
def addresses_left(nbytes):
    """Lower `ulimit -v`, so that this process can map only so much more."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (mapped_bytes() + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
