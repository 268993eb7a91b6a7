"""Dispatch and combine at DeepSeek-V3's shape: against the copy floor, and on the CPU against PyTorch with Open MPI.

Sections: `exchange`, and on CUDA `fp8` and `eager`, which has DeepEP beside it where that can be imported.
`placement` and `fused` run only if they are asked for.
"""

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from crossrank.bench import Options, moe, peers, placement, timing
from crossrank.bench.report import Row, Table
from crossrank.bench.round_trips import DeepEpExchange, Shape, TorchExchange, Workload, through_torch
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group

_SHAPE = Shape(num_experts=256, top_k=8, hidden=7168)
_SPARE, _MOST_FOR_DEEP_EP = 4, 64  # multiprocessors: DeepEP's waiting blocks must leave room for its peers' others
_EAGER_NOTE = "Without zero_copy, since DeepEP too makes a new tensor of the tokens."
_CASES = (1, "low_latency"), (128, "low_latency"), (4096, "high_throughput")
_QUICK_CASES = (1, "low_latency"), (8, "high_throughput")


def run(options: Options) -> Iterator[Table]:
    if options.wants("placement", by_default=False):
        yield from placement.under_zipf(options)
    if options.wants("fused", by_default=False):
        yield from moe.against_three_steps(options)
    if not any(map(options.wants, ("exchange", "fp8", "eager"))):
        return
    for size in options.ranks or ((4,) if options.device.type == "cuda" else (2,)):
        if options.device.type == "cuda":
            yield from launch(on_gpus, size, options, device=options.device, mps=options.mps)[0]
        elif options.wants("exchange"):
            yield peers.under_mpirun(on_cpus, size, options)


def _workloads(group: Group, options: Options) -> Iterator[Callable[[], Workload]]:
    for num_tokens, mode in _QUICK_CASES if options.quick else _CASES:
        yield functools.partial(Workload, group, num_tokens, mode, _shape(options))


def _shape(options: Options) -> Shape:
    return _SHAPE._replace(hidden=256) if options.quick else _SHAPE


def _title(what: str, group: Group) -> str:
    return f"{what}, {group.size} ranks, top-{_SHAPE.top_k} of {_SHAPE.num_experts} experts, bfloat16"


def _on_and_off(method: Callable[..., object], works: list[Workload], off: str, options: Options) -> dict[str, float]:
    """The times of a method with its option on, as "ours", and off."""
    calls = {name: [functools.partial(method, work, name == "ours") for work in works] for name in ("ours", off)}
    return timing.compare(calls, works[0].group, seconds=options.seconds)


def on_gpus(group: Group, options: Options) -> list[Table]:
    link: Any = group.internals.island.link
    num_gpus = group.internals.topology.num_gpus()
    rate = timing.gather(timing.copy_rate(group.device) if group.rank == 0 else None, group)[0] * num_gpus
    trips, dispatches = [], []
    for make in _workloads(group, options) if options.wants("exchange") or options.wants("fp8") else ():
        work = make()
        works = [work, make(), make()] if work.by_slot and len(work.x) > 1 else [work]  # so that L2 can't hold them
        if options.wants("exchange"):
            moved, note = work.describe()
            work.check(work.round_trip(zero_copy=False))
            times = _on_and_off(Workload.round_trip, works, "without zero_copy", options)
            trips.append(Row.of(work.name, times, moved / rate, note))
        if options.wants("fp8"):
            dispatches.append(Row.of(work.name, _on_and_off(Workload.dispatch, works, "bfloat16", options)))
    note = f"Zero-copy, replayed from a graph, with grids for {link.num_blocks} multiprocessors a rank."
    if group.internals.topology.shares_a_gpu():
        note += " Ranks share a GPU, so this shows the protocol's cost and not a link's."
    tables = (
        Table(_title("Dispatch and combine", group), trips, note),
        Table(_title("FP8 dispatch", group), dispatches, note),
        Table(_title("Eager dispatch and combine", group), _eager(group, options), _EAGER_NOTE),
    )
    return [table for table in tables if table.rows]


def _eager(group: Group, options: Options) -> list[Row]:
    link: Any = group.internals.island.link
    deep_ep = importlib.import_module("deep_ep") if importlib.util.find_spec("deep_ep_cpp") else None
    rows = []
    for num_tokens in ((8,) if options.quick else (128, 4096)) if options.wants("eager") else ():
        work = Workload(group, num_tokens, "high_throughput", _shape(options))
        calls: dict[str, Any] = {"ours": functools.partial(work.round_trip, zero_copy=False), "view": work.round_trip}
        with contextlib.ExitStack() as stack:
            if deep_ep:
                stack.enter_context(peers.process_group(group, "gloo"))
                multiprocessors = min(link.multiprocessors - _SPARE, _MOST_FOR_DEEP_EP)
                calls["DeepEP"] = stack.enter_context(
                    contextlib.closing(DeepEpExchange(deep_ep, work, multiprocessors))
                )
            for call in calls.values():
                work.check(call())
            times = timing.compare(calls, group, seconds=10 * options.seconds, graph=False)
        note = f"{times.pop('view'):,.1f} with zero_copy" + "; DeepEP is absent" * (deep_ep is None)
        rows.append(Row.of(work.name, times, note=note))
    return rows


def on_cpus(group: Group, comm: Any, options: Options) -> Table:
    def through_mpi(src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> None:
        unit = src.stride(0) * src.itemsize
        comm.Alltoallv(
            *([t.view(torch.uint8).numpy(), [n * unit for n in rows]] for t, rows in ((src, sends), (dst, receives)))
        )

    rate, rows = sum(timing.gather(timing.copy_rate(group.device), group)), []
    with peers.process_group(group, "gloo"):
        for make in _workloads(group, options):
            work = make()
            moved, note = work.describe()
            others = {"Open MPI": TorchExchange(work, through_mpi), "Gloo": TorchExchange(work, through_torch)}
            for other in others.values():
                torch.testing.assert_close(other().clone(), work.round_trip(), rtol=0.03, atol=0.01)
            times = timing.compare({"ours": work.round_trip, **others}, group, seconds=options.seconds, samples=5)
            rows.append(Row.of(work.name, times, moved / rate, note))
    return Table(_title("Dispatch and combine", group), rows, "Zero-copy. The peers sort and gather with PyTorch.")
