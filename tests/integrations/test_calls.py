import contextlib
import datetime
import functools
import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support.backends import on_real_devices
from support.process_group import on_backend

import crossrank as cr

pytestmark = on_real_devices


def call_each(rank, size, device, async_op):
    def part(of, length=4):
        return torch.arange(length, dtype=torch.float32, device=device) + 10 * of

    def call(function, *args, **options):
        if work := function(*args, **options, async_op=async_op):
            work.wait()

    def blanks(*lengths):
        return [torch.zeros(length, device=device) for length in lengths]

    peers, root = range(size), size - 1
    parts = torch.stack([part(peer) for peer in peers])
    for op, expected in [("SUM", parts.sum(0)), ("AVG", parts.mean(0)), ("MAX", parts[-1]), ("PRODUCT", parts.prod(0))]:
        call(dist.all_reduce, x := part(rank), getattr(dist.ReduceOp, op))
        assert torch.equal(x, expected), op
    call(dist.broadcast, x := torch.nn.Parameter(part(rank)), root)
    assert torch.equal(x, part(root))
    call(dist.reduce, x := part(rank), root)
    assert torch.equal(x, parts.sum(0) if rank == root else part(rank))
    call(dist.all_gather, outs := blanks(*[4] * size), part(rank))
    assert torch.equal(torch.stack(outs), parts)
    call(dist.all_gather, outs := blanks(*peers), part(rank, rank))
    assert [out.tolist() for out in outs] == [part(peer, peer).tolist() for peer in peers]
    call(dist.all_gather_into_tensor, out := torch.zeros(4, size, device=device).T, part(rank))
    assert torch.equal(out, parts)
    call(dist.reduce_scatter_tensor, out := blanks(4)[0], parts * (rank == 1))
    assert torch.equal(out, part(rank))
    for length in (lambda peer: 4, lambda peer: peer + 1):
        call(dist.reduce_scatter, out := blanks(length(rank))[0], [part(peer, length(peer)) for peer in peers])
        assert torch.equal(out, size * part(rank, length(rank)))
    call(dist.gather, part(rank), outs := blanks(*[4] * size) if rank == root else None, root)
    assert rank != root or torch.equal(torch.stack(outs), parts)
    call(dist.scatter, out := blanks(4)[0], list(parts) if rank == root else None, root)
    assert torch.equal(out, part(rank))
    call(dist.all_to_all_single, out := torch.zeros_like(parts), parts + 100 * rank)
    assert torch.equal(out, part(rank) + 100 * torch.arange(size, device=device)[:, None])
    sent, expected = [part(rank, peer) for peer in peers], [part(peer, rank) for peer in peers]
    call(dist.all_to_all_single, out := blanks(size * rank)[0], torch.cat(sent), [rank] * size, list(peers))
    assert torch.equal(out, torch.cat(expected))
    call(dist.all_to_all, outs := blanks(*[rank] * size), sent)
    assert torch.equal(torch.stack(outs), torch.stack(expected))
    call(dist.barrier)


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective(ranks, async_op):
    ranks(3, on_backend(call_each), async_op)


def pass_objects_and_use_subgroups(rank, size, device):
    dist.all_gather_object(everyone := [None] * size, {"rank": rank})
    dist.broadcast_object_list(news := ["old" * rank], 2)
    dist.scatter_object_list(mine := [None], ["a", "bb", "ccc"], 0)
    assert (everyone, news, mine) == ([{"rank": r} for r in range(size)], ["oldold"], ["abc"[rank] * (rank + 1)])
    pair, x = dist.new_group([0, 2]), torch.full((4,), rank + 1.0, device=device)
    if rank != 1:
        dist.all_reduce(x, group=pair)
    assert x.tolist() == [2 if rank == 1 else 4] * 4
    mesh = dist.device_mesh.init_device_mesh(device.type, (1, size), mesh_dim_names=("data", "tensor"))
    dist.all_reduce(x, group=mesh.get_group("tensor"))
    assert (x.tolist(), dist.get_backend(mesh.get_group("data"))) == ([10] * 4, "crossrank")


def test_objects_subgroups_and_meshes(ranks):
    ranks(3, on_backend(pass_objects_and_use_subgroups))


