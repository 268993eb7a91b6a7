"""What NCCL EP's opaque pointers stand for: a group, a tensor and a handle."""

import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from crossrank.collectives import all_reduce
from crossrank.compat.nccl_ep import _types as t
from crossrank.ep import Batch, ExpertParallel
from crossrank.ep.runs import Runs
from crossrank.runtime.group import Group
from crossrank.runtime.memory.bare import bytes_at

Tagged = dict[int, Tensor]


class EpGroup:
    def __init__(self, group: Group, config: t.ncclEpGroupConfig_t, allocate: Any, free: Any) -> None:
        if config.algorithm not in range(len(t.MODES)):
            raise ValueError(f"algorithm must be 0 (low latency) or 1 (high throughput), not {config.algorithm}")
        if bool(allocate) != bool(free):
            raise ValueError("the allocation and free callbacks come together or not at all")
        self.group, self.allocate, self.free = group, allocate, free
        self.mode, self.num_experts = t.MODES[config.algorithm], config.num_experts
        self._max_tokens, self._token_bytes = config.max_tokens_per_rank or None, config.token_size_bytes
        self._built: dict[tuple[int, torch.dtype, int], ExpertParallel] = {}

    def parallel(self, top_k: int, dtype: torch.dtype, hidden: int | None = None) -> ExpertParallel:
        """Collective the first time, since the configuration has none of these. By default a token fills its bytes."""
        hidden = hidden or self._token_bytes // dtype.itemsize
        if (top_k, dtype, hidden) not in self._built:
            self._built[top_k, dtype, hidden] = ExpertParallel(
                self.group, num_experts=self.num_experts, hidden=hidden, top_k=top_k,
                max_tokens=self._max_tokens, mode=self.mode, dtype=dtype, reserve_views=False,
            )  # fmt: skip
        return self._built[top_k, dtype, hidden]

    def close(self) -> None:
        self.group.synchronize()
        self._built.clear()


class EpTensor:
    def __init__(self, owner: EpGroup, shape: list[int], dtype: torch.dtype, tag: int, address: int | None) -> None:
        """Without an address the memory is allocated and owned; with one it is borrowed."""
        self.owner, self.tag, self._free, nbytes = owner, tag, None, math.prod(shape) * dtype.itemsize
        device = torch.device("cpu") if tag == t.HOST_COUNTER else owner.group.device
        if not address and owner.allocate and nbytes and device == owner.group.device:
            pointer = ctypes.c_void_p()
            if status := owner.allocate(ctypes.byref(pointer), nbytes):
                raise MemoryError(f"the allocation callback returned {status} for {nbytes:,} bytes")
            address, self._free = pointer.value, owner.free
        if address and nbytes:
            self.data = bytes_at(address, nbytes, device).view(dtype).view(shape)
        else:
            self.data = torch.empty(shape, dtype=dtype, device=device)

    def destroy(self) -> None:
        if self._free is not None:
            self._free(self.data.data_ptr())


