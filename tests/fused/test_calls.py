"""The fused operations as calls of a group: refused, mismatched, replayed, compiled, and across hosts."""

import random
import time
from unittest import mock

import pytest
import torch
from support.backends import only_numba, only_triton
from support.fused import BF16, F16, F32, assert_equal, check_gathering, check_norm, check_reductions, draw, operands
from support.layouts import laid_out
from support.ranks import fresh_group

import crossrank as cr
from crossrank import fused
from crossrank.fused import reference, separate
from crossrank.toolchain.cpu.tape import Tape


def make_bad_calls(group):
    a, b, weight = draw(group, BF16, [(4, 8), (8, 6), (8,)])
    if group.rank == 0:
        for error, complaint, call in [
            (TypeError, "a must be a torch.Tensor", lambda: fused.matmul_all_reduce([1], b, group)),
            (TypeError, "Group", lambda: fused.matmul_all_reduce(a, b, None)),
            (TypeError, "not torch.float64", lambda: fused.all_gather_matmul(a.double(), b.double(), group)),
            (TypeError, "b must be torch.bfloat16", lambda: fused.matmul_reduce_scatter(a, b.half(), group)),
            (TypeError, "partials", lambda: fused.matmul_all_reduce(a, b, group, partials=F16)),
            (ValueError, r"\[4, 8\] and \[6, 8\]", lambda: fused.matmul_all_reduce(a, b.T, group)),
            (ValueError, r"\[m, k\]", lambda: fused.all_gather_matmul(a[0], b, group)),
            (ValueError, "is on meta", lambda: fused.matmul_all_reduce(a, b.to("meta"), group)),
            (ValueError, "algorithm", lambda: fused.matmul_all_reduce(a, b, group, algorithm="ring")),
            (ValueError, r"shape \[8, 6\]", lambda: fused.all_gather_matmul(a, b, group, out=a)),
            (ValueError, "contiguous", lambda: fused.matmul_all_reduce(a, b, group, out=a[:, :6])),
            (ValueError, "apart", lambda: fused.matmul_all_reduce(a, b, group, out=b[4:])),
            (ValueError, r"\[3, 8\]", lambda: fused.all_reduce_rms_norm(a, a[1:], weight, 1e-5, group)),
            (ValueError, r"and \[7\]", lambda: fused.all_reduce_rms_norm(a, a, weight[1:], 1e-5, group)),
            (TypeError, "residual", lambda: fused.all_reduce_rms_norm(a, a.float(), weight, 1e-5, group)),
            (TypeError, "float", lambda: fused.all_reduce_rms_norm(a, a, weight, None, group)),
        ]:
            with pytest.raises(error, match=complaint):
                call()
    check_reductions(group, BF16, 8, 8, 8)


def test_a_refused_call_has_sent_nothing(ranks):
    ranks(2, make_bad_calls)


def reduce(group, m=8, n=8, dtype=BF16, name="matmul_all_reduce", **options):
    return getattr(fused, name)(*draw(group, dtype, [(m, 8), (8, n)]), group, **options)


def gather(group, k):
    return fused.all_gather_matmul(*draw(group, BF16, [(8, k), (k, 8)]), group, algorithm="fused")


def norm(group, *shape):
    return torch.cat(fused.all_reduce_rms_norm(*draw(group, BF16, [shape, shape, shape[-1:]]), 1e-5, group))


DISAGREEMENTS = {
    "m": lambda group: reduce(group, m=(8, 70)[group.rank]),
    "m, with equal steps": lambda group: reduce(group, m=70 + group.rank),
    "no rows": lambda group: reduce(group, m=8 * group.rank),
    "n": lambda group: reduce(group, n=8 + 8 * group.rank),
    "partials": lambda group: reduce(group, partials=(BF16, F32)[group.rank]),
    "dtype, separately": lambda group: reduce(group, dtype=(BF16, F16)[group.rank], algorithm="separate"),
    "operation": lambda group: reduce(group, name=("matmul_all_reduce", "matmul_reduce_scatter")[group.rank]),
    "gathered k": lambda group: gather(group, 8 + 8 * group.rank),
    "norm's shape": lambda group: norm(group, *((2, 32), (4, 16))[group.rank]),
}


def disagree(world, call):
    with fresh_group(world) as group, pytest.raises(cr.MismatchError) as caught:
        result = call(group)
        assert result.isnan().all()  # where the call is asynchronous
        group.synchronize()
    return caught.value.calls


@pytest.mark.parametrize("what", DISAGREEMENTS)
def test_ranks_that_disagree_get_a_mismatch(ranks, what):
    for calls in ranks(2, disagree, DISAGREEMENTS[what]):
        assert calls[0] != calls[1] and all("matmul" in text or "rms_norm" in text for text in calls.values())


def vary_the_calls(group, count):
    choices, delays = random.Random(0), random.Random(group.rank)
    for seed in range(count):
        time.sleep(delays.choice([0, 0, 0.002]))
        m = choices.choice([8, 70])
        choices.choice([
            lambda m, seed: check_reductions(group, BF16, m, 16, 24, None, "fused", seed=seed),
            lambda m, seed: check_gathering(group, BF16, m, 16, 24, "fused", seed=seed),
            lambda m, seed: check_norm(group, BF16, (2, 32), seed=seed),
            lambda m, seed: cr.all_reduce(torch.ones(m, device=group.device), group, algorithm="fullmesh"),
        ])(m, seed)  # fmt: skip


