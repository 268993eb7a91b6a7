"""Makes a rank's experts, in the state dict of a model or of an optimizer, known as a part of all the experts.

`torch.distributed.checkpoint` takes an ordinary tensor for the same on every rank, and keeps one. A DTensor would need
a device mesh, has the whole's shape, and divides unevenly in another way than `Runs` does.
"""

import functools
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from crossrank.toolchain import torch_private

EXPERTS = ("w13", "w2")
_COPIES = {"to", "cpu", "cuda", "clone", "detach", "contiguous", "pin_memory", "float", "half", "bfloat16"}

_layers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_optimizers: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


class ExpertShard(Tensor):
    """Experts `first` onwards of `total`. Its copies are shards too; other results, and what is saved, are plain."""

    first: int
    total: int

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = torch.nn.Parameter.__torch_function__(function, types, args, kwargs or {})
        if getattr(function, "__name__", "") in _COPIES and args and isinstance(args[0], ExpertShard):
            return _shard(result, args[0].first, args[0].total)
        return result

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        """`async_save` begins its copy with an empty scalar, or for an empty tensor with one of the same shape."""
        empty = plain(self).new_empty(*args, **kwargs)
        return _shard(empty, self.first, self.total) if empty.shape in ((), self.shape) else empty

    def size(self, dim: Any = None) -> Any:
        if torch_private.is_called_by_load_planner():
            return self._whole_shape()
        return self.shape if dim is None else self.shape[dim]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        return [ChunkStorageMetadata(torch.Size([self.first, *[0] * (self.ndim - 1)]), self.shape)] if len(self) else []

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        properties = TensorProperties.create_from_tensor(plain(self))
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self._whole_shape()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return plain(self)

    def _whole_shape(self) -> torch.Size:
        return torch.Size([self.total, *self.shape[1:]])


def plain(tensor: Any) -> Any:
    return tensor.as_subclass(Tensor) if isinstance(tensor, ExpertShard) else tensor


def _shard(tensor: Tensor, first: int, total: int) -> Tensor:
    shard = tensor if isinstance(tensor, ExpertShard) else tensor.as_subclass(ExpertShard)
    shard.first, shard.total = first, total
    return shard


ForkingPickler.register(ExpertShard, lambda shard: (_shard, (plain(shard), shard.first, shard.total)))


def watch(layer: Any) -> None:
    """From now on, state dicts hold an ExpertParallelMoE's experts as shards."""
    layer.register_state_dict_post_hook(_after_saving)
    layer.register_load_state_dict_pre_hook(_before_loading)
    _layers.add(layer)
    _watch_optimizers()


def _shard_of(layer: Any, name: str, tensor: Tensor) -> Tensor:
    ep = layer.ep
    if ep.group.size == 1:
        return tensor
    if type(tensor) not in (Tensor, ExpertShard):
        raise TypeError(
            f"{name} is a {type(tensor).__name__} that holds only this rank's experts, which a checkpoint can't tell "
            "from other ranks'. Leave the experts out of FSDP, with crossrank.ep.prepare_data_parallel"
        )
    return _shard(tensor, _run_of(layer).start, ep.num_experts)


def _run_of(layer: Any) -> range:
    if not isinstance(experts := layer.ep.local_experts, range):
        raise ValueError(
            "a state dict holds each rank's experts as one run, so a layer whose ExpertParallel was built with "
            "placement= can't be saved to one or loaded from one. Build it from weight[ep.local_experts]"
        )
    return experts


def _after_saving(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    metadata["first_expert"] = _run_of(layer).start
    for name in EXPERTS:
        if state[prefix + name] is not getattr(layer, name):  # as it is with keep_vars=True
            state[prefix + name] = _shard_of(layer, name, state[prefix + name])


def _before_loading(layer: Any, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *lists: Any) -> None:
    """Takes this rank's experts, or all of them."""
    mine, errors = _run_of(layer), lists[-1]
    for key in (prefix + name for name in EXPERTS):
        if not isinstance(tensor := state.get(key), Tensor):
            continue
        state[key] = plain(tensor)
        first = tensor.first if isinstance(tensor, ExpertShard) else metadata.get("first_expert", mine.start)
        if tensor.shape[:1] == (layer.ep.num_experts,):
            state[key] = state[key] if layer.ep.group.size == 1 else state[key][mine.start : mine.stop]
        elif first != mine.start:
            state[key] = getattr(layer, key.removeprefix(prefix))
            errors.append(
                f"{key} holds the experts from {first} on, but this rank's start at {mine.start}. Each rank must load "
                "its own state dict; torch.distributed.checkpoint saves and loads all of them"
            )


@functools.cache
def _watch_optimizers() -> None:
    """Nothing leads from a parameter to its optimizer, but an optimizer has no state before its first step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    register_optimizer_step_post_hook(_after_step)


@torch_private.outside_dynamo
def _after_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if optimizer not in _optimizers:
        _optimizers.add(optimizer)
        optimizer.register_state_dict_post_hook(_after_saving_optimizer)
        optimizer.register_load_state_dict_post_hook(_after_loading_optimizer)


def _after_saving_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    owners = {id(getattr(layer, name)): (layer, name) for layer in _layers for name in EXPERTS}
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, number in zip(group["params"], saved_group["params"], strict=False):
            if id(parameter) in owners and number in saved["state"]:
                change = functools.partial(_shard_of, *owners[id(parameter)])
                saved["state"][number] = _for_each_expert(saved["state"][number], parameter, change)


def _after_loading_optimizer(optimizer: torch.optim.Optimizer) -> None:
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({key: plain(value) for key, value in state.items()})


def _for_each_expert(state: dict[str, Any], parameter: Tensor, change: Callable[[Tensor], Tensor]) -> dict[str, Any]:
    """Moments have the experts in their first dimension, also where they are factored; a step count doesn't."""
    return {
        key: change(value) if isinstance(value, Tensor) and value.shape[:1] == parameter.shape[:1] else value
        for key, value in state.items()
    }
