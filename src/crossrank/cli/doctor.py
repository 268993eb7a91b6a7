"""`crossrank doctor`: what is installed, how ranks reach each other and why, and whether calls give right results."""

import argparse
import collections
import importlib.metadata
import itertools
import os
import platform
import shutil
import sysconfig
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
import torch.distributed as dist

from crossrank.cli.checked_calls import CheckedCalls
from crossrank.errors import Error, NoTransportError
from crossrank.launch import mps, pool
from crossrank.runtime import devices, settings
from crossrank.runtime.connect import join, launchers
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.group import Group
from crossrank.runtime.resources import limits
from crossrank.toolchain.cache import cache_folder

_PACKAGES = ("crossrank", "torch", "numba", "triton", "cuda-bindings", "transformers")
_QUICK_KINDS = ("all_reduce, default", "all_gather", "all_to_all", "sendrecv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", "--ranks", type=int, metavar="N", help="local ranks to start (one a GPU, at least 2)")
    parser.add_argument("--device", help="cpu or cuda (cuda where there is a GPU)")
    parser.add_argument("--mps", action="store_true", help="let ranks that share a GPU run at once")
    text = "hammer every protocol with checked data, for this long (30)"
    parser.add_argument("--stress", type=float, nargs="?", const=30.0, metavar="SECONDS", help=text)
    parser.add_argument("--tune", action="store_true", help="measure the sizes at which GPUs should change algorithm")
    parser.add_argument("--timeout", type=float, default=120.0, metavar="SECONDS", help="to wait for a peer (120)")


def run(args: argparse.Namespace) -> int:
    if args.stress is not None and not 0 < args.stress < float("inf"):
        raise ValueError(f"--stress must be a positive number of seconds, not {args.stress}")
    device, place = devices.resolve(args.device), launchers.find_several()
    if place and (args.ranks is not None or args.mps):
        raise ValueError("under a launcher each process is one rank, so --ranks and --mps can't be used")
    if args.tune and (device.type != "cuda" or (args.ranks is not None and args.ranks < 2)):
        raise ValueError("--tune measures the links between GPUs, so it needs --device cuda and two or more ranks")
    if not place or place.rank == 0:
        _section("Versions", _versions())
        _section("Devices", _devices())
        _section("Settings", [f"{name}={value}" for name, value in settings.in_force()] or ["none"])
        _section("Advice on this machine", _machine_advice(device))
    try:
        if place:
            with join.init(device, args.timeout) as group:
                return _examine(group, args.stress, args.tune)
        size = max(2, torch.cuda.device_count() if device.type == "cuda" else 0) if args.ranks is None else args.ranks
        with pool.RankPool(size, device, args.mps, args.timeout, fork=True) as ranks:
            return ranks.run(_examine, args.stress, args.tune)[0]
    except NoTransportError as error:
        _section("FAILED", [*str(error).splitlines(), "Unset one of the settings named above."])
    except Error as error:
        hint = "Run again with CROSSRANK_DEBUG=INFO. Between hosts, name the interface with CROSSRANK_SOCKET_IFNAME."
        _section("FAILED", [*f"{type(error).__name__}: {error}".splitlines(), hint])
    return 1


def _section(title: str, lines: Iterable[str]) -> None:
    if lines := list(lines):
        print(title, textwrap.indent("\n".join(lines), "  "), sep="\n", end="\n\n", flush=True)


def _versions() -> Iterator[str]:
    yield f"Python {platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            # PyTorch's own string names its build, which its metadata may not.
            yield f"{package} {torch.__version__ if package == 'torch' else importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package} is not installed"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if dist.is_nccl_available() else "none"
    yield f"PyTorch was built with CUDA: {torch.version.cuda or 'none'}; NCCL: {nccl}"


def _devices() -> Iterator[str]:
    yield f"CPU: {limits.usable_cores()} cores, {torch.backends.cpu.get_cpu_capability()}"
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    for index in gpus:
        gpu = torch.cuda.get_device_properties(index)
        peers = [peer for peer in gpus if peer != index and torch.cuda.can_device_access_peer(index, peer)]
        memory = f"{gpu.total_memory / 2**30:.0f} GiB, {gpu.multi_processor_count} multiprocessors"
        yield f"cuda:{index}: {gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}; can map GPUs {peers or 'none'}"


