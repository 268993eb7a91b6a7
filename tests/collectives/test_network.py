"""Every collective, send and receive across islands, bit for bit."""

import concurrent.futures
import time

import pytest
import torch
from support.backends import only_numba, only_triton
from support.layouts import WITH_NETWORK, count_sent_bytes, hosts_of, laid_out, on_backends
from support.numbers import assert_same_bits, awkward

import crossrank as cr
from crossrank.collectives import reference
from crossrank.numerics.formats import rule_for
from crossrank.numerics.reference import fold
from crossrank.toolchain.cpu import tape

REDUCTIONS = [
    (torch.float32, "sum", None, None),
    (torch.bfloat16, "avg", None, None),
    (torch.bfloat16, "sum", torch.bfloat16, None),
    (torch.float8_e4m3fn, "sum", torch.float16, None),
    (torch.uint8, "prod", None, "e4m3b15"),
    (torch.float16, "max", None, None),
    (torch.int8, "avg", None, None),
    (torch.bool, "sum", None, None),
]
every_layout = on_backends(WITH_NETWORK, gpu=["net", "two-hosts"], interpreter=["two-hosts"])


def folded(xs, rule, hosts):
    if len(hosts) == 1:
        return fold(xs, rule)
    partials = [fold([xs[rank] for rank in host], rule.partial()) for host in hosts]
    return fold(partials, rule.final(), len(xs)).view(xs[0].dtype)


def check_reductions(world, layout, cases):
    with laid_out(world, layout) as group:
        for (dtype, op, accum, format), count in cases:
            rule, options = rule_for(dtype, op, accum, format), {"accum": accum, "format": format}
            xs = [awkward(rule.src, 4 * count + 3, seed=rank) for rank in range(4)]
            x, wanted, note = xs[group.rank].to(group.device), folded(xs, rule, hosts_of(layout)), f"{rule} {count}"
            assert_same_bits(cr.all_reduce(x, group, op, out=torch.empty_like(x), **options), wanted, rule.src, note)
            assert_same_bits(cr.all_reduce(x.clone(), group, op, **options), wanted, rule.src, note)
            share = cr.reduce_scatter(x[3:], group, op, **options)
            assert_same_bits(share, wanted[3:].tensor_split(4)[group.rank], rule.src, note)
            root = count % 4
            rooted = cr.reduce(x.clone(), group, root, op, **options)
            assert_same_bits(rooted, wanted if group.rank == root else xs[group.rank], rule.src, note)


@every_layout
def test_reductions_fold_each_host_and_then_the_hosts(ranks, backend, layout):
    cases = [(reduction, count) for reduction in REDUCTIONS for count in (0, 37)]
    cases += [(REDUCTIONS[0], 70_002), (REDUCTIONS[1], 40_003), (REDUCTIONS[3], 50_000)]
    if backend.name == "triton":
        cases = [(REDUCTIONS[0], 0), (REDUCTIONS[1], 37), (REDUCTIONS[1], 8_203)][: 2 if backend.interpreted else 3]
    ranks(4, check_reductions, layout, cases)


def rows(rank, count):
    return (torch.arange(count * 3, dtype=torch.int16) * 7 + rank).view(count, 3)


def check_moves(world, layout, counts):
    with laid_out(world, layout) as group:
        rank, device = group.rank, group.device
        for count in counts:
            xs = [rows(peer, count) for peer in range(4)]
            x, joined = xs[rank].to(device), reference.all_gather(xs)
            assert torch.equal(cr.all_gather(x, group).cpu(), joined)
            in_place = torch.zeros_like(joined, device=device)
            cr.all_gather(in_place[rank * count : (rank + 1) * count].copy_(x), group, out=in_place)
            assert torch.equal(in_place.cpu(), joined)
            for root in (1, 2):
                assert torch.equal(cr.broadcast(x.clone(), group, root).cpu(), xs[root])
                gathered = cr.gather(x, group, root)
                assert torch.equal(gathered.cpu(), joined) if rank == root else gathered is None
                share = cr.scatter(joined.to(device) if rank == root else None, group, root, out=torch.empty_like(x))
                assert torch.equal(share, x)
            for table in ([[count] * 4] * 4, [[(src * 3 + dst) % 4 * count for dst in range(4)] for src in range(4)]):
                xs = [rows(peer, sum(table[peer])) for peer in range(4)]
                x, wanted = xs[rank].to(device), reference.all_to_all(xs, table)[rank]
                assert torch.equal(cr.all_to_all(x, group, table[rank]).cpu(), wanted)
                assert torch.equal(cr.all_to_all(x, group, table[rank], out=x).cpu(), wanted)
            cr.barrier(group)


@every_layout
def test_moves(ranks, backend, layout):
    ranks(
        4, check_moves, layout, (8,) if backend.interpreted else (0, 8) if backend.name == "triton" else (0, 5, 200_001)
    )


