"""NCCL EP's interface gives what the reference does, through raw addresses."""

import ctypes

import pytest
import torch
from support.backends import CPU, TRITON
from support.ranks import environment
from support.routing import Case, build, same_bits

from crossrank.compat.nccl_ep import nccl_wrapper as nccl
from crossrank.ep import reference

TOKENS, IDS, WEIGHTS, SCALES, DEVICE_COUNTER, HOST_COUNTER = range(1, 7)
TYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float32: 7, torch.bfloat16: 9}

# The layer takes the GPU where there is one.
pytestmark = pytest.mark.parametrize(
    "backend", [TRITON if torch.cuda.is_available() else CPU], indirect=True, ids=["native"]
)


class Program:
    """What a user of the C interface writes."""

    def __init__(self, group, algorithm, max_tokens, *callbacks):
        self.library, self.device = nccl.NCCLLibrary(), group.device
        first = list(bytearray(self.library.ncclGetUniqueId().internal)) if group.rank == 0 else None
        unique_id = nccl.ncclUniqueId()
        for index, byte in enumerate(group.internals.control.gather(first, "the test")[0]):
            unique_id.internal[index] = byte
        self.comm = self.library.ncclCommInitRank(group.size, unique_id, group.rank)
        config = nccl.ncclEpGroupConfig_t(1, algorithm, 7, max_tokens, 48)
        self.group = self.library.ncclEpCreateGroup(self.comm, config, None, *callbacks)

    def create(self, tag, dtype, shape, address=None):
        tensor, sizes = nccl.ncclNDTensor_t(), [*shape, 1, 1, 1, 1][:5]
        arguments = ctypes.c_uint(len(shape)), TYPES[dtype], tag, address, *map(ctypes.c_uint, sizes)
        self.library.NCCL_CHECK(self.library._funcs["ncclEpTensorCreate"](self.group, ctypes.byref(tensor), *arguments))
        return tensor

    def borrow(self, tensors):
        """An array and its count. The array has one more entry, which must be ignored."""
        created = [self.create(tag, t.dtype, t.shape, ctypes.c_void_p(t.data_ptr())) for tag, t in tensors.items()]
        array = (nccl.ncclNDTensor_t * (len(created) + 1))(*created, 12345)
        return ctypes.cast(array, ctypes.POINTER(nccl.ncclNDTensor_t)), len(created)

    def handle(self, ids, local=None):
        tensors = None if local is None else [self.borrow(local)[0][0]]
        return self.library.ncclEpCreateHandle(self.group, self.borrow({IDS: ids})[0][0], None, None, tensors)

    def call(self, name, handle, inputs, outputs, local, send_only):
        tensors = *self.borrow(inputs), *self.borrow(outputs), *self.borrow(local)
        getattr(self.library, name)(handle, *tensors, int(send_only), None, None)
        self.library.ncclEpComplete(handle, None, None)

    def full(self, *shape, dtype=torch.bfloat16):
        return torch.full(shape, 7, dtype=dtype, device=self.device)

    def close(self):
        self.library.ncclEpGroupDestroy(self.group, None)
        self.library.lib.ncclCommDestroy(self.comm)


@pytest.mark.parametrize("send_only", [False, True])
def test_low_latency(ranks, send_only):
    def on_rank(group):
        with environment({"CROSSRANK_SOCKET_IFNAME": "lo"} if send_only else {}):
            case, program = Case(build(group, "padded")), Program(group, 0, 6)
        batch, handle, count = case.dispatch(), program.handle(case.ids), len(case.ep.local_experts)
        tokens, counts, out = program.full(count, 12, 24), program.full(count, dtype=torch.int32), case.x.clone()
        program.call("ncclEpDispatch", handle, {TOKENS: case.x}, {TOKENS: tokens}, {DEVICE_COUNTER: counts}, send_only)
        same_bits(counts, case.expected(group.rank).counts)
        same_bits(tokens[case.rows(batch)], case.expected(group.rank).tokens)
        y = case.run_experts(batch)
        program.call("ncclEpCombine", handle, {TOKENS: y}, {TOKENS: out}, {WEIGHTS: case.weights}, send_only)
        case.check_result(out)

        codes, scales = program.full(count, 12, 24, dtype=torch.uint8), program.full(count, 12, 1, dtype=torch.float32)
        program.call("ncclEpDispatch", handle, {TOKENS: case.x}, {TOKENS: codes, SCALES: scales}, {}, send_only)
        expected = reference.quantize(case.expected(group.rank).tokens)
        same_bits(codes[case.rows(batch)], expected[0].view(torch.uint8))
        same_bits(scales[case.rows(batch)], expected[1])
        program.close()

    ranks(2, on_rank)