def _machine_advice(device: torch.device) -> Iterator[str]:
    if not torch.cuda.is_available() and Path("/dev/nvidiactl").exists():
        yield "There is a driver but no GPU. Check CUDA_VISIBLE_DEVICES, and that PyTorch's CUDA suits the driver."
    if device.type == "cuda" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        yield "Triton needs a C compiler for its launchers. Install gcc, or set CC."
    if device.type == "cuda" and not Path(sysconfig.get_path("include"), "Python.h").exists():
        yield "Triton needs Python.h for its launchers. Install Python's development files, such as python3-dev."
    nearest = next(folder for folder in (cache_folder().absolute() / "any").parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield f"{cache_folder()} can't be written, so every run compiles anew. Set CROSSRANK_CACHE_DIR."


def _examine(group: Group, stress: float | None, tune: bool) -> int:
    """On every rank. Returns the exit status."""
    if group.rank == 0:
        _section(f"Transports of {group.size} ranks on {group.device.type}", [*_matrix(group), "", *_reasons(group)])
        _section("Links between GPUs", _links(group))
        _section("Advice on these ranks", _group_advice(group))
    calls = CheckedCalls(group, 1 << 22 if stress else 1 << 18)
    for kind in (*calls.kinds,) * 2 if stress else _QUICK_KINDS * 8:
        calls.make(kind)
    deadline = time.monotonic() + (stress or 0)
    while all(group.internals.control.gather(time.monotonic() < deadline, "the stress test")):
        for _ in range(100):
            calls.make()
    by_rank = group.internals.control.gather(calls.wrong(), "the self-test")
    wrong = {kind: total for kind in calls.calls if (total := sum(counts[kind] for counts in by_rank))}
    if tune and not wrong:
        thresholds = list(_thresholds(group))
        _section("Thresholds", thresholds if group.rank == 0 else [])
    if group.rank == 0:
        verdicts = {kind: f"{wrong[kind]} WRONG elements" if kind in wrong else "right" for kind in calls.calls}
        lines = [f"{kind}: {count} calls, {verdicts[kind]}" for kind, count in calls.calls.items()]
        _section("Stress test" if stress else "Self-test", lines)
        remedy = "try CROSSRANK_P2P_DISABLE=1, then CROSSRANK_SHM_DISABLE=1 as well, and report this output"
        print(f"FAILED: {remedy}." if wrong else "OK", flush=True)
    return 1 if wrong else 0


def _matrix(group: Group) -> Iterator[str]:
    ranks, topology = range(group.size), group.internals.topology
    yield "    " + "".join(f"{rank:>4}" for rank in ranks)
    for src in ranks:
        yield f"{src:>4}" + "".join(f"{'-' if src == dst else topology.transport(src, dst):>4}" for dst in ranks)


def _reasons(group: Group) -> Iterator[str]:
    topology, pairs = group.internals.topology, collections.defaultdict(list)
    network, control = group.internals.network, group.internals.control
    for src, dst in itertools.combinations(range(group.size), 2):
        chosen, ruled_out = topology.transport(src, dst), topology.ruled_out(src, dst)
        how = {
            "P2P": "each has mapped the other's memory",
            "SHM": "both have mapped the same host memory",
            "NET": f"on {network and network.name}, from {control.interface.address}",
        }[chosen]
        better = itertools.takewhile(chosen.__ne__, ("P2P", "SHM"))
        pairs["; ".join([f"{chosen}: {how}", *(f"not {each}: {ruled_out[each]}" for each in better)])].append(
            f"{src}-{dst}"
        )
    return _by_text(pairs)


def _links(group: Group) -> Iterator[str]:
    topology, pairs = group.internals.topology, collections.defaultdict(list)
    for host in topology.hosts if topology.on_gpus else ():
        for src, dst in itertools.combinations(host, 2):
            path = topology.path(src, dst)
            pairs[f"{Interconnect.of_path(path)} ({path})"].append(f"{src}-{dst}")
    return _by_text(pairs)


def _by_text(pairs: Mapping[str, list[str]]) -> Iterator[str]:
    for text, names in pairs.items():
        yield f"{', '.join(names[:12])}{', ...' if len(names) > 12 else ''}  {text}"


def _thresholds(group: Group) -> Iterator[str]:
    """Collective."""
    from crossrank.bench import thresholds

    if group.internals.network is not None or group.size < 2:
        yield "Nothing was measured: --tune needs two or more ranks of one host, and none that uses NET."
        return
    if group.internals.topology.shares_a_gpu() and not mps.is_running():
        yield "Nothing was measured: ranks that take turns on a GPU would time the turns. Add --mps."
        return
    for setting, in_use, measured, gain in thresholds.measure(group):
        verdict = "as in use" if measured == in_use else f"up to {gain:.2f} times as fast as with {in_use}"
        yield f"export {setting}={measured}  # {verdict}"


def _group_advice(group: Group) -> Iterator[str]:
    topology, link = group.internals.topology, group.internals.island.link
    if len(topology.islands) > len(topology.hosts):
        yield "Ranks of one host use NET, which is far slower. Unset the settings named above."
    if topology.p2p_faults:
        yield "P2P doesn't work between these GPUs. Check `nvidia-smi topo -p2p w`, and the IOMMU and ACS settings."
    if topology.on_gpus and any(topology.interconnect(island) for island in topology.islands):
        yield "The thresholds between algorithms are estimates for these links. Add --tune to measure them."
    if getattr(link, "crowded", False):
        yield "There are more ranks than cores, so waits sleep instead of spinning. Use fewer ranks for speed."
    if topology.shares_a_gpu() and not mps.is_running():
        yield "Ranks that share a GPU take turns, at about 2 ms a wait. Add --mps to let them run at once."