def check_messages(world, layout, counts):
    with laid_out(world, layout) as group:
        rank, device = group.rank, group.device
        for count in counts:
            for step in (1, 2, 3):
                out = torch.zeros(count, 3, dtype=torch.int16, device=device)
                cr.sendrecv(rows(rank, count).to(device), out, group, (rank + step) % 4, (rank - step) % 4)
                assert torch.equal(out.cpu(), rows((rank - step) % 4, count))
        # Small messages wait for no receiver, stay in order across a collective, and may be overwritten at once.
        x = torch.zeros(4, device=device)
        for number in range(2):
            cr.send(x.fill_(10 * rank + number), group, 3 - rank)
        cr.barrier(group)
        for number in range(2):
            assert cr.recv(x, group, 3 - rank).tolist() == [10 * (3 - rank) + number] * 4


@every_layout
def test_send_and_receive(ranks, backend, layout):
    ranks(4, check_messages, layout, (8,) if backend.interpreted else (0, 8, 300_000))


def check_threads(world, layout):
    with laid_out(world, layout) as group, concurrent.futures.ThreadPoolExecutor(6) as threads:

        def message(src, dst, number):
            return torch.full((1 + number % 3 * 100_000,), 100.0 * number + 10 * src + dst, device=group.device)

        def send_all(dst):
            for number in range(12):
                cr.send(message(group.rank, dst, number), group, dst)

        def receive_all(src):
            for number in range(12):
                wanted = message(src, group.rank, number)
                assert torch.equal(cr.recv(torch.zeros_like(wanted), group, src), wanted)

        jobs = [threads.submit(job, peer) for job in (send_all, receive_all) for peer in {0, 1, 2, 3} - {group.rank}]
        for number in range(12):
            assert cr.all_gather(torch.tensor(number + group.rank, device=group.device), group).sum() == 4 * number + 6
        for job in jobs:
            job.result()


@on_backends(["net", "two-hosts"], gpu=["net"])
def test_a_thread_for_each_peer_and_direction_beside_a_collective(ranks, layout):
    ranks(4, check_threads, layout)


def check_leaving_after_a_send(world):
    with laid_out(world, "net") as group:
        x = torch.full((3,), float(group.rank))
        if group.rank == 0:
            cr.send(x, group, 1)
        elif group.rank == 1:
            time.sleep(0.2)
            assert cr.recv(x, group, 0).tolist() == [0, 0, 0]


@only_numba
def test_closing_delivers_what_was_sent(ranks):
    ranks(4, check_leaving_after_a_send)


def close_with_unwanted_messages(world):
    with pytest.raises(cr.PeerLostError, match=r"in send\(float32\[3\]"), laid_out(world, "net") as group:
        cr.send(torch.ones(3), group, 3 - group.rank)


@only_numba
def test_closing_reports_a_message_that_will_never_be_received(ranks):
    ranks(4, close_with_unwanted_messages)


def count_crossings(world, layout, dtype, calls):
    with laid_out(world, layout) as group:
        sent, x, tensors = count_sent_bytes(group), torch.ones(1 << 17, dtype=dtype), []
        for call in calls:
            call(x, group)
            tensors.append(sum(nbytes for nbytes in sent if nbytes > 1) / x.nbytes), sent.clear()
        return tensors


def crossings(ranks, *arguments):
    """For each call, the bytes that all ranks send, in tensors."""
    return [sum(each) for each in zip(*ranks(4, count_crossings, *arguments), strict=True)]


@only_numba
def test_data_crosses_the_network_once(ranks):
    calls = cr.all_reduce, cr.all_gather, cr.reduce_scatter, lambda *both: cr.broadcast(*both, 0)
    assert crossings(ranks, "two-hosts", torch.float32, calls) == [2, 4, 1, 1]


@only_numba
def test_only_partial_sums_cross_wider_than_the_tensor(ranks):
    calls = cr.reduce_scatter, lambda *both: cr.reduce_scatter(*both, "max")
    assert crossings(ranks, "two-hosts", torch.bfloat16, calls) == [2, 1]
    assert crossings(ranks, "uneven-hosts", torch.bfloat16, calls) == [3 / 4 + 2 / 4, 1]


def check_tape(world):
    with laid_out(world, "two-hosts") as group:
        x, out, recorded = torch.ones(100), torch.empty(100), tape.Tape()
        with recorded.record():
            cr.all_reduce(x, group, out=out)
        x.fill_(group.rank)
        recorded.replay()
        assert out.tolist() == [6] * 100


@only_numba
def test_a_tape_replays_a_call_across_hosts(ranks):
    ranks(4, check_tape)


def check_capture(world):
    with laid_out(world, "net") as group:
        x, a = torch.ones(8, device=group.device), torch.ones(2048, 8, device=group.device)
        cr.matmul_all_reduce(a, a.T, group)  # in chunks
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            x += 1
            for call in (
                lambda: cr.all_reduce(x, group),
                lambda: cr.send(x, group, 3 - group.rank),
                lambda: cr.matmul_all_reduce(a, a.T, group),
            ):
                with pytest.raises(ValueError, match="crosses the network .* can't be captured"):
                    call()
        assert cr.all_gather(x, group).tolist() == [1] * 32


@pytest.mark.gpu
@only_triton
def test_capture_is_refused_and_the_group_lives(ranks):
    ranks(4, check_capture)
