"""Replays steps of a size that has been seen before: from a CUDA graph, or from a tape on the CPU."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from crossrank.models.batch import DECODE_PADDING, Capacity
from crossrank.runtime.group import Group
from crossrank.toolchain import target
from crossrank.toolchain.cpu import tape
from crossrank.toolchain.cuda.streams import stream_for

# Python takes about as long to launch a prefill step as a GPU takes to compute the largest of these.
_PREFILL_SIZES = 16, 32, 64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192


class Replayer:
    """A step must read its inputs from the same tensors each time, and its result lasts until the next step.

    A graph is slow to capture and spare rows are cheap on a GPU, so steps are padded to a few sizes there.
    """

    def __init__(self, group: Group, capacity: Capacity) -> None:
        # A graph can't hold Gloo's calls, and Triton's interpreter leaves nothing on a tape.
        self._enabled = group.internals.capturable and not target.triton_on_cpu
        self._device, self._on_gpu = group.device, group.device.type == "cuda"
        self._pads = self._on_gpu and group.internals.capturable or target.triton_on_cpu
        self._group, self._capacity = group, capacity
        self._pool = torch.cuda.graph_pool_handle() if self._on_gpu else None
        self._seen: set[Hashable] = set()
        self._recorded: dict[Hashable, tuple[torch.cuda.CUDAGraph | tape.Tape, Tensor]] = {}
        self.num_replays = 0

    def decode_size(self, num_sequences: int) -> int:
        if not self._pads or num_sequences <= 2:
            return num_sequences
        return 4 if num_sequences <= 4 else num_sequences + -num_sequences % DECODE_PADDING

    def prefill_size(self, num_tokens: int, num_sequences: int) -> tuple[int, int] | None:
        """The padded numbers of tokens and sequences, or None for a step that replaying wouldn't speed up."""
        most = self._capacity.step_tokens
        if not self._pads or not num_tokens or min(num_tokens, self._capacity.prefill_chunk) > _PREFILL_SIZES[-1]:
            return None
        size = min(next((size for size in _PREFILL_SIZES if size >= num_tokens), most), most)
        return size, min(size, self._capacity.num_seats, next(8**n for n in range(8) if 8**n >= num_sequences))

    def run(self, key: Hashable, step: Callable[[], Tensor]) -> Tensor:
        """The first run loads the kernels. Recording adds no call to the group's, so no peer has to join in."""
        if not self._enabled or key not in self._seen:
            self._seen.add(key)
            return step()
        if key not in self._recorded and not self._on_gpu:
            with tape.Tape().record() as recording:
                self._recorded[key] = recording, step()
            return self._recorded[key][1]
        if key not in self._recorded:
            with torch.cuda.device(self._device):  # a capture first waits for the current device
                graph = torch.cuda.CUDAGraph()
                # PyTorch's default stream is on whichever device was current at the process's first capture.
                stream = stream_for("capture", self._device)
                with torch.cuda.graph(graph, self._pool, stream, "thread_local"):
                    self._recorded[key] = graph, step()
        recorded, result = self._recorded[key]
        self._group.check()
        self._group.internals.turn.run(recorded.replay)
        self.num_replays += 1
        return result
