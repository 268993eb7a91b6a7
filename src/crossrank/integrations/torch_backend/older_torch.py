"""Before 2.16, PyTorch's `monitored_barrier` and `split_group` turn away all backends but its own.

So there the first crossrank group replaces both, by functions that pass other backends' groups on.
"""

import datetime
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

from crossrank.integrations.torch_backend.process_group import ProcessGroup

_prepared = threading.local()


def take_prepared() -> ProcessGroup | None:
    """The group that `split_group` has made, and that `new_group` is only to register."""
    return vars(_prepared).pop("group", None)


@functools.cache
def extend() -> None:
    if torch.__version__ >= "2.16":
        return
    pytorchs_barrier, pytorchs_split = dist.monitored_barrier, dist.split_group

    @functools.wraps(pytorchs_barrier)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        if not isinstance(ours := group or dist.group.WORLD, ProcessGroup):
            return pytorchs_barrier(group, timeout, wait_all_ranks)
        return ours.monitored_barrier(datetime.timedelta(seconds=timeout) if isinstance(timeout, float) else timeout)

    @functools.wraps(pytorchs_split)
    def split_group(parent_pg: Any = None, *args: Any, **options: Any) -> Any:
        if not isinstance(ours := parent_pg or dist.group.WORLD, ProcessGroup):
            return pytorchs_split(parent_pg, *args, **options)
        return _split(ours, *args, **options)

    for module in dist, dist.distributed_c10d:
        vars(module).update(monitored_barrier=monitored_barrier, split_group=split_group)


def _split(
    parent: ProcessGroup,
    split_ranks: list[list[int]] | None = None,
    timeout: datetime.timedelta | None = None,
    pg_options: object = None,
    group_desc: str | None = None,
    backend: str | None = None,
) -> Any:
    if not split_ranks or not all(split_ranks):
        raise ValueError(f"split_ranks must hold one or more lists of ranks, not {split_ranks}")
    if backend not in (None, "crossrank"):
        raise ValueError(f"a crossrank group can't be split into groups of {backend}; use new_group")
    ranks = sorted(next((ranks for ranks in split_ranks if parent.rank() in ranks), split_ranks[0]))
    if (group := parent.split_group(ranks, timeout=timeout, opts=pg_options)) is None:
        return None
    job_ranks, _prepared.group = [dist.get_global_rank(parent, rank) for rank in ranks], group
    try:
        return dist.new_group(job_ranks, backend="crossrank", use_local_synchronization=True, group_desc=group_desc)
    finally:
        take_prepared()
