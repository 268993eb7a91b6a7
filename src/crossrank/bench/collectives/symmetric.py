"""CUDA all-reduce beside PyTorch's on symmetric memory."""

import functools
import os
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

from crossrank.bench import Options, timing
from crossrank.bench.collectives import checked
from crossrank.bench.peers import process_group
from crossrank.bench.report import Row, Table, byte_size
from crossrank.launch import mps
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private

_SIZES = (4 << 10, 64 << 10, 1 << 20, 64 << 20)
_WARM_CALLS, _HOST_CALLS = 100, 400  # fewer than the launch queue holds, so that the host never waits for the GPU


def tables(group: Group, options: Options) -> list[Table]:
    if group.size == 1:
        raise ValueError("PyTorch's symmetric memory needs at least 2 ranks")
    if group.internals.topology.shares_a_gpu() and not mps.is_running():
        raise ValueError("ranks that share a GPU take turns of about 2 ms unless they run under MPS: add --mps")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    copy_rate = timing.gather(timing.copy_rate(group.device) if group.rank == 0 else None, group)[0]
    with process_group(group):
        return _compare(group, options, copy_rate)


def _compare(group: Group, options: Options, copy_rate: float) -> list[Table]:
    symmetric = torch_private.symmetric_memory()

    sharing = group.internals.topology.shares_a_gpu()
    # PyTorch's waits have no bound, and its 64 MiB all-reduce never ends when 8 ranks share a GPU.
    sizes = _SIZES[:2] if options.quick else _SIZES[:3] if group.size > 4 and sharing else _SIZES
    ours = checked.buffers(group, _SIZES[-1])
    theirs = symmetric.empty(_SIZES[-1], dtype=torch.uint8, device=group.device)
    peers: Any = dist.group.WORLD
    symmetric.rendezvous(theirs, peers)
    operators = {
        "one shot": torch.ops.symm_mem.one_shot_all_reduce,
        "two shot": torch.ops.symm_mem.two_shot_all_reduce_,
    }

    def candidates(size: int) -> dict[str, list[timing.Call]]:
        calls = {kind: checked.ours(checked.cut(buffer, size), group) for kind, buffer in ours.items()}
        for name, operator in operators.items():
            call = functools.partial(operator, reduce_op="sum", group_name=peers.group_name)
            calls[name] = checked.theirs(checked.cut(theirs, size), group, call)
        return calls

    found = []
    if options.wants("all_reduce"):
        rows = []
        for size in sizes:
            times = timing.compare(candidates(size), group, seconds=options.seconds)
            floor = 2 * group.size * size / copy_rate if sharing and size == _SIZES[-1] else None
            peer_times = {name: times[name] for name in operators}
            rows += [Row(f"{byte_size(size)}, {kind}", times[kind], peer_times, floor) for kind in ours]
        title = f"float32 all_reduce against PyTorch's symmetric memory, {group.size} ranks"
        found.append(Table(title, rows, checked.conditions(group)))
    if options.wants("host"):
        rows = []
        for size in sizes[0], sizes[:3][-1]:
            times = _host_times(candidates(size), group)
            rows.append(Row(byte_size(size), times["ordinary"], {name: times[name] for name in operators}))
        found.append(Table(f"The host's time for an eager all_reduce, {group.size} ranks", rows))
    timing.gather(None, group)  # no rank may free its symmetric memory while a peer still reads it
    return found


def _host_times(candidates: dict[str, list[timing.Call]], group: Group) -> dict[str, float]:
    def sample(call: timing.Call) -> float:
        timing.gather(None, group)
        for _ in range(_WARM_CALLS):
            call()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        return max(timing.gather((time.perf_counter() - start) / _HOST_CALLS * 1e6, group))

    rounds = [{name: sample(calls[0]) for name, calls in candidates.items()} for _ in range(5)]
    return {name: statistics.median(times[name] for times in rounds) for name in candidates}
