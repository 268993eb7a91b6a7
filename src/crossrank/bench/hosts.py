"""Calls between hosts, beside the network's own library: NCCL on CUDA, Gloo on the CPU.

Each local rank plays a host, over the loopback. Sections: `all_reduce` and `exchange`.
"""

import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank.bench import Options, peers, timing
from crossrank.bench.report import Row, Table, byte_size
from crossrank.bench.round_trips import Shape, TorchExchange, Workload, through_torch
from crossrank.collectives import all_reduce
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group

_SHAPE = Shape(num_experts=64, top_k=8, hidden=2048)
_MOST_DECODED = 128


def run(options: Options) -> Iterator[Table]:
    for size in options.ranks or (2,):
        yield from launch(_as_hosts, size, options, device=options.device, mps=options.mps)[0]


def _as_hosts(world: Group, options: Options) -> list[Table]:
    os.environ.update(CROSSRANK_HOSTID=f"host{world.rank}", NCCL_HOSTID=f"host{world.rank}", NCCL_SOCKET_IFNAME="lo")
    group, on_gpu, tables = world.split(0), world.device.type == "cuda", []
    assert group is not None
    where = f"{group.size} hosts of one {'GPU' if on_gpu else 'CPU'} rank"
    with peers.process_group(world, "nccl" if on_gpu else "gloo"), group:
        if options.wants("all_reduce"):
            cases = (4 << 10, torch.float32), ((1 if options.quick else 16) << 20, torch.bfloat16)
            tables.append(Table(f"all_reduce, {where}", [_all_reduce(world, group, *case, options) for case in cases]))
        if options.wants("exchange"):
            peer = "two bare all-to-alls of as many rows" if on_gpu else "PyTorch's sort and gather around Gloo"
            note = f"Low-latency batches have max_tokens={_MOST_DECODED}. The peer is {peer}."
            tables.append(
                Table(f"Dispatch and combine, {where}, {_SHAPE}", list(_exchange(world, group, options)), note)
            )
    return tables


def _all_reduce(world: Group, group: Group, nbytes: int, dtype: torch.dtype, options: Options) -> Row:
    x = torch.empty(nbytes // dtype.itemsize, dtype=dtype, device=group.device)
    peer = "NCCL" if x.is_cuda else "Gloo"
    calls = {"ours": lambda: all_reduce(x, group), peer: lambda: dist.all_reduce(x)}
    for name, call in calls.items():
        x.fill_(group.rank)
        call()
        if not (x == sum(range(group.size))).all():
            raise RuntimeError(f"{name} gave a wrong sum")
    x.zero_()
    times = timing.compare(calls, world, seconds=_seconds(options), graph=False)
    return Row.of(f"{byte_size(nbytes)} of {str(dtype).removeprefix('torch.')}", times)


def _exchange(world: Group, group: Group, options: Options) -> Iterator[Row]:
    for num_tokens in (1, 8) if options.quick else (1, _MOST_DECODED, 4096):
        decodes = num_tokens <= (1 if options.quick else _MOST_DECODED)
        mode, most = ("low_latency", _MOST_DECODED) if decodes else ("high_throughput", num_tokens)
        work = Workload(group, num_tokens, mode, _SHAPE, max_tokens=most)
        work.check(work.round_trip())
        if group.device.type == "cuda":
            calls = {"ours": work.round_trip, "NCCL": _bare_all_to_alls(world, work)}
        else:
            calls = {"ours": work.round_trip, "Gloo": TorchExchange(work, through_torch)}
            torch.testing.assert_close(calls["Gloo"]().clone(), work.round_trip(), rtol=0.03, atol=0.01)
        for graph in (False, True) if group.device.type == "cuda" and decodes else (False,):
            times = timing.compare(calls, world, seconds=_seconds(options), graph=graph)
            yield Row.of(work.name + ", in a graph" * graph, times)


def _bare_all_to_alls(world: Group, work: Workload) -> Callable[[], Tensor]:
    """Out and back, with the counts known and the rows already in order: one for each slot, or each token and rank."""
    counts = work.owners.flatten().bincount(minlength=world.size) if work.by_slot else work.goes_to.sum(0)
    sends = counts.tolist()
    receives = [theirs[world.rank] for theirs in timing.gather(sends, world)]
    sent, received = (work.x.new_zeros(sum(rows), work.x.shape[1]) for rows in (sends, receives))

    def there_and_back() -> Tensor:
        through_torch(sent, received, sends, receives)
        through_torch(received, sent, receives, sends)
        return sent

    return there_and_back


def _seconds(options: Options) -> float:
    return options.seconds if options.quick else 2.0 if options.device.type == "cpu" else 0.5
