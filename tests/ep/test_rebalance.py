"""Dispatch under a placement, its load, and moving the experts."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
from support.backends import on_real_devices, only_numba, only_triton, slow_if_interpreted
from support.layouts import hosts_of, laid_out, on_backends
from support.ranks import fresh_group
from support.routing import LAYOUTS, Case, build, is_interpreted, same_bits

import crossrank as cr
from crossrank.bench import placement as bench
from crossrank.ep import Placement, moves
from crossrank.ep.replicas import Directory, reference, tables
from crossrank.kernels import Weight
from crossrank.toolchain.cpu import tape

# Pairs with the same numbers of experts on each rank. The moves between them have cycles and replicas that come and go.
TABLES = {
    2: ([[6, 0, 3, 0, 5], [1, 2, 0, 4]], [[0, 6, 2, 4, 4], [5, 3, 1, 4]]),
    4: ([[3], [6, 0, 1, 5], [], [0, 2, 4, 3, 0]], [[0], [0, 6, 5, 2], [], [3, 1, 4, 5, 5]]),
}


def placements(group):
    return [Placement(table) for table in TABLES[group.size]]


def factors(experts, device="cpu"):
    """Each expert multiplies by a power of two of its own, so sums of small integers are exact in any order."""
    return (2.0 ** torch.tensor(list(experts))).to(device)


def exact_case(ep, seed, **options):
    case = Case(ep, seed, **options)
    case.x, case.weights = case.x.mul(4).round(), case.weights.mul(8).round()
    return case


def layer(ep, scales, x, ids, weights, **options):
    """Without waiting for the host. Rows that hold no token get any factor."""
    batch = ep.dispatch(x, ids, weights, **options)
    if batch.topk_ids is not None:
        each = torch.cat([scales, scales.new_zeros(1)])[batch.topk_ids.long()]
        return ep.combine(batch.tokens * (each * batch.topk_weights).sum(1, keepdim=True), batch)
    if batch.offsets is None:
        return ep.combine(batch.tokens * scales[:, None, None], batch)
    rows = torch.arange(len(batch.tokens), device=x.device)
    experts = (rows[:, None] >= batch.offsets[1:]).sum(1)
    return ep.combine(batch.tokens * torch.cat([scales, scales.new_zeros(1)])[experts, None], batch)


def check(case, result):
    total = (case.weights * (case.ids >= 0)).cpu() * factors(range(7))[case.ids.cpu().long()]
    assert torch.equal(result.cpu(), case.x.cpu() * total.sum(1, keepdim=True))


def load_of(cases):
    ids = torch.cat([ids.flatten().long() for case in cases for ids in case.all_ids])
    return ids[ids >= 0].bincount(minlength=7)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_replicas_are_chosen_as_the_reference_does(backend, dtype):
    placement, generator = Placement(TABLES[4][0]), torch.Generator().manual_seed(0)
    directory, load = Directory(placement, 2, torch.device(backend.device)), torch.zeros(7, dtype=torch.int64)
    for count in 0, 1, 701:
        ids = torch.randint(-3, 12, (count, 4), generator=generator, dtype=dtype)
        ids[5:6, 0], ids[6:7, 0] = torch.iinfo(dtype).max, torch.iinfo(dtype).min
        expected = torch.empty(count * 3, dtype=torch.int64)
        reference.choose_replicas(ids[:, :3].flatten(), *tables(placement), 2, load, expected)
        same_bits(directory.choose(ids.to(backend.device)[:, :3]), expected.view(count, 3))
        same_bits(directory.load, load)


def move_between_round_trips(group, layouts):
    for layout in layouts:
        first, second = placements(group)
        ep = build(group, layout, dtype=torch.float32, placement=first)
        scales, cases = factors(ep.local_experts, group.device), []
        for placement, routing in (first, "random"), (second, "skewed"):
            ep.rebalance(placement, [scales])
            assert ep.placement == placement and ep.local_experts == placement.experts(group.rank)
            cases.append(case := exact_case(ep, len(cases), routing=routing))
            check(case, layer(ep, scales, case.x, case.ids, case.weights, zero_copy=placement is second))
        same_bits(ep.gather_load(reset=True), load_of(cases))
        assert is_interpreted(group) or not ep.gather_load().any()


def test_every_layout_reaches_the_logical_experts(ranks, backend):
    ranks(2, move_between_round_trips, ["low-packed"] if backend.interpreted else list(LAYOUTS))


@on_backends(["p2p", "two-hosts", "three-hosts-interleaved", "net"], gpu=["two-hosts"], names="spread")
def test_uneven_ranks_within_and_across_hosts(ranks, spread):
    def on_rank(world):
        with laid_out(world, spread) as group:
            assert group.internals.topology.hosts == hosts_of(spread)
            move_between_round_trips(group, list(LAYOUTS))

    ranks(4, on_rank)


@on_real_devices
def test_one_senders_rows_are_shared_evenly(ranks):
    def on_rank(group):
        ep = build(group, "padded", max_tokens=20, placement=placements(group)[0])
        ids = torch.zeros(20 * group.rank, 1, dtype=torch.int32, device=group.device)
        x = torch.zeros(len(ids), ep.hidden, dtype=ep.dtype, device=group.device)
        return [ep.dispatch(x, ids).counts.tolist() for _ in range(3)]

    assert ranks(2, on_rank) == [[[0, 6, 0, 7, 0]] * 3, [[0, 0, 7, 0]] * 3]


@on_real_devices
def test_a_zipf_load_on_8_ranks_is_even_within_a_tenth(ranks):
    for top_k in 1, 8:
        fitted, others = (bench.zipf(16384, top_k, seed) for seed in range(2))
        ratios = {row.case: row.ours for row in ranks(8, bench.compare, 64, fitted, {"zipf": others})[0]}
        rows = (others.flatten() // 8).bincount().double()
        assert ratios["zipf, contiguous"] == pytest.approx(float(rows.max() / rows.mean()))
        assert ratios["zipf, balanced, 8 redundant"] <= 1.1 < ratios["zipf, contiguous"]


@on_real_devices
@pytest.mark.parametrize("layout", ["padded", "low-packed"])
def test_a_low_latency_layers_bits_do_not_depend_on_the_placement(ranks, layout):
    """In float32, where any other order of summation shows."""

    def on_rank(group):
        torch.manual_seed(0)
        shapes = (7, 264), (7, 144, 264), (7, 264, 72), (2, 40, 264)
        gate, w13, w2, x = (torch.randn(shape).to(group.device) for shape in shapes)
        sizes, x = {"hidden": 264, "max_tokens": 40, "dtype": torch.float32}, x[group.rank]
        plain, gate = build(group, layout, **sizes), gate / 32

        def without_a_placement(x):
            weights, ids = cr.kernels.route(x, gate, 3)
            batch, own = plain.dispatch(x, ids, weights), list(plain.local_experts)
            options = {"sizes": batch.counts, "offsets": batch.offsets, "invariant": True}
            inner = cr.kernels.grouped_matmul(batch.tokens, w13[own], swiglu=True, **options)
            return plain.combine(cr.kernels.grouped_matmul(inner, w2[own], **options), batch).cpu()

        expected = {count: without_a_placement(x[:count]) for count in (3, 40)}
        first, second = placements(group)
        ep = build(group, layout, **sizes, placement=first)
        moe = cr.ExpertParallelMoE(ep, gate, w13[ep.local_experts], w2[ep.local_experts])
        for placement in first, second:
            ep.rebalance(placement, [moe.w13, moe.w2])
            with torch.no_grad():
                for count, result in expected.items():
                    same_bits(moe(x[:count]), result)
        assert torch.equal(2 * plain.gather_load(), ep.gather_load())
        for call in (lambda: moe(x)), moe.state_dict, lambda: moe.load_state_dict({}):
            with pytest.raises(ValueError, match="placement="):
                call()

    ranks(2, on_rank)


@on_real_devices
def test_layers_share_buffers_but_not_placements_or_loads(ranks):
    def on_rank(group):
        first, second = placements(group)
        ep = build(group, "ranked", dtype=torch.float32, max_tokens=None, placement=first)
        other, cases = ep.with_placement(second), [exact_case(ep, seed) for seed in range(2)]
        for each, case in zip((ep, other), cases, strict=True):
            check(case, layer(each, factors(each.local_experts, group.device), case.x, case.ids, case.weights))
        for each, case in zip((ep, other), cases, strict=True):
            same_bits(each.gather_load(), load_of([case]))
        batch = cases[0].dispatch()
        again = ep.dispatch(-cases[0].x, like=batch)
        assert torch.equal(again.tokens, -batch.tokens)
        with pytest.raises(ValueError, match="another placement"):
            other.dispatch(cases[0].x, like=batch)

    ranks(2, on_rank)


@on_real_devices
def test_gradients_follow_the_replicas(ranks):
    def on_rank(group):
        for layout in "padded", "high-packed":
            ep = build(group, layout, dtype=torch.float32, placement=placements(group)[0])
            case = exact_case(ep, 0)
            x = case.x.clone().requires_grad_()
            layer(ep, factors(ep.local_experts, group.device), x, case.ids, case.weights).backward(case.x)
            check(case, x.grad)

    ranks(2, on_rank)


@on_real_devices
def test_weights_of_any_form_move_in_place_through_small_buffers(ranks):
    def on_rank(group):
        first, second = placements(group)
        ep, whole = build(group, "padded", placement=first), torch.randn(7, 20, 96, generator=torch.manual_seed(0))

        def weights(placement):
            own = whole[placement.experts(group.rank)].to(group.device)
            plain = own.bfloat16(), own.clone().mT, own.clone()[:, 3:, ::2], own[:, 0, 0].long(), own[:, :0]
            with torch.inference_mode():
                frozen = own.to(torch.float8_e4m3fn)
            packed = [Weight.quantize(own, format) for format in ("fp8", "mxfp4", "int4", "int8")]
            return [*plain, frozen, torch.nn.Parameter(own[:, 1].clone()), *packed]

        moving = weights(first)
        with mock.patch.object(moves, "STAGING_BYTES", 1500):
            ep.rebalance(second, iter(moving))
        for moved, expected in zip(moving, weights(second), strict=True):
            values = [each.dequantize() if isinstance(each, Weight) else each.float() for each in (moved, expected)]
            assert torch.equal(*values)

    ranks(2, on_rank)


def replays_across_a_move(group, layout, capture):
    first, second = placements(group)
    ep = build(group, layout, dtype=torch.float32, placement=first)
    inputs, scales = exact_case(ep, 0, sizes=[6, 6]), factors(ep.local_experts, group.device)
    replay = capture(lambda: layer(ep, scales, inputs.x, inputs.ids, inputs.weights))
    ep.gather_load(reset=True)
    cases = [exact_case(ep, seed, sizes=[6, 6]) for seed in range(1, 4)]
    for case, placement in zip(cases, (second, first, second), strict=True):
        ep.rebalance(placement, [scales])
        for name in "x", "ids", "weights":
            getattr(inputs, name).copy_(getattr(case, name))
        check(case, replay())
    same_bits(ep.gather_load(), load_of(cases))


@only_numba
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tape_stays_valid(ranks, layout):
    def record(step):
        with tape.Tape().record() as recording:
            result = step()
        return lambda: (recording.replay(), result)[1]

    ranks(2, replays_across_a_move, layout, record)


@pytest.mark.gpu
@only_triton
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_cuda_graph_stays_valid(ranks, layout):
    def capture(step):
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = step()
        return lambda: (graph.replay(), result)[1]

    ranks(2, replays_across_a_move, layout, capture)


@only_numba
def test_a_compiled_graph_stays_valid(ranks):
    def compile_once(step):
        (compiled := torch.compile(step, fullgraph=True, backend="aot_eager"))()
        return torch.compiler.set_stance("fail_on_recompile")(compiled)

    ranks(2, replays_across_a_move, "padded", compile_once)


@on_real_devices
def test_a_refused_call_loses_nothing(ranks):
    def on_rank(group):
        first, second = placements(group)
        with pytest.raises(ValueError, match="7 experts on 2 ranks, not 8 on 2"):
            build(group, "padded", placement=Placement.contiguous(8, 2))
        with pytest.raises(ValueError, match="built with placement="):
            build(group, "padded").rebalance(Placement.contiguous(7, 2), [])
        ep = build(group, "padded", dtype=torch.float32, placement=first)
        case, scales = exact_case(ep, 0), factors(ep.local_experts, group.device)
        for arguments, kind, match in [
            ((second.table, [scales]), TypeError, "must be a crossrank.ep.Placement"),
            ((Placement.contiguous(7, 2), [scales]), ValueError, r"hold \[5, 4\] experts"),
            ((second, scales), TypeError, "list of tensors"),
            ((second, [scales, None]), TypeError, r"weights\[1\]"),
            ((second, [scales, scales[1:]]), ValueError, r"weights\[1\] must be a stack"),
            ((second, [scales, scales[:, None]]), ValueError, "share memory"),
            ((second, [scales[:1].expand(len(scales))]), ValueError, "expanded"),
        ]:
            with pytest.raises(kind, match=match):
                ep.rebalance(*arguments)
        with pytest.raises(ValueError, match="recorded"), tape.Tape().record():
            ep.rebalance(second, [scales])
        held = case.dispatch(zero_copy=True)
        with pytest.raises(ValueError, match="a zero-copy batch holds one"):
            ep.rebalance(second, [scales])
        held.release()
        with pytest.raises(ValueError, match="topk_weights"):
            ep.dispatch(case.x, case.ids, case.weights[:, :1])
        check(case, layer(ep, scales, case.x, case.ids, case.weights))
        same_bits(ep.gather_load(), load_of([case, case]))

    ranks(2, on_rank)


@contextlib.contextmanager
def failing(group, kind, match):
    with pytest.raises(kind, match=match):
        yield
        cr.barrier(group)
        group.synchronize()


@on_real_devices
@pytest.mark.parametrize("what", ["built", "built without", "moved", "weights"])
def test_ranks_that_disagree_move_nothing(ranks, what):
    def on_rank(shared):
        with fresh_group(shared) as group:
            first, second = placements(group)
            differing = (first, None if what == "built without" else second)[group.rank]
            scales = factors(first.experts(group.rank), group.device)
            with failing(group, cr.MismatchError, "Placement"):
                ep = build(group, "padded", placement=differing if "built" in what else first)
                extra = scales.new_zeros(len(scales), 1 + group.rank)
                ep.rebalance(*((differing, [scales]) if what == "moved" else (second, [scales, extra])))
            same_bits(scales, factors(first.experts(group.rank)))

    ranks(2, on_rank)


@only_numba
def test_a_rank_that_fails_midway_ends_the_group(ranks):
    """Half-moved experts must serve no token."""

    def on_rank(shared):
        with fresh_group(shared) as group:
            first, second = placements(group)
            ep = build(group, "padded", placement=first)
            case, weights = Case(ep), [factors(ep.local_experts) for _ in range(2)]
            exchange, num_calls = moves.all_to_all, itertools.count()

            def failing_later(*arguments, **options):
                if next(num_calls) and group.rank == 1:
                    raise MemoryError
                exchange(*arguments, **options)

            with mock.patch.object(moves, "all_to_all", failing_later):
                with pytest.raises(MemoryError if group.rank == 1 else cr.Error):
                    ep.rebalance(second, weights)
            with pytest.raises(cr.Error):
                case.dispatch()

    ranks(2, on_rank)


def dispatch_a_bad_id(shared, hosts, bad):
    with fresh_group(shared, env={"CROSSRANK_HOSTID": hosts[shared.rank]}) as group:
        case = Case(build(group, "padded", placement=placements(group)[0]), sizes=[2, 2])
        if group.rank == 1:
            case.ids[1, 1] = bad
        with failing(group, cr.RoutingError, f"rank 1 dispatched to expert {bad}, but ids go from -1 to 6"):
            case.dispatch()


def test_an_id_that_only_a_replica_has_is_refused(ranks):
    ranks(2, dispatch_a_bad_id, "aa", 7)


@slow_if_interpreted
@pytest.mark.parametrize(("hosts", "bad"), [("ab", 8), ("aa", -2), ("aa", 2**40)])
def test_other_bad_ids_are_named(ranks, hosts, bad):
    ranks(2, dispatch_a_bad_id, hosts, bad)