def test_calls_of_all_kinds_follow_each_other_while_ranks_lag(ranks, backend):
    ranks(2, vary_the_calls, 10 if backend.interpreted else 300)


def layer(group, a, b, weight, algorithm="fused"):
    """Each operation once. Exact inputs stay exact up to the norm."""
    total = fused.matmul_all_reduce(a, b, group, algorithm=algorithm)
    share = fused.matmul_reduce_scatter(a, b, group, algorithm=algorithm)
    joined = fused.all_gather_matmul(a[:, :16], b[:16], group, algorithm=algorithm)
    return total, share, joined, *fused.all_reduce_rms_norm(total, total, weight, 1e-5, group, algorithm=algorithm)


def check_layer(group, results, a, b, weight):
    total = reference.matmul_all_reduce(a, b)
    joined = reference.all_gather_matmul([left[:, :16] for left in a], b[group.rank][:16])
    normed, residual = reference.all_reduce_rms_norm([total] * group.size, total, weight, 1e-5)
    assert_equal([*results[:3], results[4]], [total, total.tensor_split(group.size)[group.rank], joined, residual])
    torch.testing.assert_close(results[3], normed)


def replay(group, m, algorithm):
    (weight,), (a, b) = draw(group, BF16, [(24,)]), operands(group, BF16, m, 16, 24)
    mine = a[group.rank], b[group.rank], weight
    layer(group, *mine, algorithm)
    graph = torch.cuda.CUDAGraph() if weight.is_cuda else Tape()
    with torch.cuda.graph(graph) if weight.is_cuda else graph.record():
        results = layer(group, *mine, algorithm)
    for seed in range(3):
        a, b = operands(group, BF16, m, 16, 24, seed, exact=True)
        mine[0].copy_(a[group.rank]), mine[1].copy_(b[group.rank])
        graph.replay()
        for _ in range(seed):  # an odd number of calls swaps the halves
            cr.barrier(group)
        check_layer(group, results, a, b, weight)


@pytest.mark.parametrize(
    ("size", "m", "algorithm"),
    [(1, 8, "fused"), (2, 8, "fused"), (2, 70, "separate"), (3, 70, "fused"), (4, 8, "fused"), (8, 70, "fused")],
)
def test_a_graph_or_a_tape_replays_with_new_inputs(ranks, backend, size, m, algorithm):
    if backend.interpreted:
        pytest.skip("the interpreter has no graphs")
    ranks(size, replay, m, algorithm)


def compile_a_layer(group):
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for m in 8, 7:  # the second size is traced as a symbol
        (weight,), (a, b) = draw(group, BF16, [(24,)]), operands(group, BF16, m, 16, 24, exact=True)
        check_layer(group, compiled(group, a[group.rank], b[group.rank], weight), a, b, weight)


def test_compiles_without_a_graph_break(ranks, backend):
    if backend.interpreted:
        pytest.skip("tracing is the same as on Numba")
    ranks(2, compile_a_layer)


def across(world, layout):
    with laid_out(world, layout) as group, mock.patch.multiple(separate, _CHUNK_BYTES=1, _LEAST_CHUNK_ROWS=12):
        for m, partials in (1, None), (29, None), (32, BF16):
            check_reductions(group, BF16, m, 16, 24, partials)
        check_gathering(group, BF16, 7, 16, 24)
        check_norm(group, BF16, (2, 32))


@pytest.mark.parametrize("layout", ["shm", "net", "two-hosts"])
def test_other_transports_and_chunks_over_the_network(ranks, backend, layout):
    if backend.interpreted:
        pytest.skip("the chunks' host code is the same as on Numba")
    ranks(4, across, layout)


def disagree_across_hosts(world):
    with laid_out(world, "two-hosts") as group, pytest.raises(cr.MismatchError, match=r"matmul_all_reduce.*\[9, k\]"):
        reduce(group, m=8 + group.rank // 3)


@only_numba
def test_a_mismatch_across_hosts_names_the_fused_call(ranks):
    ranks(4, disagree_across_hosts)


def leave_between_launches(world, call):
    with fresh_group(world) as group:
        link = group.internals.island.link
        stop = mock.patch.object(link, "run", side_effect=[None, KeyboardInterrupt])
        with stop, pytest.raises((KeyboardInterrupt, cr.Error)):  # the error is the peer's, if that came first
            call(group)
        with pytest.raises(cr.Error, match="interrupted"):
            cr.barrier(group)


@only_triton
@pytest.mark.parametrize(
    "call",
    [
        lambda group: gather(group, 8),
        lambda group: cr.all_reduce(torch.ones(1 << 22, device=group.device), group, algorithm="packet"),
    ],
    ids=["ring", "packets"],
)
def test_ctrl_c_between_the_launches_of_a_call_closes_the_group(ranks, call):
    ranks(2, leave_between_launches, call)
