"""Running under `ulimit -v`."""

import contextlib
import ctypes
import json
import mmap
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import disposable
from support.backends import CPU
from support.checkpoints import tiny_model
from support.machine import GIB, addresses_left, mapped_bytes
from support.ranks import fresh_group

import crossrank as cr
from crossrank.engine import memory
from crossrank.runtime.memory import address_space, host_memory
from crossrank.runtime.memory.heap import Heap

MIB = 1 << 20


def on_ranks(size, function, *args):
    results, errors = disposable.attempt(CPU, size, function, *args)
    assert not errors
    return [results[rank] for rank in range(size)]


def under_16_gib(*words):
    command = "sh", "-c", f'ulimit -v {16 << 20} && exec "$@"', "sh", sys.executable, *map(str, words)
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_generate_runs_on_2_ranks_under_16_gib():
    model = tiny_model("granitemoe")
    options = "--device", "cpu", "--ranks", 2, "--prompt-ids", "5,17,2", "--max-new-tokens", 4, "--json"
    result = json.loads(under_16_gib("-m", "crossrank", "generate", model.folder, *options))
    assert [output["token_ids"] for output in result["outputs"]] == [model.greedy([5, 17, 2], 4)]


def mapped_in_heap(heap, size):
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = ([int(bound, 16) for bound in line.split()[0].split("-")] for line in lines)
    return sum(end - start for start, end in ranges if heap.base <= start < heap.base + size * heap.stride)


def use_many_groups(group, limited):
    cr.all_reduce(group.empty(1 << 16).fill_(1), group, algorithm="rsag_zero_copy")
    with addresses_left(4 * GIB) if group.rank in limited else contextlib.nullcontext():
        groups = [group.split(0) for _ in range(8)]
        shared = [each.empty(1 << 16).fill_(number) for number, each in enumerate(groups)]
        for each, tensor in zip(groups, shared, strict=True):
            cr.all_reduce(tensor, each, algorithm="rsag_zero_copy")
        taken = max(mapped_in_heap(each.internals.island.heap, each.size) for each in groups)
        groups[0].empty(512 * MIB, torch.uint8)[-1] = 1
        for each in groups:
            each.close()
        return [tensor.unique().tolist() for tensor in shared], taken


@pytest.mark.parametrize("limited", [[0, 1, 2], [1]], ids=["all ranks", "one rank"])
def test_groups_take_only_the_addresses_that_they_use(limited):
    for rank, (sums, taken) in enumerate(on_ranks(3, use_many_groups, limited)):
        assert sums == [[3 * number] for number in range(8)]
        assert rank not in limited or MIB < taken < 32 * MIB


def refusal(group, call, left):
    """Rank 1 has `left` bytes for the call. The group is used afterwards."""
    with addresses_left(8 * GIB), fresh_group(group) as group:
        with addresses_left(left) if group.rank == 1 else contextlib.nullcontext():
            with pytest.raises(MemoryError) as caught:
                call(group)
        assert cr.all_reduce(group.empty(4).fill_(1), group).tolist() == [2] * 4
        return str(caught.value)


@pytest.mark.parametrize(
    ("call", "left"),
    [
        (lambda group: group.empty(GIB, torch.uint8), GIB + 512 * MIB),
        (lambda group: fresh_group(group), 16 * MIB),
        (lambda group: memory.check_fits("its weights", 2 * GIB, memory.find_room(group)), GIB),
    ],
    ids=["a tensor", "a group", "weights"],
)
def test_all_ranks_learn_that_one_has_no_room(call, left):
    first, second = on_ranks(2, refusal, call, left)
    assert first == second and "`ulimit -v`" in first


class WholeRanges(host_memory.HostMemory):
    """As a GPU's driver, whose reservations count against the limit."""

    def reserve(self, nbytes):
        return address_space._map(0, nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def refused_reservation(group):
    before = mapped_bytes()
    with addresses_left(GIB) if group.rank == 1 else contextlib.nullcontext():
        with pytest.raises(MemoryError) as caught:
            Heap(WholeRanges(2), group.internals.control, [0, 1], "init()")
    assert mapped_bytes() - before < 256 * MIB
    return str(caught.value)


def test_a_reservation_that_fails_on_one_rank_is_undone_on_all():
    first, second = on_ranks(2, refused_reservation)
    assert first == second and "on rank 1" in first and first.count("`ulimit -v`") == 1


def place_over_a_stranger(group):
    with addresses_left(GIB):
        start = address_space.reserve(64 * GIB)
        first, second = (host_memory.create_file(MIB) for _ in range(2))
        address_space.place(first, start, MIB)
        word = ctypes.c_int.from_address(start)
        word.value = 7
        with pytest.raises(FileExistsError):
            address_space.place(second, start, MIB)
        assert word.value == 7
        address_space.vacate(start, MIB)
        other = address_space.reserve(64 * GIB)
        assert abs(other - start) >= 64 * GIB
        address_space.release(start, 64 * GIB), address_space.release(other, 64 * GIB)
        return address_space._claims


def test_claims_dont_overlap_and_replace_no_mapping():
    assert on_ranks(1, place_over_a_stranger) == [{}]


@pytest.mark.slow
def test_threads_dont_fill_the_address_space_with_malloc_arenas():
    program = """if True:
        import ctypes, os, threading
        from crossrank.runtime.resources import limits
        os.cpu_count = lambda: 64
        ctypes.CDLL(None).mallopt(-7, 512)  # M_ARENA_TEST: as many arenas as a host of 64 CPUs has
        limits.bound_malloc_arenas()
        threading.stack_size(1 << 18)
        free, all_there = limits.free_addresses(), threading.Barrier(65)
        for _ in range(64):
            threading.Thread(target=lambda: (bytearray(4096), all_there.wait())).start()
        print(free - limits.free_addresses())
        all_there.wait()
    """
    assert int(under_16_gib("-c", program)) < 1.25 * GIB
