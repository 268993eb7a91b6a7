"""What this process may use: its cgroups' CPU quotas and memory limits, and its limit on address space.

A cgroup's limit covers all that lies below it, so those of the process's own cgroup and of every ancestor count.
"""

import ctypes
import mmap
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

ROOT = Path("/")  # of /proc and /sys

_M_ARENA_MAX, _ARENA_BYTES = -8, 64 << 20


class MemoryLimit(NamedTuple):
    file: str  # where it is set
    limit: int
    free: int  # counting cached files, which the kernel drops before it refuses memory


def usable_cores() -> int:
    """How many threads can run all the time: the CPUs that this process may run on, or fewer under a quota."""
    return max(1, int(min([len(os.sched_getaffinity(0)), *cpu_quotas().values()])))


def cpu_quotas() -> dict[str, float]:
    """In CPUs, by a key that is the same for all of this host's processes that share the quota."""
    quotas = {}
    for key, folder in _cgroups("cpu"):
        words = read(folder / "cpu.max").split() or [read(folder / f"cpu.cfs_{n}_us") for n in ("quota", "period")]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            quotas[key] = int(words[0]) / int(words[1])
    return quotas


def memory_limits(*, throttling: bool = False) -> dict[str, MemoryLimit]:
    """Keyed as `cpu_quotas` is. With `throttling`, memory.high counts too, above which a process is only slowed."""
    found, physical = {}, physical_memory()
    names = ["memory.max", "memory.limit_in_bytes", *(["memory.high"] if throttling else [])]
    for key, folder in _cgroups("memory"):
        stat = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", read(folder / "memory.stat"))}
        values = [(int(text), name) for name in names if (text := read(folder / name)).isdecimal()]
        if "hierarchical_memory_limit" in stat:  # version 1 tells of ancestors that a container can't see
            values.append((stat["hierarchical_memory_limit"], "memory.stat"))
        limit, name = min(values, default=(physical, ""))
        if limit < physical:
            used = int(read(folder / "memory.current") or read(folder / "memory.usage_in_bytes") or 0)
            cached = sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in ("active_file", "inactive_file"))
            found[key] = MemoryLimit(str(folder / name), limit, max(0, limit - max(0, used - cached)))
    return found


def physical_memory() -> int:
    return _meminfo("MemTotal")


def available_memory() -> int:
    """The host's, whatever the cgroups allow."""
    return _meminfo("MemAvailable")


def address_limit() -> int | None:
    """`ulimit -v`, in bytes. Addresses count against it even if no memory is behind them."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit < 0 else limit


def free_addresses() -> int:
    """How many more bytes this process may map."""
    limit = address_limit()
    if limit is None:
        return 1 << 62
    return max(0, limit - int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE)


def address_note() -> str:
    """For the end of an error that the limit on address space may have caused. Empty if there is none."""
    limit = address_limit()
    return "" if limit is None else f"; `ulimit -v` (RLIMIT_AS) allows the process {limit:,} bytes of address space"


def bound_malloc_arenas() -> None:
    """glibc reserves an arena for each thread, up to 8 a core. Keep them to a sixteenth of the address space."""
    limit = address_limit()
    chosen = "MALLOC_ARENA_MAX" in os.environ or "arena_max" in os.environ.get("GLIBC_TUNABLES", "")
    if limit is not None and not chosen:
        most = max(2, limit // 16 // _ARENA_BYTES)
        if most < 8 * (os.cpu_count() or 1) and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
            mallopt(_M_ARENA_MAX, most)


def read(file: Path) -> str:
    """A file of /proc or /sys, or nothing if this kernel or container doesn't show it."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""


def _meminfo(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", (ROOT / "proc/meminfo").read_text())[0]) << 10


def _cgroups(controller: str) -> Iterator[tuple[str, Path]]:
    """The folders of this process's cgroup and its visible ancestors, each with a key that no namespace changes."""
    paths = {}  # by controller; version 2 has the empty name
    for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", read(ROOT / "proc/self/cgroup"), re.MULTILINE):
        paths.update(dict.fromkeys(controllers.split(","), PurePosixPath(path)))
    mounts = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, point, kind, options in re.findall(mounts, read(ROOT / "proc/self/mountinfo"), re.MULTILINE):
        name = "" if kind == "cgroup2" else controller
        if name in paths and (not name or name in options.split(",")):
            for step in _steps_up(paths[name], PurePosixPath(_unescape(top))):
                folder = ROOT / _unescape(point).lstrip("/") / step
                try:
                    found = folder.stat()
                except OSError:  # another mount hides this one
                    continue
                yield f"{found.st_dev}:{found.st_ino}", folder


def _steps_up(path: PurePosixPath, top: PurePosixPath) -> list[PurePosixPath]:
    """A cgroup and its ancestors, relative to a mount of the cgroup `top`. Both start at the namespace's root."""
    if path.is_relative_to(top) and ".." not in (inner := path.relative_to(top)).parts:
        return [inner, *inner.parents]
    # Mounted from outside the namespace, `top` is an ancestor, and the way down from it is hidden.
    return [PurePosixPath()] if set(top.parts[1:]) == {".."} and ".." not in path.parts else []


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)
