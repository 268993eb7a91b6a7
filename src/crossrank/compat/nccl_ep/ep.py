"""nccl4py's `nccl.ep` of June 2026, over `ExpertParallel`. Failures are crossrank's exceptions."""

import contextlib
import warnings
from typing import Any

from crossrank.checks import check_memory
from crossrank.compat.nccl_ep import _types as t
from crossrank.compat.nccl_ep._objects import EpGroup, EpHandle, Tagged
from crossrank.compat.nccl_ep._records import (
    Algorithm,
    AllocConfig,
    AllocFn,
    CombineConfig,
    CombineInputs,
    CombineOutputs,
    DispatchConfig,
    DispatchInputs,
    DispatchOutputs,
    FreeFn,
    GroupConfig,
    HandleConfig,
    Layout,
    LayoutInfo,
    PassDir,
    Tensor,
)
from crossrank.compat.nccl_ep.core import Communicator

__all__ = [
    "Algorithm",
    "AllocConfig",
    "AllocFn",
    "CombineConfig",
    "CombineInputs",
    "CombineOutputs",
    "DispatchConfig",
    "DispatchInputs",
    "DispatchOutputs",
    "FreeFn",
    "Group",
    "GroupConfig",
    "Handle",
    "HandleConfig",
    "Layout",
    "LayoutInfo",
    "PassDir",
    "Tensor",
]

_LAYOUTS = {"low_latency": Layout.EXPERT_MAJOR, "high_throughput": Layout.FLAT}
_TAGS = {
    "tokens": t.TOKENS,
    "topk_idx": t.TOPK_IDX,
    "topk_weights": t.TOPK_WEIGHTS,
    "scales": t.SCALES,
    "expert_counters": t.DEVICE_COUNTER,
}


class Group:
    """Made by `create`."""

    def __init__(self, owner: EpGroup, most_bytes: int) -> None:
        self._owner: EpGroup | None = owner
        self._most_bytes = most_bytes

    @classmethod
    def create(cls, comm: Communicator, config: GroupConfig) -> "Group":
        if config.enable_mask:
            raise ValueError("enable_mask can't be honoured: a rank that fails makes every call raise")
        if config.alloc.alloc_fn or config.timeout_ns:
            warnings.warn(
                "crossrank allocates its own buffers and waits 600 s: alloc and timeout_ns have no effect", stacklevel=2
            )
        sizes = config.num_experts, config.max_dispatch_tokens_per_rank, config.max_token_bytes
        return cls(EpGroup(comm.group, t.ncclEpGroupConfig_t(1, config.algorithm, *sizes), None, None), sizes[2])

    def create_handle(
        self,
        layout: Layout,
        topk_idx: Tensor,
        *,
        layout_info: LayoutInfo | None = None,
        config: HandleConfig | None = None,
        stream: Any,
    ) -> "Handle":
        if layout != (served := _LAYOUTS[self._open().mode]):
            raise ValueError(f"this algorithm has only the layout {served.name} here, not {Layout(layout).name}")
        if config is not None and config.dispatch_output_per_expert_alignment > 1:
            raise ValueError("an alignment goes with the high-throughput EXPERT_MAJOR layout, which isn't provided")
        return Handle(self, topk_idx, layout_info, stream)

    def destroy(self) -> None:
        if self._owner is not None:
            self._owner.close()
            self._owner = None

    def _open(self) -> EpGroup:
        if self._owner is None:
            raise ValueError("this Group has been destroyed")
        return self._owner

    def _on(self, stream: Any) -> contextlib.AbstractContextManager[Any]:
        """`stream` is a number, or an object of PyTorch or of cuda.core."""
        number = (
            stream.__cuda_stream__()[1]
            if hasattr(stream, "__cuda_stream__")
            else getattr(stream, "cuda_stream", stream)
        )
        return self._open().group.internals.on_stream(int(number or 0))


class Handle:
    """Made by `Group.create_handle`."""

    def __init__(self, parent: Group, topk_idx: Tensor, layout_info: LayoutInfo | None, stream: Any) -> None:
        self._parent = parent
        self._handle: EpHandle | None = self._new(topk_idx, layout_info, stream)

    def update(self, topk_idx: Tensor, *, layout_info: LayoutInfo | None = None, stream: Any) -> None:
        self.complete(stream=stream)
        self._handle = self._new(topk_idx, layout_info, stream)

    def dispatch(
        self,
        inputs: DispatchInputs,
        outputs: DispatchOutputs,
        *,
        layout_info: LayoutInfo | None = None,
        config: DispatchConfig | None = None,
        stream: Any,
    ) -> None:
        """What travels follows from the tensors that are given, so `pass_direction` isn't needed."""
        config, tensors = config or DispatchConfig(), (_tagged(inputs), _tagged(outputs), _tagged(layout_info))
        if (x := tensors[0].get(t.TOKENS)) is None or x.shape[-1] * x.itemsize > self._parent._most_bytes:
            raise ValueError(f"inputs.tokens must have rows of at most max_token_bytes={self._parent._most_bytes}")
        with self._parent._on(stream):
            self._open().dispatch(*tensors, bool(config.round_scales), not config.send_only, x.shape[-1])

    def combine(
        self, inputs: CombineInputs, outputs: CombineOutputs, *, config: CombineConfig | None = None, stream: Any
    ) -> None:
        results = _tagged(outputs)
        with self._parent._on(stream):
            self._open().combine(_tagged(inputs), results, results, wait=not (config and config.send_only))

    def complete(self, *, config: int = 0, stream: Any) -> None:
        with self._parent._on(stream):
            self._open().complete()

    def destroy(self) -> None:
        if self._handle is not None:
            self._handle.complete()
            self._handle = None

    def _new(self, topk_idx: Tensor, info: LayoutInfo | None, stream: Any) -> EpHandle:
        with self._parent._on(stream):
            handle = EpHandle(self._parent._open(), topk_idx.values, _tagged(info, but="recv_total_counter"))
            if info is not None and info.recv_total_counter is not None:
                info.recv_total_counter.values.fill_(handle.num_received())
        return handle

    def _open(self) -> EpHandle:
        if self._handle is None:
            raise ValueError("this Handle has been destroyed")
        return self._handle


def _tagged(record: Any, but: str = "") -> Tagged:
    given = (
        {}
        if record is None
        else {name: each for name, each in vars(record).items() if each is not None and name != but}
    )
    for name, tensor in given.items():
        if name not in _TAGS:
            raise ValueError(f"{name} isn't provided for this call and layout")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be an nccl_ep Tensor, not {type(tensor).__name__}")
        check_memory(name, tensor.values)
    return {_TAGS[name]: tensor.values for name, tensor in given.items()}
