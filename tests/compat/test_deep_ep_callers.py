"""The calls that vLLM, SGLang and Megatron make on DeepEP, in their order and with their options."""

import inspect

import pytest
import torch
from support.backends import slow_if_interpreted
from support.deep_ep import (
    HIDDEN,
    MAX_TOKENS,
    NUM_EXPERTS,
    TOP_K,
    arriving,
    assert_equal,
    buffer_on,
    counts_of,
    experts,
    first_expert,
    inputs,
    quantized,
    restored,
)

from crossrank.compat.deep_ep import Buffer, Config, ElasticBuffer
from crossrank.compat.deep_ep.utils import EventHandle, EventOverlap

pytestmark = [slow_if_interpreted, pytest.mark.parametrize("size", [2, 3])]
LAYOUT = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert", "is_token_in_rank"


def test_vllm_in_normal_mode(ranks, size):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        sizes = {"num_nvl_bytes": 1 << 30, "num_rdma_bytes": 0, "low_latency_mode": False, "num_qps_per_rank": 1}
        with buffer_on(group, Buffer, **sizes, explicitly_destroy=True) as buffer:
            Buffer.set_num_sms(20)
            for tokens, is_async in (x, False), (quantized(x), True):
                streams = {"previous_event": buffer.capture(), "allocate_on_comm_stream": False}
                *layout, event = buffer.get_dispatch_layout(topk_idx=ids, num_experts=NUM_EXPERTS, **streams)
                rows, local_ids, local_weights, counts, handle, event = buffer.dispatch(
                    x=tokens, handle=None, **dict(zip(LAYOUT, layout, strict=True)), topk_idx=ids, topk_weights=weights,
                    expert_alignment=1, config=Buffer.get_dispatch_config(size), async_finish=is_async, **streams,
                )  # fmt: skip
                assert (event.event is not None) == is_async
                if is_async:
                    event.current_stream_wait()
                assert_equal((restored(rows), local_ids, local_weights), tuple(expected))
                assert counts == counts_of(group, expected.ids)
                y, no_weights, event = buffer.combine(
                    x=experts(restored(rows), local_ids, local_weights, first_expert(group)), handle=handle,
                    topk_weights=None, config=Buffer.get_combine_config(size), async_finish=is_async, **streams,
                )  # fmt: skip
                assert_equal((y, no_weights), (experts(x, ids, weights), None))

    ranks(size, on_rank)


