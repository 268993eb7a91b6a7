"""`torch.distributed.init_process_group("crossrank")`.

CPU calls run on the caller's thread, or with `async_op` in order on a thread of the group's. CUDA calls are queued on
the current stream, on a second group that is joined at the first of them.
"""

import atexit
import datetime
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank import collectives
from crossrank.integrations import forms
from crossrank.integrations.messages import Messages
from crossrank.integrations.work import Sequencer, Work
from crossrank.runtime.connect import rendezvous
from crossrank.runtime.group import LONGEST_TIMEOUT, Group, form
from crossrank.runtime.health import lifeline

_AllreduceOptions: Any = dist.AllreduceOptions
# By hash, which a ReduceOp shares with its kind: asking for the kind and comparing it would take a microsecond.
_OPS = {hash(getattr(dist.ReduceOp, op.upper())): op for op in ("sum", "avg", "min", "max")}
_OPS[hash(dist.ReduceOp.PRODUCT)] = "prod"


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self._timeout = min(timeout.total_seconds(), LONGEST_TIMEOUT)
        lifeline.inherit()
        with rendezvous.through_store(store, rank, size, self._timeout) as meet:
            self._cpu = form(rank, size, torch.device("cpu"), self._timeout, meet)
        self._cuda: Group | None = None
        self._sequencer, self._messages, self._ended = Sequencer(), Messages(self._cpu), Work([]).finish()
        self._name = self._description = ""
        atexit.register(self.shutdown)

    def allreduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        # The usual call goes without the helpers, which would cost as much as a short all-reduce between cores.
        if type(opts) is _AllreduceOptions and not opts.asyncOp and self._sequencer.last is None and len(tensors) == 1:
            if tensors[0].is_cpu and (op := _OPS.get(hash(opts.reduceOp))):
                collectives.all_reduce(tensors[0], self._cpu, op)
                return self._ended
        x, op = _only(tensors), _op(opts)
        return self._run(lambda group: collectives.all_reduce(x, group, op), tensors, opts)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        op = _op(opts)
        return self._run(lambda group: [collectives.all_reduce(x, group, op) for x in tensors], tensors, opts)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        x, root = _only(tensors), _root(opts)
        return self._run(lambda group: collectives.broadcast(x, group, root), tensors, opts)

    def reduce(self, tensors: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        x, root, op = _only(tensors), _root(opts), _op(opts)
        return self._run(lambda group: collectives.reduce(x, group, root, op), tensors, opts)

    def allgather(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        parts, x = _only(outs), _only(xs)
        return self._run(lambda group: forms.all_gather(group, parts, x), parts, opts)

    def allgather_coalesced(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Any = None) -> Work:
        by_input = [(list(parts), x) for parts, x in zip(zip(*outs, strict=True), xs, strict=True)]
        return self._run(lambda group: _each(forms.all_gather, group, by_input), sum(outs, []), opts)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([out], [x], opts)

    def all_gather_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], opts: Any = None) -> Work:
        pairs = list(zip(outs, xs, strict=True))
        return self._run(lambda group: _each(forms.all_gather_single, group, pairs), outs, opts)

    def reduce_scatter(self, outs: list[Tensor], xs: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        out, parts, op = _only(outs), _only(xs), _op(opts)
        return self._run(lambda group: forms.reduce_scatter(group, out, parts, op), outs, opts)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], opts: Any = None) -> Work:
        pairs, op = list(zip(outs, xs, strict=True)), _op(opts)
        return self._run(lambda group: _each(forms.reduce_scatter_single, group, pairs, op), outs, opts)

    def gather(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Any = None) -> Work:  # type: ignore[override]
        parts, x, root = outs[0] if outs else [], _only(xs), _root(opts)
        return self._run(lambda group: forms.gather(group, parts, x, root), parts or xs, opts)

    def scatter(self, outs: list[Tensor], xs: list[list[Tensor]], opts: Any = None) -> Work:  # type: ignore[override]
        out, parts, root = _only(outs), xs[0] if xs else [], _root(opts)
        return self._run(lambda group: forms.scatter(group, out, parts, root), outs, opts)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], opts: Any = None) -> Work:
        return self._run(lambda group: forms.all_to_all(group, outs, xs), outs, opts)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], opts: Any = None
    ) -> Work:
        return self._run(lambda group: forms.all_to_all_single(group, out, x, out_rows, x_rows), [out], opts)

    # The names that PyTorch 2.11 calls.
    _allgather_base = all_gather_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, this rank's queued CUDA calls end first."""
        if self._cuda:
            self._cuda.synchronize()
        return self._run(collectives.barrier, [], opts)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        return self._messages.send(_only(tensors), dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        return self._messages.receive(_only(tensors), src, tag)

    def recv_anysource(self, *arguments: Any) -> NoReturn:
        raise ValueError("the crossrank backend can't receive from any rank; name the src")

    def _start_coalescing(self, device: torch.device) -> NoReturn:
        raise ValueError("the crossrank backend can't coalesce on a device; leave out `device`")

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks what the backend can do, and takes another way where it can't."""
        return SimpleNamespace(
            supports_splitting=False, supports_coalescing=False, supports_tensor_alloc=lambda _: False
        )

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):  # it is what ends the program
            self._interrupt("the program")
        self._sequencer.close()
        self._messages.close()
        with self._cpu:
            if self._cuda:
                self._cuda.close()

    def abort(self) -> None:
        self._interrupt("abort()")
        self.shutdown()

    def getBackendName(self) -> str:
        return "crossrank"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _interrupt(self, call: str) -> None:
        for group in filter(None, (self._cpu, self._cuda)):
            group.internals.health.interrupt(call)

    def _run(self, call: Callable[[Group], object], results: list[Tensor], opts: Any) -> Work:
        group = self._on_gpu(results[0].device) if results and results[0].is_cuda else self._cpu
        if group is self._cpu:
            if _is_async(opts):
                return self._sequencer.submit(lambda: call(group), results)
            self._sequencer.drain()
        with torch.inference_mode():
            call(group)
        return Work(results).finish()

    def _on_gpu(self, device: torch.device) -> Group:
        if self._cuda is None:
            cpu, call = self._cpu, "the first call on CUDA tensors"
            self._sequencer.drain()
            cpu.internals.agree(call)
            with cpu.internals.health.guard(call), torch.cuda.device(device), torch.inference_mode(False):
                self._cuda = form(
                    cpu.rank, cpu.size, device, self._timeout, lambda v: cpu.internals.control.gather(v, call)
                )
        return self._cuda


def _each(form: Callable[..., None], group: Group, pairs: list[Any], *rest: str) -> None:
    for out, x in pairs:
        form(group, out, x, *rest)


def _only(items: list[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"the crossrank backend takes one tensor a rank, not {len(items)}")
    return items[0]


def _op(opts: Any) -> str:
    kind: Any = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    if (op := _OPS.get(hash(kind))) is None:
        name = getattr(kind, "op", kind).name
        raise ValueError(f"the crossrank backend reduces by SUM, AVG, PRODUCT, MIN and MAX, not by {name}")
    return op


def _root(opts: Any) -> int:
    return getattr(opts, "rootRank", opts or 0)


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)
