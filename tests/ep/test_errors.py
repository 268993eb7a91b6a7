"""Refused arguments lose nothing; bad routing and ranks that disagree close the group everywhere."""

import pytest
import torch
from support.backends import only_numba, only_triton, slow_if_interpreted
from support.ranks import fresh_group
from support.routing import HIGH, Case, build

from crossrank import MismatchError, PeerLostError, RoutingError, StallError, all_reduce
from crossrank.ep import ExpertParallel, ExpertParallelMoE, buffer_bytes


def fails(group, kind, match, call):
    """On a GPU an error may only surface once the stream has drained."""
    with pytest.raises(kind, match=match):
        call()
        group.synchronize()
    with pytest.raises(kind):
        group.check()


@only_numba
def test_settings_are_checked(ranks):
    def on_rank(group):
        for settings, kind, match in [
            ({"hidden": 0}, ValueError, "hidden must be at least 1, not 0"),
            ({"top_k": 65}, ValueError, "at most 64, not 65"),
            ({"num_experts": 2.0}, TypeError, "num_experts must be an integer"),
            ({"mode": "fast"}, ValueError, "'fast'"),
            ({"dtype": torch.int8}, TypeError, "torch.int8"),
            ({"alignment": 8}, ValueError, "goes with layout='packed'"),
            ({"max_tokens": None}, ValueError, "high_throughput"),
            ({"hidden": 1 << 24, "max_tokens": 1 << 14}, ValueError, r"needs [\d,]{17,} bytes"),
            ({"max_tokens": 1 << 30}, ValueError, r"needs [\d,]+ bytes"),
        ]:
            with pytest.raises(kind, match=match):
                build(group, "padded", **settings)
        Case(build(group, "padded")).round_trip()

    ranks(2, on_rank)


@only_numba
def test_a_refused_call_has_sent_nothing(ranks):
    def on_rank(group):
        low, high, packed = (
            build(group, layout, reserve_views=layout != "ranked") for layout in ("padded", "ranked", "high-packed")
        )
        case = Case(low, sizes=[4, 4])
        x, ids, weights = case.x, case.ids, case.weights
        batch, ranked, unweighted = (ep.dispatch(x, ids) for ep in (low, high, packed))
        tracked = x.clone().requires_grad_()
        for call, kind, match in [
            (lambda: low.dispatch(x.repeat(2, 1), ids.repeat(2, 1)), ValueError, "8 tokens, but max_tokens is 6"),
            (lambda: low.dispatch(x.float(), ids), TypeError, "torch.float32"),
            (lambda: low.dispatch(x[:, 1:], ids), ValueError, r"\[4, 23\]"),
            (lambda: low.dispatch(x.to("meta"), ids), ValueError, "meta"),
            (lambda: low.dispatch(x, ids.repeat(1, 2)), ValueError, "6 slots"),
            (lambda: low.dispatch(x, ids.float()), TypeError, "topk_ids"),
            (lambda: low.dispatch(x, ids, weights[:, 1:]), ValueError, "topk_weights"),
            (lambda: low.dispatch(x), ValueError, "either topk_ids or like="),
            (lambda: low.dispatch(x[1:], like=batch), ValueError, "dispatched with 4"),
            (lambda: low.dispatch(x, like=ranked), ValueError, "another ExpertParallel"),
            (lambda: low.dispatch(x, ids, out=batch.tokens[:, 1:]), ValueError, "at least 12 rows"),
            (lambda: low.dispatch(x, ids, out=batch.tokens, zero_copy=True), ValueError, "exclude each other"),
            (lambda: low.dispatch(x, ids, round_scales=True), ValueError, "goes with fp8=True"),
            (lambda: low.dispatch(x.to(torch.float8_e4m3fn), ids), ValueError, "need their scales"),
            (lambda: low.dispatch(tracked, ids, zero_copy=True), ValueError, "autograd"),
            (lambda: low.dispatch(tracked, ids, fp8=True), ValueError, "autograd"),
            (lambda: high.dispatch(x, ids, zero_copy=True), ValueError, "reserve_views"),
            (lambda: low.combine(batch.tokens, batch), ValueError, "needs topk_weights"),
            (lambda: low.combine(batch.tokens[1:], batch, topk_weights=weights), ValueError, "expert_out"),
            (lambda: low.combine(batch.tokens, batch, topk_weights=weights, out=x[1:]), ValueError, "out must"),
            (lambda: low.combine(batch.tokens, batch, topk_weights=weights, slot_values=weights), ValueError, "high_"),
            (lambda: low.combine(batch.tokens, None), TypeError, "NoneType"),
            (lambda: high.combine(ranked.tokens, ranked, topk_weights=weights), ValueError, "slot_values="),
            (lambda: packed.combine(unweighted.tokens, unweighted), ValueError, "without any"),
            (lambda: ExpertParallelMoE(low, x, x[None], x[None]), ValueError, "w2 must have shape"),
        ][: None if group.rank else 0]:
            with pytest.raises(kind, match=match):
                call()
        for ep in (low, high, packed):
            Case(ep).round_trip()

    ranks(2, on_rank)


