"""The rest of DeepEP's interface: what its usual callers leave out, and what is refused."""

import os
import subprocess
import sys

import pytest
import torch
from support.backends import on_real_devices, only_numba
from support.deep_ep import (
    HIDDEN,
    MAX_TOKENS,
    NUM_EXPERTS,
    TOP_K,
    arriving,
    assert_equal,
    buffer_on,
    counts_of,
    inputs,
    quantized,
)
from support.unusable import KINDS

from crossrank.bench import timing
from crossrank.compat.deep_ep import Buffer, ElasticBuffer, EventOverlap
from crossrank.kernels import routes
from crossrank.kernels.routes import reference


def dispatch(buffer, x, ids, weights=None, **options):
    _, _, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, NUM_EXPERTS)
    options = {"topk_idx": ids, "topk_weights": weights} | options
    return buffer.dispatch(x, is_token_in_rank=in_rank, num_tokens_per_expert=by_expert, **options)


@pytest.mark.parametrize(
    ("num_ranks", "top_k", "dtype"), [(3, 5, torch.int64), (1, 1, torch.int32), (64, 8, torch.int64)]
)
def test_the_kernels_equal_their_definitions(backend, num_ranks, top_k, dtype):
    ids = torch.randint(-2, 2 * num_ranks + 2, (70, top_k + 1), device=backend.device, dtype=dtype)[:, 1:]
    ours = routes.count_routes(ids, 2 * num_ranks, num_ranks)
    reference.count_routes(ids, 2 * num_ranks, *(expected := [torch.zeros_like(each) for each in ours]))
    assert_equal(list(ours), expected)
    keys = ours.keys.where(ids < 2 * num_ranks, -1).flip(1)
    arguments = keys, torch.rand(ids.shape, device=backend.device), keys.new_tensor(66)
    restored = routes.restore_slots(*arguments)
    reference.restore_slots(*arguments, *(expected := [torch.ones_like(each) for each in restored]))
    assert_equal(list(restored), expected)


@on_real_devices
def test_one_buffer_serves_growing_batches_and_other_shapes(ranks):
    def on_rank(group):
        with buffer_on(group, Buffer) as buffer:
            earlier = []
            for counts, hidden, dtype in (
                ([0, 0], 24, torch.bfloat16),
                ([3, 1], 24, torch.bfloat16),
                ([0, 300], 24, torch.bfloat16),
                ([5, 9], 7, torch.float32),
            ):
                every = [inputs(rank, count=count, hidden=hidden) for rank, count in enumerate(counts)]
                (x, ids, _), expected = every[group.rank].to(group.device), arriving(group, every)
                rows, local_ids, no_weights, _, handle, _ = dispatch(buffer, x.to(dtype), ids)
                assert_equal((rows, local_ids, no_weights), (expected.x.to(dtype), expected.ids, None))
                earlier.append(
                    (rows, handle, x.to(dtype) * buffer.get_dispatch_layout(ids, NUM_EXPERTS)[3].sum(1, True))
                )
            for rows, handle, sums in earlier:
                assert_equal(buffer.combine(rows, handle)[0], sums)
            assert_equal(buffer.combine(rows[:, :3].half(), handle)[0], sums[:, :3].half())
            assert_equal(buffer.dispatch(x[:, :5], handle)[0], expected.x[:, :5])

    ranks(2, on_rank)


