"""isend and irecv. A receive takes the oldest message with its tag, from its source or from any.

A sender's thread for each peer tells it of a message over the control connection, and then sends the data. While any
receive is open, one thread takes the messages of the sources that it names. Those that no receive wants yet are kept.
So no order of calls can deadlock.

CUDA tensors pass through host memory: a kernel that waited for a message would keep the host from loading the kernels
of whatever it does before it posts the matching call.
"""

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from crossrank import collectives
from crossrank.collectives.tensors import type_name
from crossrank.errors import MismatchError
from crossrank.integrations.torch_backend.work import Sequencer, Work
from crossrank.runtime import devices
from crossrank.runtime.group import Group
from crossrank.toolchain.cuda.streams import stream_for

_CHANNEL = "messages"


class _Message(NamedTuple):
    src: int
    tag: int
    data: Tensor


class _Receive(NamedTuple):
    src: int | None
    tag: int
    tensor: Tensor
    ready: torch.cuda.Event | None  # after which a CUDA tensor may be written
    work: Work

    def wants(self, src: int, tag: int) -> bool:
        return self.src in (None, src) and self.tag == tag

    def __str__(self) -> str:
        contents = f"{type_name(self.tensor.dtype)}[{self.tensor.numel()}]"
        return f"recv({contents}, src={'any' if self.src is None else self.src}, tag={self.tag})"


class Messages:
    def __init__(self, group: Group) -> None:
        self._group, self._control, self._health = group, group.internals.control, group.internals.health
        self._senders = [Sequencer() for _ in range(group.size)]
        self._receiver, self._is_receiving = Sequencer(), False
        self._lock = threading.Lock()
        self._open: list[_Receive] = []  # no item of one of these lists matches any of the other
        self._early: list[_Message] = []

    def send(self, tensor: Tensor, dst: int, tag: int) -> Work:
        self._check(tensor, dst)
        data = tensor.detach().cpu()
        if dst == self._group.rank:
            self._offer(_Message(dst, tag, data.clone()))
            return Work([]).finish()

        def task() -> None:
            self._control.send(dst, [tag, type_name(data.dtype), data.numel()], channel=_CHANNEL)
            collectives.send(data.reshape(-1), self._group, dst)

        return self._senders[dst].submit(task, [])

    def receive(self, tensor: Tensor, src: int | None, tag: int) -> Work:
        self._check(tensor, src)
        ready = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        receive = _Receive(src, tag, tensor, ready, Work([tensor], self._receiver))
        with self._lock:
            index = next((i for i, each in enumerate(self._early) if receive.wants(each.src, each.tag)), None)
            if index is None:
                self._open.append(receive)
                was_receiving, self._is_receiving = self._is_receiving, True
            else:
                message = self._early.pop(index)
        if index is not None:
            self._deliver(message, receive)
        elif was_receiving:
            self._control.wake()
        else:
            self._receiver.submit(self._serve, [])
        return receive.work

    def close(self) -> None:
        """Finish the sends. A receive that nothing has answered by then is abandoned."""
        for sequencer in self._senders:
            sequencer.close()
        if self._receiver.last and not self._receiver.last.ended.wait(1):
            self._health.interrupt("an irecv that was never waited for")
        self._receiver.close()

    def _check(self, tensor: Tensor, peer: int | None) -> None:
        if self._health.closed:
            self._health.check()
        if peer is not None:
            self._group.internals.check_rank("the peer", peer)
        if devices.is_capturing(tensor.device):
            raise ValueError("torch.distributed's send and recv can't be captured in a graph; crossrank's own can")

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._open:
                    self._is_receiving = False
                    return
                call = str(self._open[0])
            try:
                with self._health.guard(call):
                    self._control.wait(lambda: [] if self._ready() else self._awaited(), call)
                    for src in self._ready():
                        self._take(src, *self._control.inbox(src, _CHANNEL).popleft())
            except Exception as error:
                with self._lock:
                    failed, self._open = self._open, []
                for receive in failed:
                    receive.work.finish(error)

    def _sources(self) -> set[int | None]:
        with self._lock:
            return {receive.src for receive in self._open}

    def _ready(self) -> list[int]:
        sources, inbox = self._sources(), self._control.inbox
        return [src for src in range(self._group.size) if (src in sources or None in sources) and inbox(src, _CHANNEL)]

    def _awaited(self) -> list[int]:
        """A receive from any rank is lost only with the last peer."""
        sources, peers = self._sources(), [peer for peer in range(self._group.size) if peer != self._group.rank]
        if None in sources:
            sources.update([peer for peer in peers if not self._control.has_left(peer)] or peers or [self._group.rank])
        return sorted(src for src in sources if src is not None)

    def _take(self, src: int, tag: int, dtype_name: str, count: int) -> None:
        dtype = getattr(torch, dtype_name)
        with self._lock:
            receive = self._claim(src, tag)
        if receive is None:
            data = collectives.recv(torch.empty(count, dtype=dtype, device="cpu"), self._group, src)
            return self._offer(_Message(src, tag, data))
        try:
            tensor = receive.tensor
            fits = tensor.is_cpu and tensor.is_contiguous() and (tensor.dtype, tensor.numel()) == (dtype, count)
            data = tensor.view(-1) if fits else torch.empty(count, dtype=dtype, device="cpu")
            collectives.recv(data, self._group, src)
        except Exception as error:
            receive.work.finish(error)
            raise
        self._deliver(_Message(src, tag, data), receive)

    def _claim(self, src: int, tag: int) -> _Receive | None:
        index = next((i for i, receive in enumerate(self._open) if receive.wants(src, tag)), None)
        return None if index is None else self._open.pop(index)

    def _offer(self, message: _Message) -> None:
        with self._lock:
            if (receive := self._claim(message.src, message.tag)) is None:
                return self._early.append(message)
        self._deliver(message, receive)

    def _deliver(self, message: _Message, receive: _Receive) -> None:
        (src, tag, data), tensor, failure = message, receive.tensor, None
        receive.work.source = src
        try:
            if (tensor.dtype, tensor.numel()) != (data.dtype, data.numel()):
                sent = f"send({type_name(data.dtype)}[{data.numel()}], dst={self._group.rank}, tag={tag})"
                self._health.fail(MismatchError({src: sent, self._group.rank: str(receive)}))
            if data.data_ptr() != tensor.data_ptr():
                _copy(tensor, data, receive.ready)
        except Exception as error:
            failure = error
        receive.work.finish(failure)


def _copy(tensor: Tensor, data: Tensor, ready: torch.cuda.Event | None) -> None:
    """On a stream of its own: by now the caller's may hold a collective that waits for a later message."""
    stream = None if ready is None else stream_for("messages", tensor.device)
    with torch.cuda.stream(stream), torch.inference_mode():
        if ready is not None:
            ready.wait(stream)
        tensor.copy_(data.reshape(tensor.shape))  # which has ended when it returns