def send_before_receiving(rank, size, device):
    following, previous = (rank + 1) % size, (rank - 1) % size
    for length in (0, 5, 3_000_000):
        x, out = torch.arange(length, device=device) + rank, torch.zeros(2, length, dtype=torch.int64, device=device)
        works = [dist.isend(x, following), dist.isend(x, previous)]
        dist.barrier()
        operations = [dist.P2POp(dist.irecv, out[1], following), dist.P2POp(dist.irecv, out[0], previous)]
        for work in works + dist.batch_isend_irecv(operations):
            work.wait()
        assert torch.equal(out, torch.stack([x - rank + previous, x - rank + following]))
    # Receives go on while a collective waits on the stream on which they were posted.
    dist.all_reduce(token := torch.ones(1, device=device))
    works = [dist.irecv(row, 1) for row in out] if rank == 0 else []
    for row in out if rank == 1 else ():
        dist.send(row, 0)
    dist.all_reduce(token)
    assert all(work.wait() for work in works) and token == size * size
    # An asynchronous collective doesn't hold up a message that its peer waits for first.
    total, note = torch.ones(1), torch.tensor([rank])
    if rank == 1:
        dist.recv(note, 0)
    work = dist.all_reduce(total, async_op=True)
    if rank == 0:
        dist.send(note, 1)
    assert (work.get_future().wait()[0].item(), work.is_completed(), note.item()) == (size, True, 2 * (rank == 2))


def reduce_in_a_callback(rank, size, device):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    return dist.all_reduce(torch.ones(4, device=device), async_op=True).get_future().then(again).wait().tolist()


def test_a_callback_may_wait_for_a_collective_of_its_own(ranks):
    assert ranks(3, on_backend(reduce_in_a_callback)) == [[9] * 4] * 3


def test_messages_of_any_size_in_any_order(ranks):
    ranks(3, on_backend(send_before_receiving))


def go_beyond_gloo(rank, size, device):
    def ones(value=1.0):
        return torch.full((size,), value, device=device)

    for factor in rank + 1.0, torch.tensor([rank + 1.0], device=device):
        op = dist._make_nccl_premul_sum(factor)
        dist.all_reduce(x := ones(), op), dist.reduce(y := ones(), 0, op)
        dist.reduce_scatter_tensor(out := ones()[:1], z := ones(), op)
        assert (x[0], y[0], out[0], z[0]) == (6, 1 if rank else 6, 6, 1)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, rank), dist.P2POp(dist.isend, ones(7.0), rank)]):
        work.wait()
    with dist._coalescing_manager(device=device):
        dist.isend(ones(rank + 0.0), (rank + 1) % size), dist.irecv(y, (rank - 1) % size)
    assert (x[0], y[0]) == (7, (rank - 1) % size)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(ones()), dist.broadcast(ones(), 0, async_op=True).wait()
    assert {"crossrank:all_reduce", "crossrank:broadcast"} <= {event.name for event in profile.events()}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        dist.all_reduce(ones().requires_grad_() * 2)
    with pytest.warns(UserWarning, match="both CPU and CUDA tensors in place of cuda:nccl"):
        dist.new_group(backend="cpu:crossrank,cuda:nccl")
    with pytest.warns(UserWarning, match="pg_options"):
        dist.new_group(pg_options=dist.ProcessGroupGloo._Options())
    for _ in range(2):
        part = dist.split_group(split_ranks=[[0, 2]], group_desc="even")
        if rank == 1:
            assert part in (None, dist.GroupMember.NON_GROUP_MEMBER)
            continue
        dist.all_reduce(x := ones(rank + 1.0), group=part)
        assert (x[0], dist.get_process_group_ranks(part), part.group_desc) == (4, [0, 2], "even")
    if rank != 1:  # last, since PyTorch names new groups by a count of its own, which now differs between the ranks
        assert dist.get_process_group_ranks(dist.split_group(part, [[0], [1]])) == [rank]


def test_premultiplied_sums_splitting_coalescing_profiling_and_warnings(ranks):
    ranks(3, on_backend(go_beyond_gloo))


