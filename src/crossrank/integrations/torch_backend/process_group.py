"""The object that torch.distributed calls: each method names its tensors, and hands one of `forms` to the runner."""

import atexit
import collections
import datetime
import sys
import warnings
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from crossrank import collectives
from crossrank.integrations.torch_backend import forms
from crossrank.integrations.torch_backend.arguments import OPS, Options, one, several
from crossrank.integrations.torch_backend.messages import Messages
from crossrank.integrations.torch_backend.runner import Call, Runner
from crossrank.integrations.torch_backend.work import Work, WorkOfMany
from crossrank.runtime.group import LONGEST_TIMEOUT, Group
from crossrank.toolchain.torch_private import is_called_by_flight_recorder, is_profiling

# mypy: disable-error-code="override, assignment"

_AllreduceOptions: Any = dist.AllreduceOptions
_NO_TIMEOUT = _AllreduceOptions().timeout
_MOST_KEPT = 64


def seconds_of(timeout: datetime.timedelta) -> float:
    return min(timeout.total_seconds(), LONGEST_TIMEOUT)


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, store: dist.Store) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self._cpu, self._store, self._runner, self._messages = group, store, Runner(group), Messages(group)
        self._sequencer, self._ended = self._runner.sequencer, Work([]).finish()
        self._name = self._description = ""
        self._coalesced: list[Work] | None = None
        # `Join` hands DDP's C++ the handle of a count, and drops the Python object that holds its methods.
        self._kept: collections.deque[Work] = collections.deque(maxlen=_MOST_KEPT)
        atexit.register(self.shutdown)

    def allreduce(self, tensors: Any, opts: Any = None, *given: Any, **named: Any) -> Work:
        # The usual call goes without the helpers, which would cost as much as a short all-reduce between cores.
        if type(opts) is _AllreduceOptions and not opts.asyncOp and self._sequencer.last is None and len(tensors) == 1:
            if type(x := tensors[0]) is Tensor and x.is_cpu and not (x.requires_grad or x.is_sparse):
                if (op := OPS.get(hash(opts.reduceOp))) and opts.timeout == _NO_TIMEOUT:
                    if not is_profiling():
                        collectives.all_reduce(x, self._cpu, op)
                        return self._ended
        x, options = one(tensors, may_be_sparse=True), Options.of(opts, *given, **named)
        work = self._run("all_reduce", lambda group: forms.all_reduce(group, x, options), [], [x], options)
        if x.numel() == 1:
            self._kept.append(work)
        return work

    def allreduce_coalesced(self, tensors: list[Tensor], *given: Any, **named: Any) -> Work:
        xs, options = several(tensors), Options.of(*given, **named)
        return self._run("all_reduce", _each(forms.all_reduce, xs, [options] * len(xs)), [], xs, options)

    def broadcast(self, tensors: Any, *given: Any, **named: Any) -> Work:
        x, options = one(tensors), Options.of(*given, **named)
        return self._run("broadcast", lambda group: collectives.broadcast(x, group, options.root), [], [x], options)

    def reduce(self, tensors: Any, *given: Any, **named: Any) -> Work:
        x, options = one(tensors), Options.of(*given, **named)
        return self._run("reduce", lambda group: forms.reduce(group, x, options), [], [x], options)

    def allgather(self, outs: Any, xs: Any, *given: Any, **named: Any) -> Work:
        parts, x, options = several(outs), one(xs), Options.of(*given, **named)
        return self._run("all_gather", lambda group: forms.all_gather(group, parts, x), [x], parts, options)

    def allgather_coalesced(self, outs: list[list[Tensor]], xs: list[Tensor], *given: Any, **named: Any) -> Work:
        by_input, xs = [several(parts) for parts in zip(*outs, strict=True)], several(xs)
        call = _each(forms.all_gather, by_input, xs)
        return self._run("all_gather", call, xs, sum(outs, []), Options.of(*given, **named))

    def all_gather_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> Work:
        return self.all_gather_single_coalesced([out], [x], *given, **named)

    def all_gather_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any) -> Work:
        outs, xs = several(outs), several(xs)
        return self._run("all_gather", _each(forms.all_gather_single, outs, xs), xs, outs, Options.of(*given, **named))

    def reduce_scatter(self, outs: Any, xs: Any, *given: Any, **named: Any) -> Work:
        out, parts, options = one(outs), several(xs), Options.of(*given, **named)
        return self._run("reduce_scatter", _each(forms.reduce_scatter, [out], [parts], options), parts, [out], options)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, *given: Any, **named: Any) -> Work:
        return self.reduce_scatter_single_coalesced([out], [x], *given, **named)

    def reduce_scatter_single_coalesced(self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any) -> Work:
        outs, xs, options = several(outs), several(xs), Options.of(*given, **named)
        return self._run("reduce_scatter", _each(forms.reduce_scatter_single, outs, xs, options), xs, outs, options)

    def gather(self, outs: Any, xs: Any, *given: Any, **named: Any) -> Work:
        parts, x, options = several(outs), one(xs), Options.of(*given, **named)
        return self._run("gather", lambda group: forms.gather(group, parts, x, options.root), [x], parts, options)

    def scatter(self, outs: Any, xs: Any, *given: Any, **named: Any) -> Work:
        out, parts, options = one(outs), several(xs), Options.of(*given, **named)
        return self._run("scatter", lambda group: forms.scatter(group, out, parts, options.root), parts, [out], options)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], *given: Any, **named: Any) -> Work:
        outs, xs, options = several(outs), several(xs), Options.of(*given, **named)
        return self._run("all_to_all", lambda group: forms.all_to_all(group, outs, xs), xs, outs, options)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], *given: Any, **named: Any
    ) -> Work:
        outs, xs = [one(out)], [one(x)]
        call = _each(forms.all_to_all_single, outs, xs, out_rows, x_rows)
        return self._run("all_to_all", call, xs, outs, Options.of(*given, **named))

    # The names that PyTorch 2.11 calls.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def barrier(self, *given: Any, **named: Any) -> Work:
        """As with NCCL, this rank's queued CUDA calls end first."""
        if self._runner.cuda:
            self._runner.cuda.synchronize()
        return self._run("barrier", collectives.barrier, [], [], Options.of(*given, **named))

    def monitored_barrier(self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False) -> None:
        """Every barrier here names all the ranks that are missing, and on every rank."""
        options = Options(is_async=False, timeout=seconds_of(timeout) if timeout else None)
        self._run("monitored_barrier", collectives.barrier, [], [], options)

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        return self._start("send", self._messages.send, one(tensors), dst, tag)

    def recv(self, tensors: list[Tensor], src: int, tag: int = 0) -> Work:
        return self._start("recv", self._messages.receive, one(tensors), src, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self._start("recv", self._messages.receive, one(tensors), None, tag)

    def split_group(
        self,
        ranks: list[int],
        timeout: datetime.timedelta | None = None,
        opts: object = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: object = None,
    ) -> "ProcessGroup | None":
        """Collective. The new group serves both kinds of device, whichever `device_types` are needed."""
        if len(set(ranks)) < len(ranks):
            raise ValueError(f"a group can't hold a rank twice, as {ranks} does")
        color = min(self._cpu.internals.check_rank("each rank", rank) for rank in ranks)
        if opts is not None:
            warnings.warn(f"the crossrank backend has no use for pg_options, a {type(opts).__name__}", stacklevel=3)
        self._sequencer.drain()
        control, is_member = self._cpu.internals.control, self._cpu.rank in ranks
        with control.other_timeout(seconds_of(timeout) if timeout else control.timeout):  # the new group inherits it
            group = self._cpu.split(color, key=ranks.index(self._cpu.rank)) if is_member else self._cpu.split(None)
        if group is None:
            return None
        child = ProcessGroup(group, dist.PrefixStore(f"{group_name or ranks}/", self._store))
        child._name, child._description = group_name or "", group_desc or f"{self._description}:split"
        return child

    def shutdown(self) -> None:
        atexit.unregister(self.shutdown)
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):  # it is what ends the program
            self._runner.interrupt("the program")
        if not self._cpu.internals.health.closed:
            self._sequencer.close()
            self._messages.close()
        self._kept.clear()
        self._runner.close()

    def abort(self) -> None:
        self._runner.interrupt("abort()")
        self.shutdown()

    def get_group_store(self) -> dist.Store:
        return self._store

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

    @property
    def _device_types(self) -> list[torch.device]:
        if is_called_by_flight_recorder():
            return []
        return [torch.device("cpu"), *[torch.device("cuda")] * (torch.cuda.device_count() > 0)]

    def _get_backend(self, device: torch.device) -> Any:
        """PyTorch asks what the backend can do, and takes another way where it can't."""
        return SimpleNamespace(
            name=self.getBackendName,
            options=None,
            supports_splitting=True,
            eager_connect_single_device=lambda device: None,
            supports_coalescing=False,
            supports_tensor_alloc=lambda device: False,
        )

    def _start_coalescing(self, device: torch.device) -> None:
        """The calls start one by one, which no order of them can deadlock."""
        self._coalesced = []

    def _end_coalescing(self, device: torch.device) -> Work:
        works, self._coalesced = self._coalesced, None
        return WorkOfMany(works or [])

    def _run(self, name: str, call: Call, inputs: list[Tensor], results: list[Tensor], options: Options) -> Work:
        return self._start(name, self._runner.run, call, inputs, results, options)

    def _start(self, name: str, start: Callable[..., Work], *arguments: Any) -> Work:
        if is_profiling():
            with torch.profiler.record_function(f"crossrank:{name}"):
                work = start(*arguments)
        else:
            work = start(*arguments)
        if self._coalesced is not None:
            self._coalesced.append(work)
        return work


def _each(form: Callable[..., object], outs: list[Any], xs: list[Any], *rest: Any) -> Call:
    pairs = list(zip(outs, xs, strict=True))
    return lambda group: [form(group, out, x, *rest) for out, x in pairs]
