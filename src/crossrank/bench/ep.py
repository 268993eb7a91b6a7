"""Dispatch and combine at DeepSeek-V3's shape: against the copy floor, and on the CPU against PyTorch with Open MPI.

Sections: `exchange`, and on CUDA `fp8`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.bench import Options, peers, timing
from crossrank.bench.report import Row, Table
from crossrank.ep import ExpertParallel
from crossrank.ep.placement import Placement
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group
from crossrank.runtime.health.status import MAX_RANKS

NUM_EXPERTS, TOP_K = 256, 8
_CASES = (1, "low_latency"), (128, "low_latency"), (4096, "high_throughput")
_QUICK_CASES = (1, "low_latency"), (8, "high_throughput")

AllToAll = Callable[[Tensor, Tensor, list[int], list[int]], None]


class Workload:
    """One rank's random batch, through experts that return their tokens unchanged."""

    def __init__(self, group: Group, num_tokens: int, mode: str, hidden: int) -> None:
        self.group, self.by_slot = group, mode == "low_latency"
        self.ep = ExpertParallel(
            group, num_experts=NUM_EXPERTS, hidden=hidden, top_k=TOP_K, max_tokens=num_tokens, mode=mode
        )
        generator = torch.Generator(group.device).manual_seed(group.rank)
        random = functools.partial(torch.rand, generator=generator, device=group.device)
        self.x = (random(num_tokens, hidden) - 0.5).bfloat16()
        self.weights, ids = random(num_tokens, NUM_EXPERTS).topk(TOP_K)
        self.ids, self.out = ids.int(), torch.empty_like(self.x)
        self.owner_of = torch.tensor(Placement(NUM_EXPERTS, group.size).table(), device=group.device) % MAX_RANKS
        self.owners = self.owner_of[ids]
        self.goes_to = torch.zeros(num_tokens, group.size, device=group.device).scatter_(1, self.owners, 1).bool()
        self.name = f"{num_tokens} token{'s' * (num_tokens > 1)}, {mode.replace('_', ' ')}"

    def round_trip(self, zero_copy: bool = True) -> Tensor:
        batch = self.ep.dispatch(self.x, self.ids, self.weights, zero_copy=zero_copy)
        result: Tensor = self.ep.combine(batch.tokens, batch, out=self.out)
        return result

    def dispatch(self, fp8: bool) -> None:
        self.ep.dispatch(self.x, self.ids, self.weights, zero_copy=True, fp8=fp8).release()

    def check(self, result: Tensor) -> None:
        factors = self.weights if self.by_slot else self.goes_to
        torch.testing.assert_close(result, (self.x * factors.float().sum(1, keepdim=True)).bfloat16())

    def traffic(self) -> tuple[int, int]:
        """Bytes read plus bytes written by the layout, with a token staged once for each rank; and bytes that cross."""
        tokens, slots, copies = len(self.x), self.ids.numel(), int(self.goes_to.sum())
        remote_copies = copies - int(self.goes_to[:, self.group.rank].sum())
        remote_terms = int((self.owners != self.group.rank).sum()) if self.by_slot else remote_copies
        # With a row for each token and rank, the staged copy is the final one.
        rows = 2 * tokens + 2 * copies + (2 * slots if self.by_slot else 0)
        return rows * self.x[0].nbytes, (remote_copies + remote_terms) * self.x[0].nbytes

    def describe(self) -> tuple[int, str]:
        """Collective: the bytes of all ranks' floor, and a note."""
        self.ep.expert_load.zero_()
        self.check(self.round_trip())
        moved, crossing, load = zip(
            *timing.gather([*self.traffic(), int(self.ep.expert_load.sum())], self.group), strict=True
        )
        sizes = f"{sum(crossing) / 1e6:,.2f} MB cross ranks; buffers {self.ep.buffer_bytes / 1e6:,.0f} MB a rank"
        return sum(moved), f"{sizes}; slots by rank {list(load)}"


