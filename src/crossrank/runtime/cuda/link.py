"""The host's side of the CUDA signals: a rank's state on its GPU, and the order of its launches."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import triton

from crossrank.runtime import devices
from crossrank.runtime.connect.mesh import SET_UP
from crossrank.runtime.connect.topology import Topology, most_sharers
from crossrank.runtime.cuda import layout, signals
from crossrank.runtime.health import status
from crossrank.runtime.health.monitor import Health
from crossrank.runtime.memory.heap import Heap
from crossrank.toolchain.cuda.launch import Launch
from crossrank.toolchain.torch_private import current_device, current_raw_stream

Result = TypeVar("Result")

_INTERPRETED_BLOCKS = 2
_SPIN_SECONDS = 0.02


@triton.jit
def barrier_kernel(link, signature):
    call = signals.enter(link, signature)
    signals.agree(call, call.alive)
    signals.leave(call)


@triton.jit
def settle_kernel(link, signature):
    signals.settle(link)


class StreamOrder:
    """Keeps launches in the order issued, whichever stream is current."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._index = device, device.index
        self._raw: int | None = None
        self.last: torch.cuda.Stream | None = None

    def next(self) -> int:
        """The current stream, which now follows the last one."""
        if self._index is None:
            return 0
        raw: int = current_raw_stream(self._index)
        if raw != self._raw:
            stream = torch.cuda.current_stream(self._device)
            # A capture can't depend on work outside it; torch.cuda.graph waits for the device before it begins.
            if self.last is not None and _is_capturing(self.last) == _is_capturing(stream):
                stream.wait_stream(self.last)
            self._raw, self.last = raw, stream
        return raw


