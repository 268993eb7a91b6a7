"""isend and irecv. Each direction of each pair has a thread, so no order of calls can deadlock.

CUDA tensors pass through host memory: a kernel that waited for a message would keep the host from loading the kernels
of whatever it does before it posts the matching call.
"""

import collections

import torch
from torch import Tensor

from crossrank import collectives
from crossrank.errors import MismatchError
from crossrank.integrations.work import Sequencer, Work
from crossrank.runtime import devices
from crossrank.runtime.group import Group


class Messages:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._sends: dict[int, Sequencer] = collections.defaultdict(Sequencer)
        self._receives: dict[int, Sequencer] = collections.defaultdict(Sequencer)

    def send(self, tensor: Tensor, dst: int, tag: int) -> Work:
        self._check(tensor, dst)
        message = tensor.detach().cpu()

        def task() -> None:
            collectives.send(torch.tensor(tag), self._group, dst)
            collectives.send(message.reshape(-1), self._group, dst)

        return self._sends[dst].submit(task, [])

    def receive(self, tensor: Tensor, src: int, tag: int) -> Work:
        self._check(tensor, src)
        group, stream = self._group, torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None

        def task() -> None:
            if (sent := int(collectives.recv(torch.tensor(0), group, src))) != tag:
                order = "; crossrank delivers messages in the order sent"
                group.internals.health.fail(
                    MismatchError({src: f"send(tag={sent})", group.rank: f"recv(tag={tag}){order}"})
                )
            if tensor.is_cpu and tensor.is_contiguous():
                collectives.recv(tensor.view(-1), group, src)
                return
            message = collectives.recv(torch.empty(tensor.numel(), dtype=tensor.dtype), group, src)
            with torch.cuda.stream(stream):  # a copy from pageable memory has ended when it returns
                tensor.copy_(message.view(tensor.shape))

        return self._receives[src].submit(task, [tensor])

    def close(self) -> None:
        """Finish the sends. A receive that nothing has answered by then is abandoned."""
        for sequencer in self._sends.values():
            sequencer.close()
        if any(sequencer.last and not sequencer.last._ended.wait(1) for sequencer in self._receives.values()):
            self._group.internals.health.interrupt("an irecv that was never waited for")
        for sequencer in self._receives.values():
            sequencer.close()

    def _check(self, tensor: Tensor, peer: int) -> None:
        if self._group.internals.check_rank("the peer", peer) == self._group.rank:
            raise ValueError(f"rank {peer} can't send to or receive from itself")
        if devices.is_capturing(self._group.device):
            raise ValueError(
                "torch.distributed's send and recv can't be captured in a graph; crossrank.send and recv can"
            )
