"""Where a process group's collectives run.

On the CPU that is the caller's thread, or with `async_op` one of the group's. CUDA calls go to a second group, which is
joined at the first of them: on the current stream, or with `async_op` on a stream of their own.
"""

import contextlib
import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from crossrank.integrations.torch_backend.arguments import Options
from crossrank.integrations.torch_backend.work import Sequencer, StreamWork, Work
from crossrank.runtime.group import Group, form

Call = Callable[[Group], object]


class Runner:
    def __init__(self, cpu: Group) -> None:
        self.cpu, self.sequencer = cpu, Sequencer(nests=True)
        self.cuda: Group | None = None
        self._stream: torch.cuda.Stream | None = None

    def run(self, call: Call, inputs: list[Tensor], results: list[Tensor], options: Options) -> Work:
        if self.cpu.internals.health.closed:  # in a forked child, the threads are gone too
            self.cpu.check()
        if (tensors := results + inputs) and tensors[0].is_cuda:
            return self._on_gpu(call, tensors, results, options)

        def task() -> None:
            control = self.cpu.internals.control
            with control.other_timeout(options.timeout) if options.timeout else contextlib.nullcontext():
                call(self.cpu)

        if options.is_async:
            return self.sequencer.submit(task, results)
        self.sequencer.drain()
        with torch.inference_mode():
            task()
        return Work(results).finish()

    def interrupt(self, call: str) -> None:
        for group in filter(None, (self.cpu, self.cuda)):
            group.internals.health.interrupt(call)

    def close(self) -> None:
        with self.cpu:
            if self.cuda:
                self.cuda.close()

    def _on_gpu(self, call: Call, tensors: list[Tensor], results: list[Tensor], options: Options) -> Work:
        group = self.cuda or self._join(tensors[0].device)
        if options.timeout:
            warnings.warn("a CUDA collective takes its group's timeout, not one of its own", stacklevel=4)
        stream = self._stream if options.is_async else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(group.device))
        with torch.cuda.stream(stream), torch.inference_mode():
            call(group)
            for tensor in tensors if stream is not None else ():
                if not tensor.is_sparse:  # for which the host has waited
                    tensor.record_stream(stream)  # the caller may drop it before the call has run
            return StreamWork(results, group)

    def _join(self, device: torch.device) -> Group:
        cpu, control, call = self.cpu, self.cpu.internals.control, "the first call on CUDA tensors"

        def join() -> Group:
            cpu.internals.agree(call)
            with cpu.internals.health.guard(call), torch.cuda.device(device), torch.inference_mode(False):
                return form(
                    cpu.rank, cpu.size, device, control.timeout, lambda v: control.gather(v, call), control.job_ranks
                )

        self.sequencer.drain()
        self.cuda, self._stream = cpu.internals.turn.run(join), torch.cuda.Stream(device, priority=-1)
        return self.cuda