class CudaLink:
    def __init__(
        self, heap: Heap, health: Health, device: torch.device, topology: Topology, members: list[int]
    ) -> None:
        cards = [topology.cards[member] for member in members]
        self.heap, self.health, self.device = heap, health, device
        self.rank, self.size = heap.rank, len(cards)
        # Blocks that wait must all be resident, beside those of the other ranks on the same GPU.
        sharers = [max(card.most_sharers, sum(other.gpu == card.gpu for other in topology.cards)) for card in cards]
        most_sharers[cards[self.rank].gpu] = sharers[self.rank]
        shares = [card.multiprocessors // count for card, count in zip(cards, sharers, strict=True)]
        self.multiprocessors = max(1, min(*shares, layout.MAX_BLOCKS)) if device.type == "cuda" else _INTERPRETED_BLOCKS
        self.num_blocks = min(self.multiprocessors, *(card.max_blocks for card in cards))
        # What chooses a call's path or tiles must be the same on all ranks, whose cards and settings may differ.
        self.shared_memory = min(card.shared_memory for card in cards)
        self.interconnect = topology.interconnect(members)
        self.threshold_settings = {
            name: min(other.thresholds.get(name, value) for other in cards)
            for card in cards
            for name, value in card.thresholds.items()
        }
        self._scratch = heap.allocate(layout.scratch_bytes(self.multiprocessors), SET_UP)
        local = torch.zeros(layout.LOCAL_BYTES // 8, dtype=torch.int64)
        local[layout.STATUS // 8], local[layout.TIMEOUT_NS // 8] = health.block.address, int(health.patience * 1e9)
        self._local = local.to(device)
        self.arguments = heap.base, heap.stride, self.rank, self.size, self._local.data_ptr()
        self.order = StreamOrder(device)
        self._message_orders: dict[tuple[int, bool], StreamOrder] = {}
        self.shares_a_gpu = len({card.gpu for card in cards}) < self.size  # whether any two of the island's ranks do
        self._multicast: Any = None
        self.noted: list[tuple[Any, ...]] | None = None  # if set, it gets the calls of `run`, for `bind`
        self._block, self._index = health.block, device.index
        self._barrier, self._settle = Launch(barrier_kernel, 1, 2), Launch(settle_kernel, 1, 2)

    def run(self, launch: Launch, signature: int, *arguments: Any) -> None:
        """Launch `kernel(link, signature, *arguments)` on the current stream, after this rank's earlier calls."""
        if self._block.words[status.ABORT] or self._index is None or current_device() != self._index:
            self.start(self.order.next(), launch, signature, *arguments)
        else:
            launch.start(self.order.next(), self.arguments, signature, *arguments)
        if self.noted is not None:
            self.noted.append((launch, signature, *arguments))

    def bound(self, launch: Launch, signature: int, *arguments: Any) -> Callable[[], None]:
        """`run` with these arguments, which are packed only once."""
        start, block, index = launch.bind((self.arguments, signature, *arguments), ()), self._block, self._index

        def run() -> None:
            if block.words[status.ABORT] or index is None or current_device() != index:
                self.run(launch, signature, *arguments)
            else:
                start(self.order.next(), ())

        return run

    def noting(self, function: Callable[..., Result], *arguments: Any) -> tuple[Result, list[tuple[Any, ...]]]:
        """A function's result, and the calls of `run` that it made."""
        launches: list[tuple[Any, ...]] = []
        try:
            self.noted = launches
            return function(*arguments), launches
        finally:
            self.noted = None

    def bind(self, launches: list[tuple[Any, ...]], addresses: list[int]) -> Callable[[list[int]], None]:
        """A function that makes earlier calls of `run` again, with other addresses in the places of these."""
        starts = [launch.bind((self.arguments, *arguments), addresses) for launch, *arguments in launches]

        def run(others: list[int]) -> None:
            if self._index is not None and current_device() != self._index:
                with devices.current(self.device):
                    return run(others)
            stream = self.order.next()
            for start in starts:
                start(stream, others)

        return run

    def catch_up(self) -> None:
        """Make the current stream follow this rank's earlier calls, ahead of work that PyTorch launches."""
        self.order.next()

    def settle(self) -> None:
        """Before a kernel that reads what peers wrote ahead of a call that only posted."""
        self.run(self._settle, 0)

    @contextlib.contextmanager
    def on_stream(self, handle: int) -> Iterator[None]:
        """Make calls on another library's stream, which may be destroyed afterwards."""
        stream = torch.cuda.ExternalStream(handle, self.device) if handle else torch.cuda.default_stream(self.device)
        with devices.current(self.device), torch.cuda.stream(stream):
            try:
                yield
            finally:
                if handle and devices.is_capturing(self.device):
                    self.order = StreamOrder(self.device)
                elif handle:
                    with torch.cuda.stream(self._own_stream):
                        self.order.next()

    @functools.cached_property
    def _own_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def start(self, stream: int, launch: Launch, signature: int, *arguments: Any) -> None:
        """Launch outside the sequence of calls."""
        if self._block.words[status.ABORT]:
            self.health.check()
        if self._index is None or current_device() == self._index:
            launch.start(stream, self.arguments, signature, *arguments)
        else:
            with devices.current(self.device):
                launch.start(stream, self.arguments, signature, *arguments)

    def load(self, launch: Launch, signature: int, *arguments: Any) -> None:
        """Loading can block behind a kernel that waits, so load first whatever must run beside one."""
        with devices.current(self.device):
            launch.load(self.arguments, signature, *arguments)

    def barrier(self, signature: int) -> None:
        self.run(self._barrier, signature)

    def message_order(self, peer: int, sending: bool) -> StreamOrder:
        return self._message_orders.setdefault((peer, sending), StreamOrder(self.device))

    def multicast_address(self, signature: int) -> int:
        """Where one store reaches every rank's scratch. The first use waits for the host; ValueError says why not."""
        if self._multicast is None:
            if self._index is None or self.size < 2 or self.shares_a_gpu:
                raise ValueError(
                    "nvls_packet needs multicast, so two or more ranks with a GPU each, joined by an NVSwitch"
                )
            from crossrank.runtime.cuda.memory import DeviceMemory
            from crossrank.runtime.cuda.multicast import Multicast

            if not isinstance(self.heap.memory, DeviceMemory) or devices.is_capturing(self.device):
                raise ValueError("nvls_packet needs the P2P transport, and a first call outside any CUDA graph")
            self.barrier(signature)
            self.synchronize()
            self.health.check()
            self._multicast = Multicast(self.heap, self.device, self.size, layout.MAILBOXES, self._scratch.nbytes)
        return self._multicast.address

    def synchronize(self) -> None:
        """Wait for the current stream and those of the last calls, in a way that Ctrl-C ends."""
        if self._index is None:
            return
        streams = [torch.cuda.current_stream(self.device), self.order.last]
        streams += [order.last for order in list(self._message_orders.values())]
        start = time.monotonic()
        with self.health.guard("synchronize()"):
            while not all(stream.query() for stream in streams if stream is not None):
                if time.monotonic() - start > _SPIN_SECONDS:
                    time.sleep(0.0002)

    def skip_to(self, count: int) -> None:
        """For tests: go on as if about `count` calls had been made. Collective, with barriers around it."""
        counters = self._local[layout.NUMBERS // 8 : layout.CHUNKS // 8]
        counters += (count - counters) // 2 * 2

    def disown(self) -> None:
        """Each launch looks at the status block, which a forked child has already let go of."""

    def close(self) -> None:
        if self._index is not None:
            torch.cuda.synchronize(self.device)
        if self._multicast:
            self._multicast.close()
        del self._scratch, self._local


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with devices.current(stream.device), torch.cuda.stream(stream):  # alone, a stream makes a context on GPU 0 too
        return torch.cuda.is_current_stream_capturing()
