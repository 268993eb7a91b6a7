import functools

import pytest
import torch
from support.backends import only_numba, only_triton, slow_if_interpreted
from support.collectives import ALGORITHMS, Guarded, assert_equal, inputs
from support.numbers import RULES, assert_same_bits, awkward

import crossrank as cr
from crossrank.collectives import reference

SUMS = [rule for rule in RULES if rule.op == "sum"]
OTHER_OPS = [rule for rule in RULES if rule.op != "sum" and rule.src.name in ("bfloat16", "int64")]


def follow_rules(group, cases, count):
    for seed, (rule, algorithm) in enumerate(cases):
        xs = [awkward(rule.src, count, 100 * seed + rank) for rank in range(group.size)]
        options = {"accum": rule.accum.dtype, "format": rule.src.name if rule.src.is_fp8 else None}
        result = cr.all_reduce(
            xs[group.rank].to(group.device, copy=True), group, rule.op, algorithm=algorithm, **options
        )
        assert_same_bits(result, reference.all_reduce(xs, rule.op, **options), rule.src, f"{rule} by {algorithm}")


@pytest.mark.timeout(900)  # on a GPU, the first run compiles a kernel for each case
@pytest.mark.parametrize("size", [1, 2, 3, 4, 8])
def test_every_algorithm_type_and_accumulator_follows_the_rule(ranks, backend, size):
    if backend.name == "numba":
        cases = [(rule, algorithm) for rule in RULES for algorithm in (*ALGORITHMS, None)]
    else:
        cases = [(rule, algorithm) for rule in SUMS for algorithm in ALGORITHMS]
        cases += [(rule, ALGORITHMS[i % 4]) for i, rule in enumerate(OTHER_OPS) if size == 3]
    if backend.interpreted:  # too slow for the whole matrix
        cases = cases[size :: {1: 5, 2: 3, 3: 5, 4: 13, 8: 27}[size]]
    ranks(size, follow_rules, cases, 2064)


def keep_guards(group, lengths, dtype, algorithms):
    for algorithm in algorithms:
        for length in lengths:
            xs = inputs(group, (length,), dtype, length)
            expected, note = reference.all_reduce(xs), f"{length} by {algorithm}"
            x = Guarded(xs[group.rank], group.device, shift=group.rank % 2)
            out = Guarded(torch.zeros_like(expected), group.device)
            assert cr.all_reduce(x.tensor, group, out=out.tensor, algorithm=algorithm) is out.tensor
            out.check(expected, note)
            x.check(xs[group.rank], note)
            assert cr.all_reduce(x.tensor, group, algorithm=algorithm) is x.tensor
            x.check(expected, note)


