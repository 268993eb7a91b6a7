"""Expert parallelism for transformers, through dispatch and combine."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from crossrank.collectives import all_gather
from crossrank.ep import ExpertParallel
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private


class CrossrankEP:
    """What transformers builds for each experts module, with the interface of its `EPImplementation`.

    A token crosses to a rank once, however many of its experts live there. The ranks of a tensor-parallel group hold
    the same batch, so each sends a share of it.
    """

    needs_shared_batch = False

    def __init__(self, experts: Any, ep_mesh: Any, tp_mesh: Any) -> None:
        self._experts_forward, self._num_local = experts.forward, experts.num_experts
        self._ep_ranks = _Ranks.of(ep_mesh)
        self._tp_ranks = _Ranks.of(tp_mesh) if tp_mesh.size() > 1 else None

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
        ep = self._ep_ranks.expert_parallel(x, self._num_local, ids.shape[1])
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


class _Ranks:
    """A device mesh's Group and buffers, which all layers share. They are made at first use, and go with the last."""

    _live: "weakref.WeakValueDictionary[Any, _Ranks]" = weakref.WeakValueDictionary()

    def __init__(self, mesh: Any) -> None:
        self._mesh = mesh  # which keeps its id taken
        self._groups: dict[torch.device, Group] = {}
        self._exchanges: dict[tuple[Any, ...], ExpertParallel] = {}

    @staticmethod
    def of(mesh: Any) -> "_Ranks":
        """Not by process group: ranks collect an earlier model at different times, and would disagree on what is left."""
        return _Ranks._live.setdefault(id(mesh), _Ranks(mesh))

    def group(self, device: torch.device) -> Group:
        if device not in self._groups:
            with torch.inference_mode(False):
                self._groups[device] = Group.from_process_group(self._mesh.get_group(), device=device)
            weakref.finalize(self, self._groups[device].close).atexit = False
        return self._groups[device]

    def expert_parallel(self, x: Tensor, num_local: int, top_k: int) -> ExpertParallel:
        if (key := (x.device, x.dtype, x.shape[1], num_local, top_k)) not in self._exchanges:
            group = self.group(x.device)
            with torch.inference_mode(False):
                self._exchanges[key] = ExpertParallel(
                    group, num_experts=num_local * group.size, hidden=x.shape[1], top_k=top_k, max_tokens=None,
                    mode="high_throughput", dtype=x.dtype, reserve_views=False,
                )  # fmt: skip
        return self._exchanges[key]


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
