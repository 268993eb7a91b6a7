"""Long and changing sequences of calls, on tensors of any layout."""

import random
import time

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.backends import only_numba, only_triton
from support.collectives import ALGORITHMS, assert_equal, inputs
from support.ranks import fresh_group

import crossrank as cr
from crossrank.collectives import reference
from crossrank.toolchain.cpu import tape

NAMES = "all_reduce reduce reduce_scatter all_gather gather scatter broadcast all_to_all sendrecv".split()
LAYOUTS = "dense", "shifted", "spaced", "transposed", "shared"
SIZE = 3
FILLER = 77


class Placed:
    """A copy of `values` in some layout, inside a larger tensor that must otherwise stay as it is."""

    def __init__(self, values, layout, device, shared):
        count, step = values.numel(), 2 if layout == "spaced" else 1
        self._whole = (shared if layout == "shared" else values.new_empty(2 * count + 32, device=device)).fill_(FILLER)
        flat = self._whole[17 if layout == "shifted" else 16 :: step][:count]
        self.tensor = (
            flat.view(values.shape[::-1]).permute(2, 1, 0) if layout == "transposed" else flat.view(values.shape)
        )
        self.tensor.copy_(values)

    def check(self, expected):
        assert_equal(self.tensor, expected)
        self.tensor.fill_(FILLER)
        assert (self._whole == FILLER).all()


def expected_results(name, xs, rank, root, op):
    """What this rank's input and output hold afterwards. No output means that the call has none here."""
    rows = len(xs[0]) // len(xs)
    return {
        "all_reduce": lambda: (xs[rank], reference.all_reduce(xs, op)),
        "reduce": lambda: (reference.all_reduce(xs, op) if rank == root else xs[rank], None),
        "reduce_scatter": lambda: (xs[rank], reference.reduce_scatter(xs, op)[rank]),
        "all_gather": lambda: (xs[rank], reference.all_gather(xs)),
        "gather": lambda: (xs[rank], reference.all_gather(xs) if rank == root else None),
        "scatter": lambda: (xs[rank], reference.scatter(xs[root], len(xs))[rank]),
        "broadcast": lambda: (xs[root], None),
        "all_to_all": lambda: (xs[rank], reference.all_to_all(xs, [[rows] * len(xs)] * len(xs))[rank]),
        "sendrecv": lambda: (xs[rank], xs[rank - 1]),
    }[name]()


def call(name, x, out, group, root, op, algorithm=None):
    following, previous = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return {
        "all_reduce": lambda: cr.all_reduce(x, group, op, out=out, algorithm=algorithm),
        "reduce": lambda: cr.reduce(x, group, root, op),
        "reduce_scatter": lambda: cr.reduce_scatter(x, group, op, out=out),
        "all_gather": lambda: cr.all_gather(x, group, out=out),
        "gather": lambda: cr.gather(x, group, root, out=out),
        "scatter": lambda: cr.scatter(x, group, root, out=out),
        "broadcast": lambda: cr.broadcast(x, group, root),
        "all_to_all": lambda: cr.all_to_all(x, group, out=out),
        "sendrecv": lambda: cr.sendrecv(x, out, group, following, previous),
    }[name]()


def make_calls(group, calls):
    """Each call is made once for each choice of layouts, so that a repeat meets tensors unlike the last ones."""
    most = max(2 * SIZE**2 * torch.Size(shape).numel() + 32 for _, shape, *_ in calls)
    rooms = [group.empty(most, torch.int64) for _ in range(2)]
    for seed, (name, (rows, *rest), dtype, root, op, algorithm, choices) in enumerate(calls):
        xs = inputs(group, (SIZE * rows, *rest), dtype, seed)
        x_after, result = expected_results(name, xs, group.rank, root, op)
        for layouts in choices:
            x, out = (
                Placed(values, layout, group.device, room.view(dtype)[:most])
                for values, layout, room in zip(
                    (xs[group.rank], torch.zeros_like(xs[0] if result is None else result)),
                    layouts[group.rank],
                    rooms,
                    strict=True,
                )
            )
            call(name, x.tensor, None if result is None else out.tensor, group, root, op, algorithm)
            x.check(x_after)
            out.check(torch.zeros_like(xs[0]) if result is None else result)