@pytest.mark.parametrize(("size", "dtype"), [(3, torch.bfloat16), (5, torch.float32), (7, torch.int8)], ids=str)
@slow_if_interpreted
def test_odd_lengths_and_offsets(ranks, backend, size, dtype):
    if backend.interpreted and size > 3:
        ranks(size, keep_guards, [127], dtype, [ALGORITHMS[size // 2]])
    else:
        ranks(size, keep_guards, [0, 3, 127] if backend.interpreted else [0, 1, 3, 127, 70_001], dtype, ALGORITHMS)


@slow_if_interpreted
def test_messages_longer_than_the_scratch(ranks, backend):
    length = 280_004 if backend.interpreted else 10_556_587
    ranks(2, keep_guards, [length], torch.float32, ALGORITHMS)


def use_shared_tensors(group, length):
    xs = inputs(group, (length,))
    expected = reference.all_reduce(xs)
    shared, other = group.empty((length + 4,), torch.float32), group.empty(length, torch.float32)
    ordinary = torch.empty(length, device=group.device)
    mixed = [shared[:length], ordinary, shared[1 : length + 1]][group.rank]
    for x, out in [
        (shared[4:], None),
        (shared[group.rank % 2 * 4 :][:length], None),
        (shared[:length], other),
        (mixed, None),
        (ordinary, other),
        (other, ordinary),
    ]:
        x.copy_(xs[group.rank])
        assert_equal(cr.all_reduce(x, group, out=out, algorithm="rsag_zero_copy"), expected)


def test_zero_copy_whichever_ranks_have_shared_tensors(ranks, backend):
    ranks(3, use_shared_tensors, 20_000 if backend.interpreted else 6_000_000)


def reduce_views(group):
    wholes = inputs(group, (6, 10))
    for view in (lambda x: x[::2], lambda x: x[:, :2], lambda x: x[2, 3]):
        whole, expected = wholes[group.rank].to(group.device, copy=True), wholes[group.rank].clone()
        view(expected).copy_(reference.all_reduce([view(x) for x in wholes]))
        cr.all_reduce(view(whole), group)
        assert_equal(whole, expected)
    x = wholes[group.rank].to(group.device, copy=True)
    x = x.T.contiguous().T if group.rank == 1 else x
    assert_equal(cr.all_reduce(x, group), reference.all_reduce(wholes))
    flat = wholes[group.rank].flatten().to(group.device, copy=True)
    expected = reference.all_reduce([x.flatten()[:-1] for x in wholes])
    assert_equal(cr.all_reduce(flat[:-1], group, out=flat[1:]), expected)
    weight = torch.nn.Parameter(wholes[group.rank].to(group.device, copy=True))
    assert_equal(cr.all_reduce(weight.T, group).detach(), reference.all_reduce(wholes).T)


def test_views_are_reduced_by_their_logical_indices(ranks):
    ranks(3, reduce_views)


def place_a_row(group, num_rows):
    row = inputs(group, (1024,), torch.bfloat16, 1)[group.rank].to(group.device)
    batch = inputs(group, (num_rows, 1024), torch.bfloat16, 2)[group.rank].to(group.device)
    places = [0, num_rows // 3, num_rows - 1]
    batch[places] = row
    assert_equal(cr.all_reduce(batch, group)[places], cr.all_reduce(row, group).expand(3, -1))


@pytest.mark.parametrize("size", [3, 4])
def test_a_row_has_the_same_bits_alone_and_in_a_batch(ranks, backend, size):
    ranks(size, place_a_row, 70 if backend.interpreted else 3001)


def pass_two_to_the_31(group):
    length, period = 2**31 + 48, 251
    pattern = torch.arange(period, device=group.device).to(torch.uint8)
    x = (pattern + group.rank).repeat(length // period + 1)[:length]
    cr.all_reduce(x, group)
    rows = x[: length // period * period].view(-1, period)
    assert all((part == pattern * 2 + 1).all() for part in rows.split(1 << 20))
    assert torch.equal(x[rows.numel() :], (pattern * 2 + 1)[: length % period])
    cr.broadcast(x.fill_(group.rank + 5), group, 1)
    assert (x.min(), x.max()) == (6, 6)


@pytest.mark.slow
@only_numba
def test_past_two_to_the_31_elements(ranks):
    ranks(2, pass_two_to_the_31)


@pytest.mark.gpu
@only_triton
def test_past_two_to_the_31_elements_on_the_gpu(ranks):
    ranks(2, pass_two_to_the_31)


def ask_for_multicast(group):
    x = torch.ones(8, device=group.device)
    with pytest.raises(ValueError, match="NVSwitch"):
        cr.all_reduce(x, group, algorithm="nvls_packet")
    assert cr.all_reduce(x, group).tolist() == [2] * 8


@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="these GPUs may have multicast")
def test_nvls_is_refused_with_the_reason(ranks):
    ranks(2, ask_for_multicast)


def reduce_bits(group):
    for op, function in ("band", torch.bitwise_and), ("bor", torch.bitwise_or), ("bxor", torch.bitwise_xor):
        for dtype in torch.int8, torch.int64, torch.bool:
            xs = [x > 0 if dtype == torch.bool else x.to(dtype) for x in inputs(group, (67,), torch.int64)]
            result = cr.all_reduce(xs[group.rank].to(group.device, copy=True), group, op)
            assert_equal(result, functools.reduce(function, xs), op)
        with pytest.raises(TypeError, match="for integers"):
            cr.all_reduce(torch.ones(1, device=group.device), group, op)


def test_bitwise_operations(ranks):
    ranks(3, reduce_bits)