@pytest.mark.parametrize("bad", [7, -2, 2**32])
def test_a_bad_id_is_named_on_every_rank(ranks, bad):
    def on_rank(shared):
        with fresh_group(shared) as group:
            case = Case(build(group, "ranked" if bad == 7 else "padded"))
            if group.rank == 1:
                case.ids[3, 1] = bad
            fails(group, RoutingError, f"rank 1 dispatched to expert {bad}, but ids go from -1 to 6", case.dispatch)

    ranks(2, on_rank)


@pytest.mark.parametrize("what", ["expert", "out", "expert_out"])
def test_rows_that_do_not_fit_are_not_dropped(ranks, what):
    def on_rank(shared):
        with fresh_group(shared) as group:
            ep = build(group, "padded" if what == "expert" else "ranked")
            case, short = Case(ep, sizes=[6, 6]), torch.empty(11, ep.hidden, dtype=ep.dtype, device=group.device)
            case.ids.fill_(6)

            def calls():
                batch = case.dispatch(out=short if what == "out" else None)
                ep.combine(short if what == "expert_out" else batch.tokens, batch)

            match = (
                "was sent 36 rows, but its capacity is 12" if what == "expert" else "12 rows, but its tensor only 11"
            )
            fails(group, RoutingError, f"rank 1 .*{match}", calls)

    ranks(2, on_rank)


@pytest.mark.parametrize(
    "what", ["settings", "slots", "fp8", "operation", "batch", "cached batch", "batch of smaller buffers"]
)
def test_ranks_that_disagree(ranks, what):
    def on_rank(shared):
        with fresh_group(shared) as group:
            rank = group.rank
            if what == "settings":
                return fails(
                    group, MismatchError, "(?s)hidden=24.*hidden=25", lambda: build(group, "padded", hidden=24 + rank)
                )
            if what == "batch of smaller buffers":
                ep = build(group, "ranked", max_tokens=None)
                batch = [Case(ep, sizes=[count] * 2).dispatch() for count in (2, 17)][rank]
                return fails(group, MismatchError, "another batch", lambda: ep.combine(batch.tokens, batch))
            case = Case(ep := build(group, "ranked"), num_slots=2 + (rank if what == "slots" else 0))
            batch = [case.dispatch(), case.dispatch()][rank] if "batch" in what else None
            call, match = {
                "slots": (case.dispatch, "(?s)2 slots.*3 slots"),
                "fp8": (lambda: case.dispatch(fp8=rank == 1), r"rank 1: dispatch\(2 slots, fp8"),
                "operation": (
                    lambda: all_reduce(case.x, group) if rank else case.dispatch(),
                    "(?s)dispatch.*all_reduce",
                ),
                "batch": (lambda: ep.combine(batch.tokens, batch), "another batch"),
                "cached batch": (lambda: ep.dispatch(case.x, like=batch), "another batch"),
            }[what]
            fails(group, MismatchError, match, call)

    ranks(2, on_rank)


@pytest.mark.parametrize("holder", ["view", "pending"])
def test_a_replay_on_a_held_lane_is_noticed(ranks, holder):
    def on_rank(shared):
        with fresh_group(shared) as group:
            case = Case(ep := build(group, "padded"))
            batch = case.dispatch(zero_copy=holder == "view", wait=holder == "view")
            ep._traffic.release(0)  # a replay doesn't ask the host which lane is free
            case.dispatch()
            fails(group, RoutingError, "a replay took the lane", lambda: ep.combine(batch.tokens, batch))

    ranks(1, on_rank)


