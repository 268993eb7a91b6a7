"""`torch.distributed.init_process_group("crossrank")`."""

import warnings
from typing import Any

import torch

from crossrank.integrations.torch_backend import older_torch
from crossrank.integrations.torch_backend.process_group import ProcessGroup, seconds_of
from crossrank.runtime.connect import rendezvous
from crossrank.runtime.group import form
from crossrank.runtime.health import lifeline
from crossrank.toolchain import torch_private


def create(place: Any, options: object) -> ProcessGroup:
    """What PyTorch calls for each new group."""
    if prepared := older_torch.take_prepared():
        return prepared
    older_torch.extend()
    backends = torch_private.backends_being_created()
    if others := [f"{device}:{name}" for device, name in backends.items() if name != "crossrank"]:
        warnings.warn(
            f"the crossrank backend takes the whole process group, and so serves both CPU and CUDA tensors in place of "
            f"{' and '.join(others)}; make a second group for another backend",
            stacklevel=2,
        )
    if options is not None:
        warnings.warn(f"the crossrank backend has no use for pg_options, a {type(options).__name__}", stacklevel=2)
    rank, size, timeout = place.group_rank, place.group_size, seconds_of(place.timeout)
    lifeline.inherit()
    with rendezvous.through_store(place.store, rank, size, timeout) as meet:
        return ProcessGroup(
            form(rank, size, torch.device("cpu"), timeout, meet, place.global_ranks_in_group), place.store
        )