def miss_a_monitored_barrier(rank, size, device):
    group = dist.new_group([1, 2])
    if rank == 1:
        with pytest.raises(cr.StallError, match=r"0.3 s of waiting for rank 1 \(rank 2 of the job\)"):
            dist.monitored_barrier(group, datetime.timedelta(seconds=0.3))
    dist.barrier()
    with contextlib.suppress(cr.StallError):
        dist.destroy_process_group(group)


def test_a_monitored_barrier_names_who_is_missing(ranks):
    ranks(3, on_backend(miss_a_monitored_barrier))


def compute_beside_a_collective(rank, size, device):
    """Rank 1 joins only once rank 0 has computed, behind its own call."""
    x, y, note = torch.ones(1 << 20, device=device), torch.ones(8, device=device), torch.zeros(1)
    dist.all_reduce(x, async_op=True).wait(), y.add_(1).sum().item(), dist.barrier()
    if rank:
        dist.recv(note, 0)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert y.add_(1).sum().item() == 24 and not work.is_completed()
        dist.send(note, 1)
    work.wait()
    assert x.eq(4).all()


def test_an_asynchronous_call_overlaps_with_compute(ranks):
    ranks(2, on_backend(compute_beside_a_collective))


def call_in_a_fork(rank, size, device):
    dist.all_reduce(x := torch.ones(1), async_op=True).wait()
    if (child := os.fork()) == 0:
        refusals = 0
        for call in dist.all_reduce, functools.partial(dist.all_reduce, async_op=True), lambda x: dist.irecv(x):
            with contextlib.suppress(BaseException), pytest.raises(ValueError, match="a fork") as caught:
                call(x)
            refusals += caught.type is ValueError
        os._exit(refusals)
    dist.all_reduce(x)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), x.item()


def test_a_forked_child_is_refused(ranks):
    assert ranks(2, on_backend(call_in_a_fork)) == [(3, 4)] * 2


def ask_too_much(rank, size, device):
    x = torch.ones(4, device=device)
    for message, call in {
        "for integers": lambda: dist.all_reduce(x, dist.ReduceOp.BAND),
        "must hold 3 tensors": lambda: dist.all_gather([x], x),
        "only be reduced by SUM": lambda: dist.all_reduce(x.to_sparse(), dist.ReduceOp.MAX),
        "dense": lambda: dist.broadcast(x.to_sparse(), 0),
        "one tensor a rank": lambda: dist.group.WORLD.allreduce([x, x]),
        "can't be reduced": lambda: dist.all_reduce(x.short()),
        "No backend type": lambda: torch.ops.c10d.barrier(x, dist.group.WORLD.boxed(), [], False, -1),
    }.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
            call()
    shorter, unequal = dist.new_group(), dist.new_group()
    dist.barrier()
    if rank == 0:
        with contextlib.suppress(cr.MismatchError):  # if the receiver has seen the length by then
            dist.send(x[:3], 1, shorter, tag=7)
    elif rank == 1:
        with pytest.raises(cr.MismatchError, match=r"send\(float32\[3\], dst=1, tag=7"):
            dist.recv(x, 0, shorter, tag=7)
    with pytest.raises(cr.MismatchError, match=r"float32\[2\]"):
        dist.all_reduce(torch.ones(rank), group=unequal, async_op=True).wait()
    dist.barrier()
    for group in (shorter, unequal):
        with contextlib.suppress(cr.MismatchError):
            dist.destroy_process_group(group)


def test_what_it_cannot_do_is_named(ranks):
    ranks(3, on_backend(ask_too_much))


def call_after_abort(rank, size, device):
    group, x = dist.new_group(), torch.ones(4, device=device)
    dist.all_reduce(x, group=group, async_op=True).wait()
    dist.send(x, 1, group) if rank == 0 else dist.recv(x, 0, group)
    dist.barrier()
    with contextlib.suppress(cr.Error):  # the peer's abort
        group.abort()
    for call in (
        lambda: dist.all_reduce(x, group=group, async_op=True).wait(),
        lambda: dist.all_reduce(x, group=group),
        lambda: dist.send(x, 1, group) if rank == 0 else dist.recv(x, 0, group),
    ):
        with pytest.raises(cr.Error):
            call()
    dist.destroy_process_group(group)


def test_calls_after_an_abort_raise(ranks):
    ranks(2, on_backend(call_after_abort))
