"""Placements: a user's table, and the search for a balanced one."""

import collections
import random

import numpy as np
import pytest
import torch

from crossrank.ep import Placement, buffer_bytes, moves


def zipf(count, seed=0):
    return random.Random(seed).sample([1 / n for n in range(1, count + 1)], count)


def test_a_table_is_kept_as_given():
    placement = Placement(table := [[2, 0], [], [1, 2, 2]])
    assert (placement.num_experts, placement.num_ranks, placement.num_redundant) == (3, 3, 2)
    placement.experts(0).clear()
    assert placement.table == [placement.experts(rank) for rank in range(3)] == table
    assert placement.imbalance([1, 1, 3]) == pytest.approx(3 / (5 / 3)) and placement.imbalance([0] * 3) == 1
    assert len({Placement(each) for each in ([[0], [1]], torch.tensor([[0], [1]]), np.array([[0], [1]]))}) == 1
    assert repr(Placement([[0], [1]])) != repr(Placement([[1], [0]]))
    sizes = {"num_experts": 3, "hidden": 512, "top_k": 2, "max_tokens": 8}
    assert buffer_bytes(3, **sizes, placement=placement) > buffer_bytes(3, **sizes)


def test_contiguous_runs_overlap_by_the_redundant_experts():
    assert Placement.contiguous(5, 3).table == [[0, 1], [2, 3], [4]]
    assert Placement.contiguous(5, 3, 3).table == [[0, 1, 2], [2, 3, 4], [3, 4]]
    assert Placement.contiguous(1, 3, 1).table == [[0], [0], []]


REFUSED = [
    (lambda: Placement([0, 1]), TypeError, "list of lists of integers"),
    (lambda: Placement([[0.0]]), TypeError, "list of lists of integers"),
    (lambda: Placement([]), ValueError, "1 to 64 ranks"),
    (lambda: Placement([[], []]), ValueError, "no expert"),
    (lambda: Placement([[0], [-1]]), ValueError, r"table\[1\] holds -1"),
    (lambda: Placement([[0], [10**15]]), ValueError, "no rank holds expert 1"),
    (lambda: Placement([[0]]).experts(-1), ValueError, "from 0 to 0"),
    (lambda: Placement([[0]]).imbalance([1, 2]), ValueError, "each of the 1 experts"),
    (lambda: Placement.balanced([], 2), ValueError, "empty"),
    (lambda: Placement.balanced(torch.ones(2, 2), 2), TypeError, "one number for each expert"),
    (lambda: Placement.balanced({0: 5, 1: 1}, 2), TypeError, "one number for each expert"),
    (lambda: Placement.balanced([1, float("nan")], 2), ValueError, r"load\[1\] is nan"),
    (lambda: Placement.balanced([1, -1], 2), ValueError, r"load\[1\] is -1"),
    (lambda: Placement.balanced([1, 1], 0), ValueError, "num_ranks"),
    (lambda: Placement.balanced([1, 1], 2, 3), ValueError, "with 2 every rank holds every expert"),
    (lambda: Placement.balanced([1, 1], 2, previous=Placement([[0, 1]])), ValueError, "2 ranks, not 2 on 1"),
    (lambda: Placement.balanced([1], 2, previous=Placement([[0], [0]])), ValueError, "1 redundant experts, not 0"),
    (lambda: Placement.balanced([1, 1], 2, hosts=[[0], [0]]), ValueError, "share out the ranks"),
    (lambda: Placement.balanced([1, 1], 2, group_size=2), ValueError, "goes with hosts"),
    (lambda: Placement.balanced([1] * 3, 2, hosts=[[0], [1]], group_size=2), ValueError, "must divide"),
    (lambda: Placement.balanced([1] * 6, 2, hosts=[[0], [1]], group_size=2), ValueError, "shared out whole"),
]


@pytest.mark.parametrize(("call", "kind", "match"), REFUSED)
def test_bad_arguments_are_named(call, kind, match):
    with pytest.raises(kind, match=match):
        call()


def test_any_sizes_give_a_placement_that_fits_the_same_buffers():
    rng = random.Random(0)
    for _ in range(200):
        count, size = rng.randint(1, 20), rng.randint(1, 9)
        spare, load = rng.randint(0, count * (size - 1)), rng.choices([0, 1, 5, 10**18], k=count)
        start = Placement.contiguous(count, size, spare)
        assert start.num_experts == count
        for previous in None, start:
            placement = Placement.balanced(load, size, spare, previous=previous)
            assert placement.num_experts == count and list(map(len, placement.table)) == list(map(len, start.table))
            assert placement == Placement.balanced(torch.tensor(load), size, spare, previous=previous)


@pytest.mark.parametrize("seed", range(5))
def test_the_busiest_experts_get_replicas_on_different_ranks(seed):
    placement = Placement.balanced(load := zipf(64, seed), 8, 8)
    replicas = collections.Counter(sum(placement.table, []))
    assert placement.imbalance(load) < 1.01 and Placement.contiguous(64, 8).imbalance(load) > 1.5
    assert replicas.most_common(1)[0][0] == load.index(1) and all(len(set(row)) == 9 for row in placement.table)


def test_a_small_change_of_load_moves_few_experts():
    old, rng = Placement.balanced(load := zipf(64), 8, 8), random.Random(1)
    assert Placement.balanced(load, 8, 8, previous=old) == old
    load = [each * rng.uniform(0.8, 1.2) for each in load]
    near, fresh = (Placement.balanced(load, 8, 8, previous=previous) for previous in (old, None))
    hosts = [list(range(8))]
    assert near.imbalance(load) < 1.01 and 2 * len(moves.plan(old, near, hosts)) < len(moves.plan(old, fresh, hosts))


@pytest.mark.parametrize("hosts", [[[0, 2, 4, 6], [1, 3, 5, 7]], [[0, 1], [2, 3, 4, 5, 6, 7]]])
def test_a_group_and_its_replicas_stay_on_one_host(hosts):
    load = [each**0.5 for each in zipf(64)]
    for previous in None, Placement.contiguous(64, 8, 8):
        placement = Placement.balanced(load, 8, 8, hosts=hosts, group_size=4, previous=previous)
        first, second = ({expert // 4 for rank in ranks for expert in placement.experts(rank)} for ranks in hosts)
        assert not first & second and placement.imbalance(load) < 1.05


def test_an_expert_comes_from_the_nearest_holder():
    old, new = Placement([[0, 1], [2, 3], [0, 4], [5, 6]]), Placement([[1, 5], [2, 3], [6, 4], [0, 6]])
    expected = [(0, 0, 1, 0), (2, 3, 0, 0), (3, 0, 0, 1), (3, 2, 1, 0)]
    assert moves.plan(old, new, [[0, 1], [2, 3]]) == expected
