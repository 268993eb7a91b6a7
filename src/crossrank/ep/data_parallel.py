"""Training a model that has ExpertParallelMoE layers under DDP or FSDP2."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from crossrank.collectives import all_reduce, broadcast
from crossrank.ep.checkpoints import EXPERTS
from crossrank.ep.layer import ExpertParallelMoE
from crossrank.ep.training import Averaging
from crossrank.runtime.group import Group
from crossrank.toolchain import torch_private


def prepare_data_parallel(
    model: nn.Module, *, process_group: "dist.ProcessGroup | None" = None, replicas: Group | None = None
) -> set[nn.Parameter]:
    """Keep each rank's experts its own. Call this before `DistributedDataParallel(model)`, or give its result, the
    experts' parameters, to every `fully_shard` as `ignored_params`.

    Their gradients then are those of the mean of the ranks' losses, as the other parameters' are. `process_group` holds
    the data-parallel ranks, by default all. If those are more than share out the experts, `replicas` is the group of
    the ranks that hold the same ones as this rank, and the call is collective over it.
    """
    layers = _layers_of(model)
    size, copies = dist.get_world_size(process_group), 1 if replicas is None else replicas.size
    for layer in layers:
        if layer.ep.group.size * copies != size:
            raise ValueError(
                f"{size} ranks train the model, but {layer.ep.group.size} share out its experts and `replicas` has "
                f"{copies}. Pass as `replicas` the group of the ranks that hold the same experts as this one"
            )
    experts = [getattr(layer, name) for layer in layers for name in EXPERTS]
    for layer in layers if replicas is not None else ():
        assert replicas is not None
        if len(set(replicas.internals.control.job_ranks) & set(layer.ep.group.internals.control.job_ranks)) > 1:
            raise ValueError("`replicas` has ranks that hold other experts than this one")
        for name in EXPERTS:
            broadcast(getattr(layer, name).detach(), replicas, 0)
    for layer in layers:
        layer._averaging = Averaging(size, replicas)
    chosen = set(experts)
    named = model.named_parameters(remove_duplicate=False)
    torch_private.hide_from_ddp(model, [name for name, parameter in named if parameter in chosen])
    return chosen


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Collective: scale the gradients so that their 2-norm over all ranks' experts is at most `max_norm`.

    Returns the norm that they had. PyTorch's function would see another on each rank, and the ranks would drift apart.
    """
    layers = _layers_of(model)
    groups = {getattr(layer, name): layer.ep.group for layer in layers for name in EXPERTS}
    squares: dict[Group | None, Tensor] = {
        group: torch.zeros((), device=layers[0].ep.group.device) for group in (None, *groups.values())
    }
    grads = [(parameter.grad, groups.get(parameter)) for parameter in model.parameters() if parameter.grad is not None]
    for grad, group in grads:
        norm: Any = torch.linalg.vector_norm(grad, dtype=torch.float32)
        squares[group] += (norm.full_tensor() if hasattr(norm, "full_tensor") else norm).square()
    total = (
        torch.stack([own if group is None else all_reduce(own, group) for group, own in squares.items()]).sum().sqrt()
    )
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for grad, _ in grads:
        (grad.to_local() if hasattr(grad, "to_local") else grad).mul_(factor)
    return total


def _layers_of(model: nn.Module) -> list[ExpertParallelMoE]:
    if not (layers := [module for module in model.modules() if isinstance(module, ExpertParallelMoE)]):
        raise ValueError(f"this {type(model).__name__} has no ExpertParallelMoE")
    return layers
