"""The fused operations, beside PyTorch's product or norm with a library's all-reduce, and our own two steps."""

import functools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank import collectives, fused
from crossrank.bench import Options, peers, timing
from crossrank.bench.report import Row, Table
from crossrank.fused import reference
from crossrank.launch.pool import launch
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private

_DTYPE, _EPS = torch.bfloat16, 1e-6
_ORDERS = {"column-major": torch.t, "row-major": lambda b: b}

# For a shape: a buffer, and by name the library's functions that return its sum over the ranks.
Library = Callable[[int, int], tuple[Tensor, dict[str, Callable[[], Tensor]]]]


def run(options: Options) -> Iterator[Table]:
    for size in options.ranks or ((2, 4) if options.device.type == "cuda" else (2,)):
        if options.device.type == "cuda":
            yield from launch(_on_cuda, size, options, device=options.device, mps=options.mps)[0]
        else:
            yield from peers.under_mpirun(_on_cpu, size, options)


def _on_cuda(group: Group, options: Options) -> list[Table]:
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    symmetric = torch_private.symmetric_memory()

    def library(m: int, n: int) -> Any:
        buffer, name = symmetric.empty(m, n, dtype=_DTYPE, device=group.device), dist.group.WORLD.group_name  # type: ignore[union-attr]
        symmetric.rendezvous(buffer, name)
        sums = {
            "one shot": torch.ops.symm_mem.one_shot_all_reduce,
            "two shots": torch.ops.symm_mem.two_shot_all_reduce_,
        }
        return buffer, {f"PyTorch, {shots}": partial(op, buffer, "sum", name) for shots, op in sums.items()}

    with peers.process_group(group):
        return _Suite(group, options, library).tables()


def _on_cpu(group: Group, comm: Any, options: Options) -> list[Table]:
    from mpi4py import MPI

    def library(m: int, n: int) -> Any:
        buffer, wide = torch.empty(m, n, dtype=_DTYPE), torch.empty(m, n)
        array = wide.numpy()

        def all_reduce() -> Tensor:  # MPI has no bfloat16
            wide.copy_(buffer)
            comm.Allreduce(MPI.IN_PLACE, array)
            return buffer.copy_(wide)

        return buffer, {"PyTorch + Open MPI": all_reduce}

    return _Suite(group, options, library).tables()


