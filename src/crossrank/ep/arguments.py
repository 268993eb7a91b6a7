"""The checks of a call's own arguments. All of them come before anything is sent."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from crossrank.checks import INTEGERS, check, check_writable
from crossrank.ep import gradients
from crossrank.ep.batch import Batch
from crossrank.ep.experts import Experts
from crossrank.ep.traffic import Traffic

_FLOAT32, _FP8 = (torch.float32,), (torch.float8_e4m3fn,)


class Arguments:
    def __init__(self, traffic: Traffic) -> None:
        self._traffic, self._settings, self._device = traffic, traffic.settings, traffic.group.device
        self._dtypes = (traffic.settings.dtype,)

    def batch(self, name: str, batch: Batch) -> Batch:
        """Also waits for it."""
        if not isinstance(batch, Batch):
            raise TypeError(f"{name} must be a batch that dispatch returned, not {type(batch).__name__}")
        if batch._traffic is not self._traffic:
            raise ValueError(f"{name} belongs to another ExpertParallel")
        return batch.wait()

    def tokens(
        self, x: Tensor, scales: Tensor | None, ids: Tensor | None, weights: Tensor | None, like: Batch | None
    ) -> int:
        """What a dispatch sends. Returns K."""
        settings = self._settings
        if scales is None and getattr(x, "dtype", None) in _FP8:
            raise ValueError("tokens that are float8_e4m3fn already need their scales=")
        num_sent = self._tensor("x", x, (None, settings.hidden), self._dtypes if scales is None else _FP8)[0]
        if settings.max_tokens is not None and num_sent > settings.max_tokens:
            raise ValueError(f"x has {num_sent} tokens, but max_tokens is {settings.max_tokens}")
        if like is None and (limit := self._traffic.exchange.batch_limit) is not None and num_sent > limit:
            raise ValueError(f"x has {num_sent} tokens, within batches_up_to({limit})")
        if scales is not None:
            self._tensor("scales", scales, (num_sent, settings.num_scales), _FLOAT32)
        if (ids is None) == (like is None):
            raise ValueError("dispatch takes either topk_ids or like=")
        if like is None:
            num_slots = self._tensor("topk_ids", ids, (num_sent, None), INTEGERS)[1]
            if not 1 <= num_slots <= settings.top_k:
                raise ValueError(f"topk_ids has {num_slots} slots a token, but must have from 1 to {settings.top_k}")
        else:
            routing = self.batch("like", like)._routing
            num_slots = routing.num_slots
            if num_sent != routing.num_sent:
                raise ValueError(f"x has {num_sent} tokens, but like= was dispatched with {routing.num_sent}")
        if weights is not None:
            self._tensor("topk_weights", weights, (num_sent, num_slots), _FLOAT32)
        return num_slots

    def whole_layer(self, x: Tensor, ids: Tensor, weights: Tensor, experts: Experts) -> int:
        """What `run_experts` takes. Returns K."""
        for name, tensor in ("topk_ids", ids), ("topk_weights", weights):
            if tensor is None:
                raise TypeError(f"{name} must be a tensor, not None")
        self._tensor("x", x, None, self._dtypes)
        num_slots = self.tokens(x, None, ids, weights, None)
        experts.check(self._settings, self._device)
        if gradients.wanted(x, weights, *experts.tensors):
            _refuse_gradients("run_experts")
        return num_slots

    def destination(
        self, out: Tensor | None, like: Batch | None, zero_copy: bool, fp8: bool, tracked: bool, weights: Tensor | None
    ) -> tuple[int, ...] | None:
        """Where a dispatch puts its tokens. Returns their leading sizes, if `out` or `like` decides them."""
        settings = self._settings
        if zero_copy and out is not None:
            raise ValueError("zero_copy=True and out= exclude each other")
        if zero_copy and not settings.reserve_views:
            raise ValueError("zero_copy=True needs an ExpertParallel that was built without reserve_views=False")
        if tracked and (zero_copy or fp8 or out is not None) or zero_copy and gradients.wanted(weights):
            _refuse_gradients(f"a dispatch with {'zero_copy=True' if zero_copy else 'FP8' if fp8 else 'out='}")
        if out is not None:
            rows = self._rows("out", out, _FP8 if fp8 else self._dtypes, like)
            check_writable("out", out, out.shape, (out.dtype,))
            return rows
        if like is None:
            return None
        if zero_copy and like._rows > (
            most := settings.row_shape(self._traffic.exchange.max_tokens, settings.num_local)
        ):
            raise ValueError(f"like= has the {like._rows[-1]} rows of its out=, but a view only {most[-1]}")
        return like._rows

    def weights_to_apply(self, batch: Batch, given: Tensor | None) -> Tensor | None:
        settings, routing = self._settings, batch._routing
        if not settings.low_latency:
            if given is not None:
                raise ValueError("high-throughput weights go to dispatch; to send values back, use slot_values=")
            if settings.by_expert and batch._weights is None:
                raise ValueError("a packed combine applies the weights, but this batch was dispatched without any")
            return batch._weights if settings.by_expert else None
        if given is not None:
            self._tensor("topk_weights", given, (routing.num_sent, routing.num_slots), _FLOAT32)
            return given
        if batch._own_weights is None:
            raise ValueError("a low-latency combine needs topk_weights, given here or to dispatch")
        return batch._own_weights

    def results(
        self, y: Tensor, values: Tensor | None, out: Tensor | None, batch: Batch, tracked: bool
    ) -> tuple[int, ...]:
        """What a combine sends, and where it puts the sums. Returns the leading sizes of `y`."""
        settings, routing = self._settings, batch._routing
        rows = self._rows("expert_out", y, self._dtypes, batch)
        if out is not None:
            self._tensor("out", out, (routing.num_sent, settings.hidden), self._dtypes)
            if not out.is_contiguous():
                check_writable("out", out, out.shape, self._dtypes)
        if tracked and (out is not None or batch._is_view):
            _refuse_gradients("the combine of a zero-copy batch" if out is None else "a combine with out=")
        if values is not None:
            if settings.low_latency:
                raise ValueError("slot_values are for mode='high_throughput'")
            self._tensor("slot_values", values, rows if settings.by_expert else (*rows, routing.num_slots), _FLOAT32)
        return rows

    def _tensor(
        self, name: str, tensor: Any, shape: Sequence[int | None] | None, dtypes: Sequence[torch.dtype]
    ) -> torch.Size:
        actual = check(name, tensor, shape, dtypes)
        if tensor.device != self._device:
            raise ValueError(f"{name} is on {tensor.device}, but the group is on {self._device}")
        return actual

    def _rows(self, name: str, rows: Tensor, dtypes: Sequence[torch.dtype], like: Batch | None) -> tuple[int, ...]:
        """Returns the leading sizes. A 2-D tensor may be short: the device checks that it holds the rows that exist."""
        settings = self._settings
        if settings.layout != "padded":
            num_rows = self._tensor(name, rows, (None, settings.hidden), dtypes)[0]
            if like is not None and num_rows > like._rows[0]:
                raise ValueError(f"{name} has {num_rows} rows, but the batch only {like._rows[0]}")
            return (num_rows,)
        capacity = None if like is None else like._rows[1]
        capacity = self._tensor(name, rows, (settings.num_local, capacity, settings.hidden), dtypes)[1]
        if capacity < (least := settings.size * self._traffic.exchange.max_tokens):
            raise ValueError(f"{name} must have at least {least} rows for each expert, not {capacity}")
        return settings.num_local, capacity


def _refuse_gradients(call: str) -> None:
    raise ValueError(f"autograd can't follow {call}; detach the inputs, or use torch.no_grad()")
