"""Expert parallelism for transformers, through dispatch and combine."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossrank.collectives import all_gather
from crossrank.ep.on_demand import Exchanges
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private

_live: "weakref.WeakValueDictionary[int, Exchanges]" = weakref.WeakValueDictionary()  # by the id of a device mesh


class CrossrankEP:
    """What transformers builds for each experts module, with the interface of its `EPImplementation`.

    A token crosses to a rank once, however many of its experts live there. The ranks of a tensor-parallel group hold
    the same batch, so each sends a share of it.
    """

    needs_shared_batch = False

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        self._experts_forward, self._num_local = experts.forward, experts.num_experts
        self._num_experts = self._num_local * ep_mesh.size()
        self._ep_ranks = _exchanges_of(ep_mesh)
        self._tp_ranks = _exchanges_of(tp_mesh) if tp_mesh.size() > 1 else None

    @torch_private.outside_dynamo
    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x, ids, weights = hidden_states, top_k_index, top_k_weights.float()
        if self._tp_ranks is None:
            return self._exchange(x, ids, weights)
        group = self._tp_ranks.group(x.device)
        padding = 0, 0, 0, -len(x) % group.size
        ids = _share(F.pad(ids, padding, value=-1), group)
        x, weights = (_Share.apply(F.pad(each, padding), group) for each in (x, weights))
        return _Gather.apply(self._exchange(x, ids, weights), group)[: len(hidden_states)]

    def _exchange(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        ep = self._ep_ranks.parallel(
            x.device, x.dtype, "high_throughput", self._num_experts, x.shape[1], ids.shape[1], max_tokens=None
        )
        batch = ep.dispatch(x, ids, weights)
        tokens, local_ids, local_weights = batch.tokens, batch.topk_ids, batch.topk_weights
        assert local_ids is not None and local_weights is not None
        local_ids = local_ids.long().remainder_(self._num_local + 1)  # transformers' empty slot is num_experts, not -1
        if len(tokens):
            rows = self._experts_forward(tokens, local_ids, local_weights)
        else:
            # Every rank must take part in the backward pass, and eager experts would return a constant.
            rows = self._experts_forward(*(F.pad(each, (0, 0, 0, 1)) for each in (tokens, local_ids, local_weights)))[
                :0
            ]
        return ep.combine(rows.to(x.dtype), batch)


def _exchanges_of(mesh: Any) -> Exchanges:
    """A model's layers share these. Models don't: ranks drop one at different times, and would disagree on the rest."""
    return _live.setdefault(
        id(mesh), Exchanges(lambda device: Group.from_process_group(mesh.get_group(), device=device))
    )


def _share(x: Tensor, group: Group) -> Tensor:
    count = len(x) // group.size
    return x[group.rank * count : (group.rank + 1) * count]


class _Share(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return _share(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Gather.apply(grad, ctx.group), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return all_gather(x, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _Share.apply(grad, ctx.group), None