class _Suite:
    def __init__(self, group: Group, options: Options, library: Library) -> None:
        self.group, self.options, self.library = group, options, functools.cache(library)
        self.width, self.on_cuda = 256 if options.quick else 2048, group.device.type == "cuda"
        self.where = f"{group.size} ranks"
        if group.internals.topology.shares_a_gpu():
            self.where += f" sharing a GPU, up to {group.internals.island.link.multiprocessors} blocks each"  # type: ignore[union-attr]
        torch.manual_seed(group.rank)
        num_bytes = group.size * self.width**2 * _DTYPE.itemsize
        self.weights = timing.rotation(lambda: self._normal(self.width) * self.width**-0.5, num_bytes, group.device)

    def tables(self) -> list[Table]:
        sections = {"matmul_all_reduce": self._products, "all_reduce_rms_norm": self._norms}
        sections |= {name: partial(self._sharded, name) for name in ("matmul_reduce_scatter", "all_gather_matmul")}
        return [table for name, section in sections.items() if self.options.wants(name) for table in section()]

    def _products(self) -> Iterator[Table]:
        rounded, exact, own = [], [], []
        for m in self._heights((1, 16, 64, 8192), (1, 16, 64, 512)):
            # Without bfloat16 instructions, PyTorch takes seconds on a CPU for many rows and a row-major b.
            for order in _ORDERS if self.on_cuda or m <= 16 else ["column-major"]:
                case, (times, library_times, floor) = f"m = {m}, b {order}", self._product(m, order)
                rounded.append(Row(case, times["default"], library_times, floor))
                if "group.empty" in times:
                    rounded.append(Row(f"{case}, out from group.empty", times["group.empty"], library_times, floor))
                exact.append(Row(case, times["float32"], library_times, floor))
                own.append(Row(case, times["fused"], {"separate": times["separate"]}, floor))
        title = f"matmul_all_reduce, k = n = {self.width}, {self.where}"
        yield Table(f"{title}: bfloat16 partials", rounded)
        yield Table(f"{title}: float32 partials", exact, "The peer's partials are bfloat16.")
        yield Table(f"{title}: fused against our separate steps", own)

    def _product(self, m: int, order: str) -> tuple[dict[str, float], dict[str, float], float]:
        a, group, (buffer, sums) = self._normal(m), self.group, self.library(m, self.width)

        def theirs(all_reduce: Callable[[], Tensor], b: Tensor) -> Tensor:
            torch.mm(a, b, out=buffer)
            return all_reduce()

        def ours(partials: torch.dtype, algorithm: str | None, b: Tensor, out: Tensor | None = None) -> Tensor:
            return fused.matmul_all_reduce(a, b, group, partials=partials, algorithm=algorithm, out=out)

        candidates = {name or "default": partial(ours, _DTYPE, name) for name in (None, "fused", "separate")}
        candidates["float32"] = partial(ours, torch.float32, None)
        if self.on_cuda and m > 64:  # as the peer has it
            candidates["group.empty"] = partial(ours, _DTYPE, None, out=group.empty((m, self.width), _DTYPE))
        candidates |= {name: partial(theirs, all_reduce) for name, all_reduce in sums.items()}
        expected = self._sum(a.float() @ _ORDERS[order](self.weights[0]).float())
        times = self._compare(candidates, expected, [_ORDERS[order](b) for b in self._weights_for(m)])
        return times, {name: times[name] for name in sums}, self._floor(m)

    def _norms(self) -> Iterator[Table]:
        results = {f"{m} × {self.width}": self._norm(m) for m in self._heights((1, 4, 16, 32, 64), (1, 16, 64))}
        title = f"all_reduce_rms_norm, {self.where}"
        yield Table(title, [Row(case, times["default"], theirs) for case, (times, theirs) in results.items()])
        own = [Row(case, times["fused"], {"separate": times["separate"]}) for case, (times, _) in results.items()]
        yield Table(f"{title}: fused against our separate steps", own)

    def _norm(self, m: int) -> tuple[dict[str, float], dict[str, float]]:
        x, residual, weight, group = self._normal(m), self._normal(m), self._normal(1)[0], self.group
        buffer, sums = self.library(m, self.width)

        def theirs(all_reduce: Callable[[], Tensor], _: None) -> Tensor:
            return torch.nn.functional.rms_norm(all_reduce() + residual, weight.shape, weight, _EPS)

        def ours(algorithm: str | None, _: None) -> Tensor:
            return fused.all_reduce_rms_norm(x, residual, weight, _EPS, group, algorithm=algorithm)[0]

        candidates = {name or "default": partial(ours, name) for name in (None, "fused", "separate")}
        candidates |= {name: partial(theirs, all_reduce) for name, all_reduce in sums.items()}
        everyone = collectives.all_gather(x, group).split(m)
        expected = reference.all_reduce_rms_norm(everyone, residual, weight, _EPS)[0]
        times = self._compare(candidates, expected, [None], reset=partial(buffer.copy_, x))
        return times, {name: times[name] for name in sums}

    def _sharded(self, name: str) -> Iterator[Table]:
        rows, group, b = [], self.group, self.weights[0].T
        for m in self._heights((64, 512, 8192), (64, 512)):
            if name == "all_gather_matmul":
                a = self._normal(m // group.size)
                expected = collectives.all_gather(a, group).float() @ b.float()
                call = partial(fused.all_gather_matmul, a, group=group)
            else:
                a = self._normal(m)
                expected = self._sum(a.float() @ b.float()).tensor_split(group.size)[group.rank]
                call = partial(fused.matmul_reduce_scatter, a, group=group, partials=_DTYPE)
            candidates = {algorithm: partial(call, algorithm=algorithm) for algorithm in ("fused", "separate")}
            times = self._compare(candidates, expected, [b.T for b in self._weights_for(m)])
            rows.append(Row(f"{m} rows in all", times["fused"], {"separate": times["separate"]}, self._floor(m)))
        yield Table(f"{name}, k = n = {self.width}, {self.where}: fused against our separate steps", rows)

    def _compare(
        self, candidates: dict[str, Any], expected: Tensor, inputs: list[Any], reset: Callable[[], object] = int
    ) -> dict[str, float]:
        """Checks each candidate on the first input, and times it on all in rotation."""
        for name, call in candidates.items():
            reset()
            timing.gather(None, self.group)
            error = float((call(inputs[0]).float() - expected).norm() / expected.float().norm())
            if not error < 0.01:
                raise RuntimeError(f"{name} is wrong: its relative error is {error}")
        calls = {name: [partial(call, each) for each in inputs] for name, call in candidates.items()}
        return timing.compare(calls, self.group, seconds=self.options.seconds, samples=5)

    def _sum(self, product: Tensor) -> Tensor:
        timing.gather(None, self.group)  # on a shared GPU, waiting blocks could keep a peer's cuBLAS from starting
        return collectives.all_reduce(product, self.group)

    def _floor(self, m: int) -> float:
        """CPU ranks measure their rates at once. A GPU's are measured by one rank, and shared by those on it."""
        work = (self.width + 2 * m) * self.width * _DTYPE.itemsize, 2 * m * self.width**2
        measures = self.group.rank == 0 or not self.on_cuda
        timing.gather(None, self.group)
        floor = timing.gather(timing.floor(self.group.device, *work) if measures else 0, self.group)[0]
        return float(floor) * (-(-self.group.size // self.group.internals.topology.num_gpus()) if self.on_cuda else 1)

    def _heights(self, on_cuda: tuple[int, ...], on_cpu: tuple[int, ...]) -> tuple[int, ...]:
        heights = on_cuda if self.on_cuda else on_cpu
        return heights[:2] if self.options.quick else heights

    def _weights_for(self, m: int) -> list[Tensor]:
        """A product of many rows isn't bound by reading its weights, so one is enough."""
        return self.weights if m < 512 else self.weights[:1]

    def _normal(self, m: int) -> Tensor:
        return torch.randn(m, self.width, dtype=_DTYPE, device=self.group.device)