def test_any_shapes_strides_and_order_of_calls(ranks, backend):
    on_numba = backend.name == "numba"
    layouts = st.tuples(*[st.tuples(*[st.sampled_from(LAYOUTS)] * 2)] * SIZE)
    longest = st.sampled_from([1, 3, 16, 127] + ([] if backend.interpreted else [1024, 4099]))
    one_call = st.tuples(
        st.sampled_from(NAMES),
        st.tuples(st.integers(0, 4), longest, st.integers(1, 4)),
        st.sampled_from([torch.float32, torch.bfloat16, torch.int8, torch.int64] if on_numba else [torch.float32]),
        st.integers(0, SIZE - 1),
        st.sampled_from(["sum", "max", "avg"] if on_numba else ["sum"]),
        st.sampled_from([None, *ALGORITHMS]),
        st.lists(layouts, min_size=1, max_size=3),
    )
    examples = 4 if backend.interpreted else 60

    @settings(max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(one_call, min_size=2, max_size=3 if backend.interpreted else 8))
    def check(calls):
        ranks(SIZE, make_calls, calls)

    check()


def change_with_every_call(group, num_calls, longest):
    """Nothing waits for the device until the end, so ranks run as far ahead as the protocol lets them."""
    agreed, own = random.Random(0), random.Random(group.rank)
    xs = inputs(group, (2 * longest,))
    source, total, theirs = (x.to(group.device) for x in (xs[group.rank], reference.all_reduce(xs), xs[0]))
    shared, wrong = group.empty(longest, torch.float32), torch.zeros((), dtype=torch.int64, device=group.device)
    for _ in range(num_calls):
        length, start = int(longest ** agreed.random() ** 3) // 4 * 4, agreed.randrange(longest)
        part, how = slice(start, start + length), agreed.choice([*ALGORITHMS, None, "broadcast"])
        x = shared[:length].copy_(source[part]) if agreed.random() < 0.3 else source[part].clone()
        if group.rank == 1 and own.random() < 0.01:
            time.sleep(own.random() * 0.004)
        if how == "broadcast":
            wrong += (cr.broadcast(x, group, 0) != theirs[part]).sum()
        else:
            wrong += (cr.all_reduce(x, group, algorithm=how) != total[part]).sum()
    return int(wrong)


def test_sizes_and_algorithms_that_change_with_every_call(ranks, backend):
    num_calls, longest = (20, 3000) if backend.interpreted else (10_000, 100_000)
    assert ranks(SIZE, change_with_every_call, num_calls, longest) == [0] * SIZE


def wrap_counters(group, longest):
    """The second large messages take the 32-bit numbers of the first, whose packets must have been wiped meanwhile."""

    def reduce(length, algorithms, seed):
        for number, algorithm in enumerate(algorithms):
            xs = inputs(group, (length,), seed=seed + number)
            time.sleep(0.002 * group.rank)
            result = cr.all_reduce(xs[group.rank].to(group.device, copy=True), group, algorithm=algorithm)
            assert_equal(result, reference.all_reduce(xs))

    def skip_to(count):
        group.internals.agree("before skipping")
        group.internals.island.link.skip_to(count)
        group.internals.agree("after skipping")

    with fresh_group(group) as group:
        skip_to(1000)
        reduce(longest, ["allpair_packet", "allpair_packet"], seed=0)
        for wrap in 2**31, 2**32:
            skip_to(wrap - 6)
            reduce(4, ["allpair_packet"] * 4 + ["packet", "fullmesh", "allpair_packet", "packet"], seed=wrap)
        skip_to(2**32 + 1000)
        reduce(longest, ["allpair_packet", "allpair_packet", "packet", "fullmesh"], seed=2)


