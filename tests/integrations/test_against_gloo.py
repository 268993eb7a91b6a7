"""The same programs on Gloo and on crossrank, on 3 ranks, must give the same results."""

import copy
import datetime
import itertools
import tempfile
import warnings

import pytest
import torch
import torch.distributed as dist
from support.backends import only_numba
from torch import nn

from crossrank.bench.peers import process_group

OPS = dist.ReduceOp


def draw(rank, *shape, dtype=torch.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(100 * seed + rank)).to(dtype)


def finish(work):
    return work and work.wait()


def reductions(rank, size, _):
    floats = torch.float32, torch.float64, torch.float16, torch.bfloat16
    integers = torch.int8, torch.uint8, torch.int32, torch.int64
    cases = [*itertools.product(floats + integers, (OPS.SUM, OPS.PRODUCT, OPS.MIN, OPS.MAX))]
    cases += [*itertools.product(integers[2:], (OPS.BAND, OPS.BOR, OPS.BXOR))]
    cases += [(torch.complex64, OPS.SUM), (torch.float32, OPS.AVG), (torch.bool, OPS.MAX), (torch.bool, OPS.SUM)]
    for seed, (dtype, op) in enumerate(cases):
        shape, options = [(), (0,), (5,), (3, 7)][seed % 4], {"op": op, "async_op": seed % 3 == 0}
        finish(dist.all_reduce(x := draw(rank, *shape, dtype=dtype, seed=seed), **options))
        yield x.bool() if dtype == torch.bool else x
        if op != OPS.AVG and dtype not in (torch.bool, torch.complex64):
            finish(dist.reduce(x := draw(rank, 6, dtype=dtype, seed=seed), 1, **options))
            yield x if rank == 1 else None
            finish(dist.reduce_scatter_tensor(out := x.new_empty(2), draw(rank, 6, dtype=dtype), **options))
            yield out
    dist.reduce_scatter(out := torch.empty(2), list(draw(rank, size, 2)))
    dist.all_reduce_coalesced(xs := [draw(rank, 2), draw(rank, 3, 2)])
    yield out, xs
    for shape, sparse_dim in ((6,), 1), ((4, 3), 1), ((4, 3), 2):
        dist.all_reduce(x := (draw(rank, *shape) * rank).to_sparse(sparse_dim))
        yield x.to_dense()


def moves(rank, size, _):
    for async_op, dtype in itertools.product((False, True), (torch.float32, torch.int64, torch.bool)):
        x, blank = draw(rank, size, 2, dtype=dtype), lambda *shape, dtype=dtype: torch.zeros(shape, dtype=dtype)
        finish(dist.broadcast(out := x.clone(), 2, async_op=async_op))
        yield out
        finish(dist.all_gather(outs := list(blank(size, size, 2)), x, async_op=async_op))
        finish(dist.all_gather_into_tensor(out := blank(size * size, 2), x, async_op=async_op))
        yield outs, out
        finish(dist.gather(x, outs := list(blank(size, size, 2)) if rank == 1 else None, 1, async_op=async_op))
        finish(dist.scatter(out := blank(2), list(x) if rank == 0 else None, 0, async_op=async_op))
        yield outs, out
        finish(dist.all_to_all_single(out := blank(size, 2), x, async_op=async_op))
        yield out
        dist.all_to_all_single(out := blank(size * rank, 2), x, [rank] * size, list(range(size)))
        yield out
        finish(dist.barrier(async_op=async_op))
    dist.all_gather_coalesced(
        outs := [[torch.zeros(2), torch.zeros(3)] for _ in range(size)], [draw(rank, 2), draw(rank, 3)]
    )
    yield outs
    with dist._coalescing_manager(async_ops=True) as manager:
        for x in (xs := [draw(rank, 2), draw(rank, 3)]):
            dist.all_reduce(x)
    manager.wait()
    yield xs


def methods(rank, size, _):
    """The group's own, which take single tensors and no options."""
    group, x, outs = dist.group.WORLD, draw(rank, 4), list(torch.zeros(size, 4))
    group.allreduce(x, OPS.MAX).wait(), group.allreduce([x]).wait(), group.broadcast(x, 1).wait()
    group.allgather(outs, x + rank).wait(), group.barrier().wait()
    work = dist.all_reduce(y := draw(rank, 4), async_op=True)
    yield x, outs, work.get_future().wait(), work.wait(datetime.timedelta(seconds=60)), work.is_completed(), y
    yield group.rank(), group.size(), dist.get_process_group_ranks(group), torch.device("cpu") in group._device_types


def objects(rank, size, _):
    dist.all_gather_object(everyone := [None] * size, {"rank": rank})
    dist.gather_object("x" * rank, gathered := [None] * size if rank == 1 else None, 1)
    dist.broadcast_object_list(news := [rank, "old" * rank], 2)
    dist.scatter_object_list(mine := [None], ["a", "bb", "ccc"], 0)
    got = [None]
    if rank < 2:
        dist.recv_object_list(got, 0) if rank else dist.send_object_list([[1, 2]], 1)
    yield repr((everyone, gathered, news, mine, got))
    dist.monitored_barrier(), dist.monitored_barrier(timeout=datetime.timedelta(seconds=60), wait_all_ranks=True)


