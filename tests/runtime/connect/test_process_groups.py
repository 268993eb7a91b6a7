"""`Group.from_process_group`."""

import pytest
import torch
import torch.distributed as dist
from support.backends import only_numba

import crossrank as cr
from crossrank.bench.peers import process_group


def sum_and_close(pg):
    with cr.Group.from_process_group(pg, device="cpu") as group:
        return group.rank, group.size, cr.all_reduce(torch.tensor(dist.get_rank() + 1), group).item()


def from_the_world_and_a_part(world, name):
    with process_group(world, name):
        part = dist.new_group([0, 2])
        results = [sum_and_close(dist.group.WORLD), sum_and_close(dist.group.WORLD)]
        if world.rank == 1:
            with pytest.raises(ValueError, match="isn't a member"):
                cr.Group.from_process_group(part)
        else:
            results.append(sum_and_close(part))
        with pytest.raises(TypeError, match="such as dist.group.WORLD, not NoneType"):
            cr.Group.from_process_group(None)
        last = cr.Group.from_process_group(dist.group.WORLD, device="cpu")
        dist.barrier()
    with last:
        return [*results, cr.all_reduce(torch.tensor(1), last).item()]


@only_numba
@pytest.mark.parametrize("name", ["gloo", "crossrank"])
def test_any_backends_group_gives_a_group_that_outlives_it(ranks, name):
    assert ranks(3, from_the_world_and_a_part, name) == [
        [(0, 3, 6), (0, 3, 6), (0, 2, 4), 3],
        [(1, 3, 6), (1, 3, 6), 3],
        [(2, 3, 6), (2, 3, 6), (1, 2, 4), 3],
    ]