class EpHandle:
    """A routing, and the latest batch that was dispatched with it."""

    def __init__(self, owner: EpGroup, ids: Tensor, local: Tagged) -> None:
        if ids.ndim != 2:
            raise ValueError(f"topk_idx must be [tokens, top_k], not {list(ids.shape)}")
        self.owner, self._ids = owner, ids
        self._ep = owner.parallel(ids.shape[1], torch.bfloat16)
        self._batch: Batch | None = None
        self._pending: list[Callable[[], object]] = []
        self._totals = self._count() if owner.mode == "high_throughput" or local else None
        if self._totals is not None:
            _write_counts(local, self._totals[self._ep.local_experts.start : self._ep.local_experts.stop])

    def num_received(self) -> int:
        """The rows that a dispatch's output needs."""
        owner, ep = self.owner, self._ep
        if self._totals is None or owner.mode == "low_latency":
            return len(ep.local_experts) * owner.group.size * (ep.max_tokens or 0)
        return int(self._totals[owner.num_experts + owner.group.rank])

    def dispatch(
        self, inputs: Tagged, outputs: Tagged, local: Tagged, round_scales: bool, wait: bool, hidden: int | None = None
    ) -> None:
        self.complete()
        x, out, scales = _find(inputs, t.TOKENS, "input"), _find(outputs, t.TOKENS, "output"), inputs.get(t.SCALES)
        if scales is None or hidden:
            self._ep = self.owner.parallel(self._ids.shape[1], x.dtype if scales is None else torch.bfloat16, hidden)
        if scales is not None:
            x = x.view(torch.float8_e4m3fn)
        if scales is not None or t.SCALES in outputs:
            _find(outputs, t.SCALES, "output")
            out = out.view(torch.float8_e4m3fn)
        if self.owner.mode == "high_throughput":
            out.view(torch.uint8).zero_()  # programs compare unused rows too
        quantize = t.SCALES in outputs and scales is None
        batch = self._batch = self._ep.dispatch(
            x, inputs.get(t.TOPK_IDX, self._ids), inputs.get(t.TOPK_WEIGHTS),
            out=out, wait=wait, fp8=quantize, round_scales=round_scales and quantize, scales=scales,
        )  # fmt: skip

        def finish() -> None:
            for tag, source in (
                (t.SCALES, batch.scales),
                (t.TOPK_IDX, batch.topk_ids),
                (t.TOPK_WEIGHTS, batch.topk_weights),
            ):
                if tag in outputs and source is not None:
                    outputs[tag].copy_(source)
            _write_counts({**outputs, **local}, batch.counts)

        self._later(finish, wait)

    def combine(self, inputs: Tagged, outputs: Tagged, local: Tagged, wait: bool) -> None:
        self.complete()
        if self._batch is None:
            raise ValueError("this handle has no dispatch to combine")
        y, out = _find(inputs, t.TOKENS, "input"), _find(outputs, t.TOKENS, "output")
        weights = values = None
        if self.owner.mode == "low_latency":
            weights = local.get(t.TOPK_WEIGHTS, inputs.get(t.TOPK_WEIGHTS))
        else:
            rows = min(len(y), len(self._batch.tokens))
            y, values = y[:rows], _find(inputs, t.TOPK_WEIGHTS, "input")[:rows] if t.TOPK_WEIGHTS in outputs else None
        pending = self._ep.combine(y, self._batch, topk_weights=weights, out=out, wait=False, slot_values=values)
        self._later(pending.wait if values is None else lambda: outputs[t.TOPK_WEIGHTS].copy_(pending.wait()[1]), wait)

    def complete(self) -> None:
        while self._pending:
            self._pending.pop(0)()

    def _later(self, finish: Callable[[], object], now: bool) -> None:
        self._pending.append(finish)
        if now:
            self.complete()

    def _count(self) -> Tensor:
        """Over all ranks, the slots of each expert and then the tokens of each rank. Dispatch refuses bad ids."""
        group, count = self.owner.group, self.owner.num_experts
        ids = self._ids.long()
        chosen = ids.new_zeros(len(ids), count + 1)
        chosen.scatter_add_(1, ids.where((ids >= 0) & (ids < count), count), torch.ones_like(ids))
        runs = map(Runs.even(count, group.size).experts_of, range(group.size))
        tokens = torch.stack([chosen[:, run.start : run.stop].any(1).sum() for run in runs])
        return all_reduce(torch.cat([chosen[:, :count].sum(0), tokens]).int(), group)


def _find(tensors: Tagged, tag: int, role: str) -> Tensor:
    if tag not in tensors:
        name = next(name for name, value in vars(t.ncclEpTensorTag_t).items() if value == tag)
        raise ValueError(f"no {role} tensor has the tag {name}")
    return tensors[tag]


def _write_counts(tensors: Tagged, counts: Tensor) -> None:
    for tag in tensors.keys() & {t.DEVICE_COUNTER, t.HOST_COUNTER, t.TOKENS_PER_EXPERT}:
        tensors[tag].copy_(counts)