@on_real_devices
def test_no_ids_worst_tokens_biases_and_sums_of_weights(ranks):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        with buffer_on(group, Buffer) as buffer:
            by_rank, by_host, by_expert, in_rank, _ = buffer.get_dispatch_layout(ids, NUM_EXPERTS)
            assert_equal(in_rank, torch.stack([(ids // 2 == rank).any(1) for rank in range(3)], 1))
            assert_equal((by_rank, by_host), (in_rank.sum(0).int(), None))
            assert_equal(by_expert, torch.bincount(ids[ids >= 0], minlength=NUM_EXPERTS).int())

            rows, no_ids, _, counts, handle, _ = dispatch(buffer, x, ids, topk_idx=None)
            assert_equal((rows, no_ids, counts), (expected.x, None, counts_of(group, expected.ids)))
            copies, bias = in_rank.sum(1, keepdim=True), torch.full_like(x, 2**-7)
            y, sums, _ = buffer.combine(rows, handle, rows.new_ones(len(rows), TOP_K).float(), bias=(bias, bias))
            assert_equal((y, sums), ((x.float() * copies + 2**-6).bfloat16(), copies.expand(-1, TOP_K).float()))

            rows, local_ids, _, counts, handle, _ = dispatch(buffer, x, ids, weights, num_worst_tokens=25)
            assert (len(rows), counts) == (25, []) and (local_ids[len(expected.x) :] == -1).all()
            assert_equal(rows[: len(expected.x)], expected.x)
            assert_equal(buffer.combine(rows, handle)[0], x * copies)

    ranks(3, on_rank)


@on_real_devices
def test_zero_copy_statistics_and_a_slot_that_is_dropped_later(ranks):
    def on_rank(group):
        x, ids, weights = inputs(group.rank).to(group.device)
        totals = torch.ones(NUM_EXPERTS // 2, dtype=torch.int32, device=group.device)
        with buffer_on(group, Buffer, low_latency_mode=True) as buffer:
            rows, counts, handle, _, hook = buffer.low_latency_dispatch(
                x, ids, MAX_TOKENS, NUM_EXPERTS, totals, use_fp8=False
            )
            assert_equal((totals, hook), (counts + 1, None))
            with pytest.raises(ValueError, match="get_next_low_latency_combine_buffer"):
                buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)
            buffer.get_next_low_latency_combine_buffer(handle).copy_(rows * 2)
            ids[:, 0] = -1
            y, _, _ = buffer.low_latency_combine(rows, ids, weights, handle, zero_copy=True)
            assert_equal(y, (2 * x * (weights * (ids >= 0)).sum(1, keepdim=True)).bfloat16())

    ranks(2, on_rank)


@on_real_devices
def test_the_elastic_buffers_cached_handles_packed_scales_and_single_rounding(ranks):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        counts, totals = torch.tensor(counts_of(group, expected.ids)).int(), torch.zeros(3, device=group.device).int()
        options = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "allow_multiple_reduction": False}
        with buffer_on(group, ElasticBuffer, **options) as buffer:
            *received, handle, _ = buffer.dispatch(x, ids, weights, totals, NUM_EXPERTS, expert_alignment=2)
            assert_equal((received, totals), (list(expected), counts))
            assert_equal(handle.psum_num_recv_tokens_per_expert, (counts + counts % 2).cumsum(0).int())
            assert handle.num_recv_tokens_per_expert_list == (counts + counts % 2).tolist()
            assert handle.topk_idx is not ids and torch.equal(handle.topk_idx, ids)
            assert_equal(buffer.combine(received[0], handle, received[2] + 1)[1], (weights + 1) * (ids >= 0))

            words = x[:, :1].int() - 0x00400001  # as float32, these are NaNs
            (_, scales), again, _, same, _ = buffer.dispatch((quantized(x)[0], words), handle=handle)
            assert_equal((scales, again, same is handle), (expected.x[:, :1].int() - 0x00400001, expected.ids, True))
            with pytest.raises(ValueError, match="the handle's"):
                buffer.dispatch(x, handle=handle, expert_alignment=4)

            rows, _, row_weights, handle, _ = buffer.dispatch(x, ids, weights, num_experts=NUM_EXPERTS, do_expand=True)
            terms = (x[:, None] * (weights / 7)[:, :, None]).bfloat16() * (ids >= 0)[:, :, None]
            y, _, _ = buffer.combine((rows * (row_weights / 7)[:, None]).bfloat16(), handle)
            assert_equal(y, terms.float().sum(1).bfloat16())
            buffer.barrier(with_cpu_sync=True)

    ranks(2, on_rank)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", on_real_devices.args[1][1:], indirect=True, ids=["triton"])
def test_calls_that_dont_wait_can_be_captured(ranks):
    def on_rank(group):
        x, ids, weights = inputs(group.rank).to(group.device)
        with buffer_on(group, Buffer) as buffer:
            elastic, results = ElasticBuffer(buffer.group, num_max_tokens_per_rank=MAX_TOKENS, hidden=HIDDEN), {}

            def step():
                rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=False)
                results[0] = buffer.low_latency_combine(rows, ids, torch.ones_like(weights), handle)[0]
                rows, _, _, handle, _ = elastic.dispatch(
                    x, ids, num_experts=NUM_EXPERTS, do_cpu_sync=False, do_expand=True
                )
                results[1] = elastic.combine(rows, handle)[0]

            step()
            graph = timing.capture([step])
            for old, new in zip((x, ids), inputs(group.rank, seed=1), strict=False):
                old.copy_(new)
            graph.replay()
            assert_equal(list(results.values()), [x * (ids >= 0).sum(1, keepdim=True)] * 2)
            elastic.destroy()

    ranks(2, on_rank)


@only_numba
def test_what_cant_be_honoured_is_refused_and_sends_nothing(ranks):
    def on_rank(group):
        x, ids, weights = inputs(group.rank)
        with buffer_on(group, Buffer) as buffer:
            rows, _, handle, _, _ = buffer.low_latency_dispatch(x, ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=False)
            low = x, ids, MAX_TOKENS, NUM_EXPERTS
            for message, call in {
                "use_logfmt": lambda: buffer.low_latency_combine(rows, ids, weights, handle, use_logfmt=True),
                "cost_stats": lambda: buffer.low_latency_dispatch(*low, dispatch_wait_recv_cost_stats=ids),
                "round_scale=True": lambda: buffer.low_latency_dispatch(*low, use_ue8m0=True),
                "use_nvfp4": lambda: buffer.low_latency_dispatch(*low, use_nvfp4=True),
                "honour mask": lambda: buffer.low_latency_update_mask_buffer(1, True),
                "multiple of the 2 ranks": lambda: buffer.get_dispatch_layout(ids, 7),
                "one that dispatch returned": lambda: buffer.combine(x, handle),
                "allows each of 2 ranks 1 tokens": lambda: dispatch(buffer, x, ids, num_worst_tokens=2),
                "from 1 to 4 scales": lambda: dispatch(buffer, (quantized(x)[0], x.float()), ids),
                "no event": EventOverlap().current_stream_wait,
            }.items():
                with pytest.raises((TypeError, ValueError), match=message):
                    call()
            for spoil in KINDS.values() if group.rank else ():
                for place in range(3):
                    with pytest.raises((TypeError, ValueError)):
                        dispatch(
                            buffer,
                            *(spoil(each.clone()) if i == place else each for i, each in enumerate((x, ids, weights))),
                        )
            with pytest.raises(ValueError, match=r"ranks \[1\] has ids beyond the 6 experts"):
                dispatch(buffer, x, ids + 6 * group.rank)
            assert_equal(dispatch(buffer, x, ids)[0], arriving(group).x)
            with pytest.warns(UserWarning, match="enable_shrink"):
                Buffer(buffer.group, enable_shrink=True)
        with pytest.raises(ValueError, match="destroyed"):
            dispatch(buffer, x, ids)

    ranks(2, on_rank)


def test_the_printed_folder_makes_it_deep_ep(tmp_path):
    folder = subprocess.check_output([sys.executable, "-m", "crossrank.compat.deep_ep", "--path"], text=True).strip()
    (tmp_path / "deep_ep.py").write_text("raise ImportError('the installed one')")
    code = (
        "from deep_ep.utils import EventOverlap; import deep_ep; from deep_ep.buffer import Buffer\n"
        "print(Buffer.__module__, Buffer is deep_ep.Buffer, EventOverlap is deep_ep.EventOverlap)"
    )
    path = os.pathsep.join([folder, str(tmp_path), os.environ.get("PYTHONPATH", "")])
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert printed.split() == ["crossrank.compat.deep_ep.buffer", "True", "True"]