def check_and_run_experts(group, rows, counts, seed=0):
    """For the low-latency layout."""
    expected = arriving(group, [inputs(rank, seed) for rank in range(group.size)])
    assert_equal(counts, torch.tensor(counts_of(group, expected.ids), dtype=torch.int32))
    assert rows.shape == (NUM_EXPERTS // group.size, group.size * MAX_TOKENS, HIDDEN)
    for expert, count in enumerate(counts.tolist()):
        assert_equal(rows[expert, :count], expected.x[(expected.ids == expert).any(1)])
    return rows * (torch.arange(len(rows)).to(rows) + first_expert(group) + 1)[:, None, None]


def test_vllm_in_low_latency_mode_with_two_micro_batches(ranks, size):
    def on_rank(group):
        hint = Buffer.get_low_latency_rdma_size_hint(
            num_max_dispatch_tokens_per_rank=MAX_TOKENS, hidden=HIDDEN, num_ranks=size, num_experts=NUM_EXPERTS
        )
        options = {"allow_nvlink_for_low_latency_mode": True, "allow_mnnvl": False, "enable_shrink": False}
        with buffer_on(group, Buffer, 1 << 30, hint, low_latency_mode=True, num_qps_per_rank=2, **options) as buffer:
            batches, combining = [inputs(group.rank, seed).to(group.device) for seed in range(2)], []
            sent = [
                buffer.low_latency_dispatch(
                    x, ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=fp8, round_scale=fp8, use_ue8m0=fp8, async_finish=False,
                    return_recv_hook=True,
                )
                for (x, ids, _), fp8 in zip(batches, (False, True), strict=True)
            ]  # fmt: skip
            for seed, ((x, ids, weights), (rows, counts, handle, _, hook)) in enumerate(
                zip(batches, sent, strict=True)
            ):
                hook()
                if seed:
                    assert rows[1].dtype == torch.int32 and rows[1].mT.is_contiguous()
                    rows = restored(
                        (rows[0], 2.0 ** (rows[1].flatten().view(torch.uint8).view(*rows[1].shape[:2], -1) - 127.0))
                    )
                results, out = check_and_run_experts(group, rows, counts, seed), torch.empty_like(x)
                y, _, hook = buffer.low_latency_combine(
                    results, ids, weights, handle, async_finish=False, zero_copy=False, return_recv_hook=True, out=out
                )
                assert y is out
                combining.append((out, hook))
            for batch, (out, hook) in zip(batches, combining, strict=True):
                hook()
                assert_equal(out, experts(*batch))
            buffer.low_latency_query_mask_buffer(mask := torch.ones(size, dtype=torch.int32, device=group.device))
            buffer.low_latency_clean_mask_buffer()
            assert not mask.any()

    ranks(size, on_rank)


def test_vllm_on_the_elastic_buffer(ranks, size):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        with buffer_on(
            group, ElasticBuffer, num_max_tokens_per_rank=4 * MAX_TOKENS, hidden=HIDDEN, num_topk=TOP_K,
            use_fp8_dispatch=True, allow_hybrid_mode=False, num_allocated_qps=9, prefer_overlap_with_compute=False,
            allow_multiple_reduction=False, explicitly_destroy=True,
        ) as buffer:  # fmt: skip
            assert buffer.get_theoretical_num_sms(num_experts=NUM_EXPERTS, num_topk=TOP_K) >= 0
            for tokens, most in (x, MAX_TOKENS), (quantized(x), buffer.num_max_tokens_per_rank):
                rows, local_ids, local_weights, handle, event = buffer.dispatch(
                    x=tokens, topk_idx=ids, topk_weights=weights, num_experts=NUM_EXPERTS, num_max_tokens_per_rank=most,
                    do_expand=False, do_cpu_sync=False, async_with_compute_stream=False,
                )  # fmt: skip
                sources = [len(arriving(group, [inputs(rank)]).x) for rank in range(size)]
                assert_equal(handle.psum_num_recv_tokens_per_scaleup_rank, torch.tensor(sources).cumsum(0).int())
                received, count = (restored(rows), local_ids, local_weights), sum(sources)
                assert event.event is None and {len(each) for each in received} == {size * most}
                assert_equal([each[:count] for each in received], list(expected))
                assert (local_ids[count:] == -1).all()
                y, _, event = buffer.combine(
                    x=experts(*received, first_expert(group)), handle=handle, topk_weights=None,
                    async_with_compute_stream=True, allocate_on_comm_stream=True,
                )  # fmt: skip
                event.current_stream_wait()
                assert_equal(y, experts(x, ids, weights))

    ranks(size, on_rank)


def test_sglang_switching_between_both_modes(ranks, size):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        config = Config(num_sms=Buffer.num_sms, num_max_nvl_chunked_send_tokens=12, num_max_nvl_chunked_recv_tokens=80)
        nvl = max(each.get_nvl_buffer_size_hint(2 * HIDDEN, size) for each in (config, Config(20, 6, 80, 6, 128)))
        rdma = Buffer.get_low_latency_rdma_size_hint(MAX_TOKENS, HIDDEN, size, NUM_EXPERTS)
        assert "use_fabric" in inspect.signature(Buffer.__init__).parameters
        with buffer_on(group, Buffer, nvl, rdma, low_latency_mode=True, allow_mnnvl=True, use_fabric=True) as buffer:
            for hooked in False, True:
                streams = {"async_finish": True, "allocate_on_comm_stream": True}
                *layout, event = buffer.get_dispatch_layout(
                    ids, NUM_EXPERTS, previous_event=Buffer.capture(), **streams
                )
                rows, local_ids, local_weights, counts, handle, event = buffer.dispatch(
                    quantized(x), topk_idx=ids, topk_weights=weights, **dict(zip(LAYOUT, layout, strict=True)),
                    previous_event=event, expert_alignment=128, config=config, **streams,
                )  # fmt: skip
                event.current_stream_wait()
                assert counts == [128 * bool(count) for count in counts_of(group, expected.ids)]
                results = experts(restored(rows), local_ids, local_weights, first_expert(group))
                y, _, event = buffer.combine(results, handle, previous_event=Buffer.capture(), config=config, **streams)
                event.current_stream_wait()
                assert_equal(y, experts(x, ids, weights))

                buffer.clean_low_latency_buffer(MAX_TOKENS, HIDDEN, NUM_EXPERTS)
                waiting = {"async_finish": not hooked, "return_recv_hook": hooked}
                rows, counts, handle, event, hook = buffer.low_latency_dispatch(
                    x, ids, MAX_TOKENS, NUM_EXPERTS, use_fp8=True, round_scale=False, use_ue8m0=False, **waiting
                )
                hook() if hooked else event.current_stream_wait()
                assert rows[0].dtype == torch.float8_e4m3fn and rows[1].mT.is_contiguous()
                results = check_and_run_experts(group, restored(rows), counts)
                y, event, hook = buffer.low_latency_combine(
                    x=results, topk_idx=ids, topk_weights=weights, handle=handle, **waiting
                )
                hook() if hooked else event.current_stream_wait()
                assert_equal(y, experts(x, ids, weights))

    ranks(size, on_rank)


def test_sglang_on_the_elastic_buffer_with_expanded_rows(ranks, size):
    def on_rank(group):
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        settings = {"num_max_tokens_per_rank": MAX_TOKENS, "hidden": HIDDEN, "num_topk": TOP_K, "sl_idx": 0}
        with buffer_on(group, ElasticBuffer, **settings, use_fp8_dispatch=True) as buffer:
            assert buffer.num_bytes > 0
            for waits in True, False:
                rows, no_ids, row_weights, handle, _ = buffer.dispatch(
                    quantized(x), topk_idx=ids, topk_weights=weights, num_experts=NUM_EXPERTS,
                    num_max_tokens_per_rank=MAX_TOKENS, expert_alignment=4, num_sms=0,
                    use_tma_aligned_col_major_sf=True, do_cpu_sync=waits, do_expand=True,
                )  # fmt: skip
                assert no_ids is None and rows[1].stride() == (1, len(rows[0]))
                rows, start = restored(rows), 0
                for expert, end in enumerate(handle.psum_num_recv_tokens_per_expert.tolist()):
                    tokens, slots = torch.where(expected.ids == expert)
                    assert_equal(rows[start:end], expected.x[tokens])
                    assert_equal(row_weights[start:end], expected.weights[tokens, slots])
                    rows[start:end] *= (row_weights[start:end, None] * (first_expert(group) + expert + 1)).to(rows)
                    start = end + -end % 4
                    assert not rows[end:start].any()
                assert len(rows) == start if waits else len(rows) >= start
                y, returned, _ = buffer.combine(rows, handle=handle, topk_weights=row_weights)
                assert_equal((y, returned), (experts(x, ids, weights), weights * (ids >= 0)))

    ranks(size, on_rank)


def test_megatron_forwards_and_backwards(ranks, size):
    def on_rank(group):
        x, ids, weights = inputs(group.rank).to(group.device)
        configs = Buffer.get_dispatch_config(size), Buffer.get_combine_config(size)
        nvl = max(config.get_nvl_buffer_size_hint(2 * HIDDEN, size) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(2 * HIDDEN, size) for config in configs)

        def streams():
            return {
                "previous_event": EventOverlap(EventHandle()),
                "async_finish": True,
                "allocate_on_comm_stream": True,
            }

        class Dispatch(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, weights, handles):
                layout = dict(zip(LAYOUT, buffer.get_dispatch_layout(ids, NUM_EXPERTS, **streams()), strict=False))
                *received, _, ctx.handle, event = buffer.dispatch(
                    x, topk_idx=ids, topk_weights=weights, **layout, **streams()
                )
                event.current_stream_wait()
                handles.append(ctx.handle)
                return tuple(received)

            @staticmethod
            def backward(ctx, rows, _, weights):
                x, weights, event = buffer.combine(
                    rows.contiguous(), ctx.handle, topk_weights=weights.float(), **streams()
                )
                event.current_stream_wait()
                return x, weights, None

        class Combine(torch.autograd.Function):
            @staticmethod
            def forward(ctx, rows, handle):
                ctx.handle = handle
                return buffer.combine(rows, handle=handle, **streams())[0]

            @staticmethod
            def backward(ctx, grad):
                rows, *rest, _ = buffer.dispatch(grad.contiguous(), handle=ctx.handle, **streams())
                assert rest == [None] * 4
                return rows, None

        with buffer_on(group, Buffer, nvl, rdma) as buffer:
            assert buffer.group.size() == size and (buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (nvl, rdma)
            leaves, handles, direction = (x.requires_grad_(), weights.requires_grad_()), [], inputs(group.rank, 1).x
            y = Combine.apply(experts(*Dispatch.apply(*leaves, handles), first_expert(group)), handles[0])
            results = [
                (each, *torch.autograd.grad(each, leaves, direction.to(each))) for each in (y, experts(x, ids, weights))
            ]
            assert_equal(*results)

    ranks(size, on_rank)