class TorchExchange:
    """The same round trip from PyTorch's sort and gather around an all-to-all, with large buffers allocated once."""

    def __init__(self, work: Workload, all_to_all: AllToAll) -> None:
        self._work, self._all_to_all, size = work, all_to_all, work.group.size
        most = work.ids.numel() if work.by_slot else work.goes_to.numel()
        self._sent, self._received, self._sorted = (
            work.x.new_empty(n * most, work.x.shape[1]) for n in (1, size, size)
        )
        self._owner = work.owner_of

    def __call__(self) -> Tensor:
        return self._by_slot() if self._work.by_slot else self._by_rank()

    def _swap(self, src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> Tensor:
        dst = dst[: sum(receives)]
        self._all_to_all(src, dst, sends, receives)
        return dst

    def _swap_counts(self, counts: Tensor) -> tuple[list[int], list[int]]:
        ones = [1] * len(counts)
        return counts.tolist(), self._swap(counts, torch.empty_like(counts), ones, ones).tolist()

    def _by_slot(self) -> Tensor:
        work = self._work
        ids, order = work.ids.flatten().sort(stable=True)
        sends, receives = self._swap_counts(self._owner[ids].bincount(minlength=work.group.size))
        rows = torch.index_select(work.x, 0, order // TOP_K, out=self._sent)
        received = self._swap(rows, self._received, sends, receives)
        by_expert = self._swap(ids, ids.new_empty(len(received)), sends, receives).argsort(stable=True)
        tokens = torch.index_select(received, 0, by_expert, out=self._sorted[: len(received)])
        torch.index_select(tokens, 0, by_expert.argsort(), out=received)
        rows = self._swap(received, self._sent, receives, sends)
        terms = torch.index_select(rows, 0, order.argsort(), out=self._sorted[: len(rows)]).view(len(work.x), TOP_K, -1)
        return torch.bmm(work.weights[:, None].bfloat16(), terms, out=work.out[:, None])[:, 0]

    def _by_rank(self) -> Tensor:
        work = self._work
        goes_to = torch.zeros(work.group.size, len(work.x), dtype=torch.bool).scatter_(0, self._owner[work.ids].T, True)
        sends, receives = self._swap_counts(goes_to.sum(1))
        tokens = goes_to.nonzero()[:, 1]
        slots = torch.cat([work.ids, work.weights.view(torch.int32)], 1)[tokens]
        self._swap(slots, slots.new_empty(sum(receives), 2 * TOP_K), sends, receives)
        rows = torch.index_select(work.x, 0, tokens, out=self._sent[: len(tokens)])
        rows = self._swap(self._swap(rows, self._received, sends, receives), rows, receives, sends)
        work.out.zero_()
        for some_tokens, their_rows in zip(tokens.split(sends), rows.split(sends), strict=True):
            work.out.index_add_(0, some_tokens, their_rows)
        return work.out


def run(options: Options) -> Iterator[Table]:
    for size in options.ranks or ((4,) if options.device.type == "cuda" else (2,)):
        if options.device.type == "cuda":
            yield from launch(on_gpus, size, options, device=options.device, mps=options.mps)[0]
        elif options.wants("exchange"):
            yield peers.under_mpirun(on_cpus, size, options)


def _workloads(group: Group, options: Options) -> Iterator[Callable[[], Workload]]:
    for num_tokens, mode in _QUICK_CASES if options.quick else _CASES:
        yield functools.partial(Workload, group, num_tokens, mode, 256 if options.quick else 7168)


def _title(what: str, group: Group) -> str:
    return f"{what}, {group.size} ranks, top-{TOP_K} of {NUM_EXPERTS} experts, bfloat16"


def _on_and_off(method: Callable[..., object], works: list[Workload], off: str, options: Options) -> dict[str, float]:
    """The times of a method with its option on, as "ours", and off."""
    calls = {name: [functools.partial(method, work, name == "ours") for work in works] for name in ("ours", off)}
    return timing.compare(calls, works[0].group, seconds=options.seconds)


def on_gpus(group: Group, options: Options) -> list[Table]:
    link: Any = group.internals.island.link
    num_gpus = group.internals.topology.num_gpus()
    rate = timing.gather(timing.copy_rate(group.device) if group.rank == 0 else None, group)[0] * num_gpus
    trips, dispatches = [], []
    for make in _workloads(group, options):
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
    )
    return [table for table in tables if table.rows]


def on_cpus(group: Group, comm: Any, options: Options) -> Table:
    def through_mpi(src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> None:
        unit = src.stride(0) * src.itemsize
        comm.Alltoallv(
            *([t.view(torch.uint8).numpy(), [n * unit for n in rows]] for t, rows in ((src, sends), (dst, receives)))
        )

    def through_gloo(src: Tensor, dst: Tensor, sends: list[int], receives: list[int]) -> None:
        dist.all_to_all_single(dst, src, receives, sends)

    rate, rows = sum(timing.gather(timing.copy_rate(group.device), group)), []
    with peers.process_group(group, "gloo"):
        for make in _workloads(group, options):
            work = make()
            moved, note = work.describe()
            others = {"Open MPI": TorchExchange(work, through_mpi), "Gloo": TorchExchange(work, through_gloo)}
            for other in others.values():
                torch.testing.assert_close(other().clone(), work.round_trip(), rtol=0.03, atol=0.01)
            times = timing.compare({"ours": work.round_trip, **others}, group, seconds=options.seconds, samples=5)
            rows.append(Row.of(work.name, times, moved / rate, note))
    return Table(_title("Dispatch and combine", group), rows, "Zero-copy. The peers sort and gather with PyTorch.")
