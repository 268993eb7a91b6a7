"""The calls of NCCL EP's own example, through `nccl.core` and `nccl.ep`."""

import pytest
import torch
from support.backends import CPU, TRITON
from support.deep_ep import HIDDEN, MAX_TOKENS, NUM_EXPERTS, arriving, assert_equal, counts_of, experts, inputs

from crossrank.compat.nccl_ep import core, ep

# The layer takes the GPU where there is one.
pytestmark = pytest.mark.parametrize(
    "backend", [TRITON if torch.cuda.is_available() else CPU], indirect=True, ids=["native"]
)


def join(group, algorithm, **options):
    mine = core.get_unique_id(empty=group.rank != 0).as_bytes.hex()
    unique_id = core.UniqueId.from_bytes(bytes.fromhex(group.internals.control.gather(mine, "the test")[0]))
    comm = core.Communicator.init(nranks=group.size, rank=group.rank, unique_id=unique_id)
    config = ep.GroupConfig(algorithm, NUM_EXPERTS, MAX_TOKENS, group.size * MAX_TOKENS, 4 * HIDDEN, **options)
    return comm, ep.Group.create(comm, config), torch.cuda.current_stream() if group.device.type == "cuda" else 0


@pytest.mark.parametrize("send_only", [0, 1])
def test_low_latency(ranks, send_only):
    def on_rank(group):
        comm, ep_group, stream = join(group, ep.Algorithm.LOW_LATENCY)
        handle = ep_group.create_handle(
            ep.Layout.EXPERT_MAJOR, ep.Tensor(inputs(0).ids.to(group.device)), stream=stream
        )
        x, ids, weights = inputs(group.rank, seed=1).to(group.device)
        handle.update(ep.Tensor(ids.data_ptr(), dtype=int(core.INT64), shape=tuple(ids.shape)), stream=stream)
        rows, counts, y = x.new_zeros(3, 2 * MAX_TOKENS, HIDDEN), ids.new_empty(3).int(), torch.empty_like(x)
        handle.dispatch(
            ep.DispatchInputs(tokens=ep.Tensor(x)), ep.DispatchOutputs(tokens=ep.Tensor(rows)),
            layout_info=ep.LayoutInfo(expert_counters=ep.Tensor(counts)), config=ep.DispatchConfig(send_only),
            stream=stream,
        )  # fmt: skip
        handle.complete(stream=stream)
        assert counts.tolist() == counts_of(group, arriving(group, [inputs(rank, 1) for rank in range(2)]).ids)
        rows *= (torch.arange(3).to(rows) + 3 * group.rank + 1)[:, None, None]
        handle.combine(
            ep.CombineInputs(tokens=ep.Tensor(rows)), ep.CombineOutputs(ep.Tensor(y), topk_weights=ep.Tensor(weights)),
            config=ep.CombineConfig(send_only), stream=stream,
        )  # fmt: skip
        handle.complete(stream=stream)
        assert_equal(y, experts(x, ids, weights))
        for each in handle, ep_group, comm:
            each.destroy()
        with pytest.raises(ValueError, match="destroyed"):
            handle.complete(stream=stream)

    ranks(2, on_rank)


def test_high_throughput_forwards_and_backwards(ranks):
    def on_rank(group):
        with pytest.warns(UserWarning, match="allocates its own"):
            comm, ep_group, stream = join(group, ep.Algorithm.HIGH_THROUGHPUT, alloc=ep.AllocConfig(1, 1))
        (x, ids, weights), expected = inputs(group.rank).to(group.device), arriving(group)
        counts, total = ids.new_empty(3).int(), ids.new_empty(1).int()
        for layout, info in (ep.Layout.EXPERT_MAJOR, None), (ep.Layout.FLAT, ep.LayoutInfo(None, ep.Tensor(counts))):
            with pytest.raises(ValueError, match="only the layout FLAT|src_rank_counters"):
                ep_group.create_handle(layout, ep.Tensor(ids), layout_info=info, stream=stream)
        info = ep.LayoutInfo(expert_counters=ep.Tensor(counts), recv_total_counter=ep.Tensor(total))
        handle = ep_group.create_handle(
            ep.Layout.FLAT, ep.Tensor(ids), layout_info=info, config=ep.HandleConfig(), stream=stream
        )
        assert (int(total), counts.tolist()) == (len(expected.x), counts_of(group, expected.ids))

        rows, local_ids, local_weights = (torch.empty_like(each, device=group.device) for each in expected)
        outputs = ep.DispatchOutputs(ep.Tensor(rows), ep.Tensor(local_weights), topk_idx=ep.Tensor(local_ids))
        handle.dispatch(ep.DispatchInputs(ep.Tensor(x), ep.Tensor(weights)), outputs, stream=stream)
        results, y, sums = experts(rows, local_ids, local_weights, 3 * group.rank), torch.empty_like(x), weights * 0
        handle.combine(ep.CombineInputs(ep.Tensor(results)), ep.CombineOutputs(ep.Tensor(y)), stream=stream)
        assert_equal((rows, y), (expected.x, experts(x, ids, weights)))

        backwards = {"pass_direction": ep.PassDir.BWD}
        tensors = ep.DispatchInputs(ep.Tensor(-x)), ep.DispatchOutputs(ep.Tensor(rows))
        handle.dispatch(*tensors, config=ep.DispatchConfig(**backwards), stream=stream)
        tensors = (
            ep.CombineInputs(*map(ep.Tensor, (results, local_weights))),
            ep.CombineOutputs(*map(ep.Tensor, (y, sums))),
        )
        handle.combine(*tensors, config=ep.CombineConfig(**backwards), stream=stream)
        assert_equal((rows, sums), (-expected.x, weights * (ids >= 0)))
        for each in handle, ep_group, comm:
            each.destroy()

    ranks(2, on_rank)