def messages(rank, size, _):
    following, previous = (rank + 1) % size, (rank - 1) % size
    works = [dist.isend(draw(rank, n, seed=tag), following, tag=tag) for tag, n in ((1, 500_000), (2, 3), (1, 4))]
    for tag, length in (2, 3), (1, 500_000), (1, 4):
        yield dist.recv(out := torch.empty(length), previous, tag=tag), out
    for work in works:
        work.wait()
    if rank:
        dist.send(draw(rank, 4), 0, tag=5)
    else:
        yield sorted((dist.recv(out := torch.empty(4), tag=5), out.tolist()) for _ in range(size - 1))
    operations = [
        dist.P2POp(dist.irecv, out := torch.empty(4), following),
        dist.P2POp(dist.isend, draw(rank, 4), previous),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    yield out


def subgroups(rank, size, _):
    pair = dist.new_group([2, 0])
    if rank != 1:
        dist.broadcast(x := draw(rank, 3), 2, pair)
        yield x, dist.get_rank(pair), dist.recv(x, group=pair) if rank else dist.send(x + 1, 2, pair)
    mine, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
    dist.all_reduce(x := draw(rank, 3), group=mine)
    yield x


def autograd_functions(rank, size, _):
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.nn import functional as differentiable

    x, world = draw(rank, size, 2).requires_grad_(), dist.group.WORLD
    y = differentiable.all_reduce(x * x, group=world) + differentiable.broadcast(x, 1, world)
    y = differentiable.all_to_all_single(torch.empty_like(y), y, group=world)
    (y * draw(rank, size, 2, seed=1)).sum().backward()
    yield y.detach(), x.grad
    dist.all_reduce(total := functional.all_reduce(draw(rank, 3), "max", dist.group.WORLD))
    yield total + 0, functional.broadcast(draw(rank, 3), 1, dist.group.WORLD) + 0


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 6))


def train(model, rank, num_steps=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
    for seed in range(num_steps):
        optimizer.zero_grad()
        model(draw(rank, 4, 6, seed=seed)).square().mean().backward()
        optimizer.step()
    return [getattr(each, "full_tensor", each.detach)().detach() for each in model.parameters()]


def ddp(rank, size, _):
    from torch.distributed.algorithms import Join
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    wrap = nn.parallel.DistributedDataParallel
    for option in "find_unused_parameters", "static_graph", "gradient_as_bucket_view":
        yield train(wrap(network(), **{option: True}), rank, 3)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1)
    for hook in (None, default_hooks.allreduce_hook), (state, powerSGD_hook.batched_powerSGD_hook):
        (model := wrap(network())).register_comm_hook(*hook)
        yield train(model, rank, 2)
    for whole_world in True, False:
        with Join([model := wrap(network())], divide_by_initial_world_size=whole_world):
            train(model, rank, 1 + rank)
        yield [each.detach() for each in model.parameters()]
    model = wrap(network())
    yield train(model, rank, 2, ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01))


def fsdp_and_checkpoints(rank, size, folder):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict
    from torch.distributed.fsdp import fully_shard

    def sharded(mesh):
        return fully_shard(
            network(), mesh=dist.device_mesh.init_device_mesh("cpu", mesh, mesh_dim_names="ab"[: len(mesh)])
        )

    yield train(sharded((size, 1)), rank)
    yield train(model := sharded((size,)), rank)
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}/plain")
    dcp.async_save(model.state_dict(), checkpoint_id=f"{folder}/async").result()
    for name in "plain", "async":
        dcp.load(state := network().state_dict(), checkpoint_id=f"{folder}/{name}")
        yield state
    options = state_dict.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    state_dict.set_model_state_dict(
        model := sharded((size,)), copy.deepcopy(state) if rank == 0 else {}, options=options
    )
    yield state_dict.get_model_state_dict(model, options=options)


def dtensors(rank, size, _):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    for first, second in itertools.permutations([Shard(0), Shard(1), Replicate()], 2):
        yield distribute_tensor(draw(rank, 7, 5), mesh, [first]).redistribute(mesh, [second]).to_local() + 0
    for placement in Shard(1), Replicate():
        yield DTensor.from_local(draw(rank, 7, 5), mesh, [Partial()]).redistribute(mesh, [placement]).to_local() + 0


def pipelines(rank, size, _):
    from torch.distributed import pipelining

    for schedule in pipelining.ScheduleGPipe, pipelining.Schedule1F1B:
        stage = pipelining.PipelineStage(part := network(), rank, size, torch.device("cpu"))
        inputs, target = [draw(0, 12, 6)] * (rank == 0), {"target": draw(1, 12, 6)} if rank == size - 1 else {}
        schedule(stage, 4, nn.functional.mse_loss).step(*inputs, **target)
        yield [each.grad for each in part.parameters()]


PROGRAMS = reductions, moves, methods, objects, messages, subgroups, autograd_functions
PROGRAMS += ddp, fsdp_and_checkpoints, dtensors, pipelines


def compare(group, program, folder):
    results = []
    for backend in "gloo", "crossrank":
        with process_group(group, backend), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            results.append([copy.deepcopy(each) for each in program(group.rank, group.size, f"{folder}/{backend}")])
    assert results[0]
    for number, (theirs, ours) in enumerate(zip(*results, strict=True)):
        if isinstance(theirs, str):
            assert ours == theirs
        else:
            torch.testing.assert_close(ours, theirs, msg=lambda text, number=number: f"result {number}: {text}")


@only_numba
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_gives_gloos_results(ranks, program):
    with tempfile.TemporaryDirectory() as folder:
        ranks(3, compare, program, folder)