@pytest.mark.parametrize("leaves", [False, True])
@slow_if_interpreted
def test_a_rank_that_never_makes_the_call(ranks, leaves):
    def on_rank(shared):
        Case(build(shared, "padded")).round_trip()  # compiled before the short timeout applies
        with fresh_group(shared, timeout=2) as group:
            case = Case(build(group, "padded"))
            if group.rank == 0:
                fails(group, PeerLostError if leaves else StallError, "rank 1.*dispatch", case.dispatch)
            elif leaves:
                group.close()
            shared.internals.control.gather(None, "the test")
            if group.rank == 1 and not leaves:
                fails(group, StallError, "rank 1", case.dispatch)

    ranks(2, on_rank)


@only_triton
def test_kernels_behind_a_failure_write_nan_zero_and_minus_one(ranks):
    def on_rank(shared):
        with fresh_group(shared) as group:
            case = Case(ep := build(group, "ranked"))
            case.ids[0, 0], link, check = 99, group.internals.island.link, group.check
            # The host mustn't notice before everything is queued, as it wouldn't in a graph.
            link.health, group.check = type("Deaf", (), {"check": staticmethod(lambda: None)}), lambda: None
            batch = case.dispatch()
            result, values = ep.combine(torch.zeros_like(batch.tokens), batch, slot_values=batch.topk_weights)
            link.health, group.check = group.internals.health, check
            fails(group, RoutingError, "99", group.check)
            assert all(t.isnan().all() for t in (batch.tokens, batch.topk_weights, result, values))
            assert not batch.counts.any() and batch.num_tokens == 0 and (batch.topk_ids == -1).all()

    ranks(1, on_rank)


@pytest.mark.parametrize("layout", [None, "packed"])
@pytest.mark.parametrize("mode", ["low_latency", HIGH])
@pytest.mark.parametrize(("size", "tokens", "reserve_views"), [(4, 128, True), (64, 4096, True), (3, 1, False)])
def test_buffer_memory_follows_the_documented_formula(mode, layout, size, tokens, reserve_views):
    experts, hidden, top_k, alignment = 256, 7168, 8, 16 if layout else 1
    local, row, scales = -(-experts // size), 2 * hidden, 4 * -(-hidden // 128)
    terms = top_k if mode == "low_latency" else min(top_k, size)
    view = size * tokens * (top_k if layout else local if mode == "low_latency" else 1) + local * (alignment - 1)
    tables = 4 * size * (local + 2 + tokens * (2 * top_k + 1)) + tokens * (4 * top_k + 8 * terms + scales)
    formula = 2 * (reserve_views * view * (row + scales) + 2 * (tokens * terms * row + tables))
    actual = buffer_bytes(
        size, num_experts=experts, hidden=hidden, top_k=top_k, max_tokens=tokens, mode=mode, layout=layout,
        alignment=alignment, reserve_views=reserve_views,
    )  # fmt: skip
    assert 0 <= actual - formula < 11 * 1024


@only_numba
def test_the_stated_memory_is_what_is_allocated(ranks):
    def on_rank(group):
        ep = build(group, "padded", hidden=4096)
        assert ep.buffer_bytes == buffer_bytes(2, num_experts=7, hidden=4096, top_k=3, max_tokens=6)
        assert (
            0 <= ep._traffic.exchange.region.nbytes - ep.buffer_bytes < group.internals.island.heap.memory.granularity
        )

    ranks(2, on_rank)


def differ_in_each_setting(world):
    usual = {"num_experts": 4, "hidden": 8, "top_k": 2, "max_tokens": 2, "layout": "packed"}
    odd = {"num_experts": 5, "hidden": 9, "top_k": 1, "max_tokens": 1, "layout": None, "alignment": 2}
    odd |= {"mode": "high_throughput", "dtype": torch.float16, "reserve_views": False}
    for name, value in odd.items():
        with fresh_group(world) as group, pytest.raises(MismatchError, match=f"{name}={value!r}"):
            ExpertParallel(group, **usual | ({name: value} if group.rank else {}))


@only_numba
def test_ranks_must_agree_on_every_setting(ranks):
    ranks(2, differ_in_each_setting)
