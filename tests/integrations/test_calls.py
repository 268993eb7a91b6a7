import contextlib

import pytest
import torch
import torch.distributed as dist
from support.backends import CPU, TRITON
from support.process_group import on_backend

import crossrank as cr

pytestmark = pytest.mark.parametrize(
    "backend", [CPU, pytest.param(TRITON, marks=pytest.mark.gpu)], ids=["numba", "triton"], indirect=True
)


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


def ask_too_much(rank, size, device):
    x = torch.ones(4, device=device)
    with pytest.raises(ValueError, match="not by BAND"):
        dist.all_reduce(x.int(), dist.ReduceOp.BAND)
    with pytest.raises(ValueError, match="name the src"):
        dist.recv(x)
    with pytest.raises(ValueError, match="must hold 3 tensors"):
        dist.all_gather([x], x)
    with pytest.raises((ValueError, RuntimeError), match="monitored_barrier .*GLOO"):
        dist.monitored_barrier()
    tagged, unequal = dist.new_group(), dist.new_group()
    if rank == 0:
        with contextlib.suppress(cr.MismatchError):  # if the receiver has seen the tag by then
            dist.send(x, 1, tagged, tag=7)
    elif rank == 1:
        with pytest.raises(cr.MismatchError, match="tag=7"):
            dist.recv(x, 0, tagged, tag=8)
    with pytest.raises(cr.MismatchError, match=r"float32\[2\]"):
        dist.all_reduce(torch.ones(rank), group=unequal, async_op=True).wait()
    dist.barrier()
    for group in (tagged, unequal):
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