def test_counters_pass_two_to_the_31_and_32(ranks, backend):
    ranks(2, wrap_counters, 512 if backend.interpreted else 8192)


def alternate_streams(group):
    streams, xs = [torch.cuda.Stream(), torch.cuda.Stream()], inputs(group, (1 << 20,))
    lengths = [1 << 20, 256, 64 << 10, 4] * 25
    results = [xs[group.rank][:length].to(group.device) for length in lengths]
    torch.cuda.synchronize()
    for number, x in enumerate(results):
        with torch.cuda.stream(streams[number % 2]):
            if number % 7 == group.rank:
                torch.cuda._sleep(1_000_000)
            cr.all_reduce(x, group)
    torch.cuda.synchronize()
    total = reference.all_reduce(xs).to(group.device)
    assert all(torch.equal(x, total[: len(x)]) for x in results)


@pytest.mark.gpu
@only_triton
def test_calls_on_two_streams_in_turn(ranks):
    ranks(SIZE, alternate_streams)


def replay_between_eager_calls(group):
    """A CUDA graph, or its counterpart on the CPU, a tape."""

    def record(length):
        x = torch.zeros(group.size * length, device=group.device)
        summed, gathered, passed = torch.empty_like(x), torch.empty_like(x), torch.empty_like(x)

        def step():
            cr.all_reduce(x, group, out=summed)
            cr.all_reduce(summed, group)
            cr.all_gather(x[:length], group, out=gathered)
            call("sendrecv", x, passed, group, 0, "sum")

        for _ in range(3):  # from the second time on, these are repeats
            step()
        graph = torch.cuda.CUDAGraph() if x.is_cuda else tape.Tape()
        with torch.cuda.graph(graph) if x.is_cuda else graph.record():
            step()
        return graph, x, (summed, gathered, passed)

    graphs, agreed = {length: record(length) for length in (4, 16384, 200_000)}, random.Random(0)
    for seed in range(20):
        length = agreed.choice(list(graphs))
        (graph, x, results), xs = graphs[length], inputs(group, (group.size * length,), seed=seed)
        x.copy_(xs[group.rank])
        graph.replay()
        total = reference.all_reduce(xs)
        for _ in range(agreed.randrange(3)):
            assert_equal(cr.all_reduce(x.clone(), group), total)
        expected = reference.all_reduce([total] * group.size), torch.cat([x[:length] for x in xs]), xs[group.rank - 1]
        for result, wanted in zip(results, expected, strict=True):
            assert_equal(result, wanted)


def test_graphs_replayed_between_eager_calls_and_each_other(ranks, backend):
    if backend.interpreted:
        pytest.skip("the interpreter has no graphs")
    ranks(SIZE, replay_between_eager_calls)


def compile_every_collective(group, compiler):
    def program(x):
        results = []
        for name in NAMES:
            mine = x * 2
            out = {"scatter": x.new_empty(len(x) // SIZE, 4), "sendrecv": torch.empty_like(x)}.get(name)
            results.append(call(name, mine, out, group, 1, "sum"))
        cr.barrier(group)
        counts = [len(x) // SIZE] * SIZE
        results.append(cr.all_to_all(x, group, counts, counts) + 1)
        if group.rank == 0:
            cr.send(x, group, 2)
        elif group.rank == 2:
            results.append(cr.recv(torch.empty_like(x), group, 0))
        return [result for result in results if result is not None]

    compiled = torch.compile(program, fullgraph=True, backend=compiler)
    for seed in range(2):
        x = inputs(group, (2 * SIZE, 4), seed=seed)[group.rank].to(group.device)
        for result, expected in zip(compiled(x), program(x), strict=True):
            assert_equal(result, expected)


@only_numba
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_every_collective_under_torch_compile(ranks, compiler):
    ranks(SIZE, compile_every_collective, compiler)


@pytest.mark.gpu
@only_triton
def test_every_collective_under_torch_compile_on_the_gpu(ranks):
    ranks(SIZE, compile_every_collective, "aot_eager")
