"""CPU collectives beside Open MPI's, on the same memory."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from crossrank import collectives
from crossrank.bench import Options, timing
from crossrank.bench.collectives import checked
from crossrank.bench.peers import process_group
from crossrank.bench.report import Row, Table, byte_size
from crossrank.errors import require_extra
from crossrank.runtime.group import Group
from crossrank.runtime.resources import cores

_SIZES = (64, 4 << 10, 64 << 10, 1 << 20, 64 << 20)
_UNCACHED = 64 << 20


def tables(group: Group, comm: Any, options: Options, update_rate: float) -> list[Table]:
    found = _all_reduce(group, comm, options, update_rate) if options.wants("all_reduce") else []
    return found + ([_others(group, comm, options)] if options.wants("others") else [])


def crowded(group: Group, comm: Any, options: Options) -> Table:
    tensors = [torch.empty(1024)]
    candidates = {"ours": checked.ours(tensors, group), "Open MPI": _open_mpi(tensors, group, comm)}
    num_cores = cores.usable_together(group.internals.topology.cards)
    row = Row.of("4 KiB", timing.compare(candidates, group, seconds=options.seconds))
    return Table(f"float32 all_reduce, {group.size} ranks on {num_cores} cores", [row])


def _all_reduce(group: Group, comm: Any, options: Options, update_rate: float) -> list[Table]:
    def gloo(x: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(x)
        return x

    sizes, found = _SIZES[:3] if options.quick else _SIZES, []
    with process_group(group):
        for kind, buffer in checked.buffers(group, sizes[-1]).items():
            rows = []
            for size in sizes:
                tensors = checked.cut(buffer, size)
                candidates = {"ours": checked.ours(tensors, group), "Open MPI": _open_mpi(tensors, group, comm)}
                if kind == "ordinary":
                    candidates["Gloo"] = checked.theirs(tensors, group, gloo)
                floor = 2 * group.size * size / update_rate if size >= _UNCACHED else None
                rows.append(Row.of(byte_size(size), timing.compare(candidates, group, seconds=options.seconds), floor))
            found.append(Table(f"float32 all_reduce in place, {group.size} ranks, {kind} tensors", rows))
    return found


def _open_mpi(tensors: list[torch.Tensor], group: Group, comm: Any) -> list[timing.Call]:
    (x,) = tensors
    call = functools.partial(comm.Allreduce, require_extra("mpi4py.MPI", "bench").IN_PLACE, x.numpy())
    checked.theirs(tensors, group, lambda x: call() or x)
    return [call]


def _others(group: Group, comm: Any, options: Options) -> Table:
    rows = []
    for size in (4 << 10,) if options.quick else (4 << 10, 1 << 20):
        src = torch.arange(size // 4 // group.size * group.size).float() + 1000 * group.rank
        dst = torch.empty_like(src)
        for name, (ours, theirs) in _other_calls(group, comm, src, dst).items():
            results = []
            for call in ours, theirs:
                dst.copy_(src).neg_()
                call()
                results.append(dst.clone())
            if not torch.equal(*results):
                raise AssertionError(f"{name} and Open MPI's differ")
            times = timing.compare({"ours": ours, "Open MPI": theirs}, group, seconds=options.seconds / 2)
            rows.append(Row.of(f"{name}, {byte_size(size)}", times))
    return Table(f"Other float32 collectives, {group.size} ranks", rows, "The size is the larger buffer's.")


def _other_calls(
    group: Group, comm: Any, src: torch.Tensor, dst: torch.Tensor
) -> dict[str, tuple[Callable[[], object], Callable[[], object]]]:
    src_part, dst_part = (x[: len(x) // group.size] for x in (src, dst))
    a, b, a_part, b_part = (x.numpy() for x in (src, dst, src_part, dst_part))
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return {
        "all_gather": (lambda: collectives.all_gather(src_part, group, out=dst), lambda: comm.Allgather(a_part, b)),
        "reduce_scatter": (
            lambda: collectives.reduce_scatter(src, group, out=dst_part),
            lambda: comm.Reduce_scatter_block(a, b_part),
        ),
        "all_to_all": (lambda: collectives.all_to_all(src, group, out=dst), lambda: comm.Alltoall(a, b)),
        "broadcast": (lambda: collectives.broadcast(dst, group, 0), lambda: comm.Bcast(b, 0)),
        "sendrecv": (
            lambda: collectives.sendrecv(src, dst, group, after, before),
            lambda: comm.Sendrecv(a, after, 0, b, before),
        ),
    }