@pytest.mark.parametrize("max_tokens", [6, nccl.NCCL_EP_AUTO])
def test_high_throughput_with_cached_routing(ranks, max_tokens):
    def on_rank(group):
        case, program = Case(build(group, "ranked")), Program(group, 1, max_tokens)
        expected = case.expected(group.rank)
        counts = torch.zeros_like(expected.counts)
        handle = program.handle(case.ids, {HOST_COUNTER: counts})
        count = program.library.ncclEpHandleGetNumRecvTokens(handle)
        assert count == len(expected.tokens) and torch.equal(counts, expected.counts)

        outputs = {
            TOKENS: program.full(count + 1, 24),
            WEIGHTS: program.full(count + 1, 3, dtype=torch.float32),
            IDS: program.full(count + 1, 3, dtype=torch.int64),
        }
        program.call(
            "ncclEpDispatch", handle, {TOKENS: case.x, WEIGHTS: case.weights, IDS: case.ids}, outputs, {}, False
        )
        cached = program.full(count + 1, 24)
        program.call("ncclEpDispatch", handle, {TOKENS: case.x}, {TOKENS: cached}, {}, True)
        for actual, wanted, unused in [
            (outputs[TOKENS], expected.tokens, 0),
            (cached, expected.tokens, 0),
            (outputs[WEIGHTS], expected.topk_weights, 0),
            (outputs[IDS], expected.topk_ids.long(), -1),
        ]:
            same_bits(actual[:count], wanted)
            assert (actual[count:] == unused).all()

        cached[:count] = case.expert_outputs(group.rank)
        results = {TOKENS: case.x.clone(), WEIGHTS: torch.empty_like(case.weights)}
        program.call("ncclEpCombine", handle, {TOKENS: cached, WEIGHTS: outputs[WEIGHTS]}, results, {}, False)
        case.check_result(results[TOKENS])
        same_bits(results[WEIGHTS], case.weights.where(case.ids >= 0, 0).cpu())
        program.close()

    ranks(2, on_rank)


def test_owned_tensors_go_through_the_callbacks(ranks):
    def on_rank(group):
        live = {}

        def allocate(pointer, size):
            memory = torch.empty(size, dtype=torch.uint8, device=group.device)
            pointer[0], live[memory.data_ptr()] = memory.data_ptr(), memory
            return 0

        free = nccl.ncclEpFreeFn_t(lambda address: live.pop(address) is None)
        program, data = Program(group, 0, 6, nccl.ncclEpAllocFn_t(allocate), free), ctypes.c_void_p()
        functions, owned = program.library._funcs, program.create(TOKENS, torch.bfloat16, (3, 5))
        functions["ncclEpTensorGetData"](owned, ctypes.byref(data))
        assert len(live[data.value]) == 30
        functions["ncclEpTensorDestroy"](program.group, program.create(TOKENS, torch.bfloat16, (3, 5), data))
        assert data.value in live
        functions["ncclEpTensorDestroy"](program.group, owned)
        assert not live
        with pytest.raises(ValueError, match="destroyed"):
            functions["ncclEpTensorGetData"](owned, ctypes.byref(data))
        program.close()

    ranks(1, on_rank)
