"""Collectives beside Open MPI and Gloo on the CPU, and beside PyTorch's symmetric memory on CUDA."""

from collections.abc import Callable, Iterator

from crossrank.bench import Options, timing
from crossrank.bench.collectives import mpi, symmetric, variants
from crossrank.bench.peers import under_mpirun
from crossrank.bench.report import Table
from crossrank.launch.pool import RankPool
from crossrank.runtime.group import Group


def run(options: Options) -> Iterator[Table]:
    on_cpu = options.device.type == "cpu"
    sizes = options.ranks or ((2,) if on_cpu or options.quick else (2, 4, 8))
    sections: list[Callable[[Group, Options], list[Table]]] = []
    if on_cpu:
        for size in sizes if options.wants("all_reduce") or options.wants("others") else ():
            yield from under_mpirun(mpi.tables, size, options, timing.update_rate(options.device))
        if options.wants("crowded") and not options.quick:
            yield under_mpirun(mpi.crowded, 8, options)
    elif options.wants("all_reduce") or options.wants("host"):
        sections.append(symmetric.tables)
    if options.wants("types"):
        sections.append(variants.types)
    if options.wants("algorithms", by_default=False):
        sections.append(variants.algorithms)
    # New ranks for each size: PyTorch's symmetric memory can hang once a process has used it in another group.
    for size in sizes if sections else ():
        with RankPool(size, options.device, options.mps, fork=not on_cpu) as pool:
            for section in sections:
                yield from pool.run(section, options)[0]
