"""Each public function gets, in each place, every kind of tensor that it can't use. It raises, and sends nothing."""

import inspect
import warnings

import pytest
import torch
import torch.distributed as dist
from support.backends import on_real_devices, only_numba
from support.process_group import on_backend
from support.unusable import KINDS, negated

import crossrank as cr
from crossrank import kernels as k
from crossrank.compat import ex_engine

pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


class Maker:
    """Seeded tensors, of which the one with a given number is spoiled."""

    def __init__(self, device, number=None, spoil=None):
        self.count, self._device, self._number, self._spoil = 0, device, number, spoil
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape):
        return self._next(torch.rand(shape, generator=self._generator))

    def ints(self, values):
        return self._next(torch.tensor(values, dtype=torch.int32))

    def bytes(self, *shape):
        return self._next(torch.randint(256, shape, generator=self._generator, dtype=torch.uint8))

    def _next(self, x):
        self.count += 1
        return self._spoil(x.to(self._device)) if self.count - 1 == self._number else x.to(self._device)


def cache(t):
    return t(2, 16, 1, 16)


LOCAL_CALLS = {
    "act_and_mul": lambda t: k.act_and_mul(t(2, 32), out=t(2, 16)),
    "add_rms_norm": lambda t: k.add_rms_norm(t(2, 16), t(2, 16), t(16), 1e-6, out=t(2, 16)),
    "block_copy": lambda t: k.block_copy([cache(t), cache(t)], t.ints([0]), t.ints([1])),
    "cache_write": lambda t: k.cache_write(t(2, 1, 16), t(2, 1, 16), cache(t), cache(t), t.ints([0, 5])),
    "causal_conv": lambda t: k.causal_conv(t(3, 16), t(16, 4), t(1, 16, 3), t.ints([0, 3]), slots=t.ints([0])),
    "causal_conv_step": lambda t: k.causal_conv_step(t(1, 16), t(16, 4), t(1, 16, 3), out=t(1, 16)),
    "combine_rows": lambda t: k.combine_rows(t(4, 16), t.ints([[0, 1], [2, 3]]), t(2, 2), out=t(2, 16)),
    "delta_gates": lambda t: k.delta_gates(t(2, 2), t(2, 2), t(2), t(2)),
    "delta_rule": lambda t: k.delta_rule(
        t(3, 1, 16), t(3, 1, 16), t(3, 2, 16), t(3, 2), t(3, 2), t(1, 2, 16, 16), t.ints([0, 3])
    ),
    "delta_rule_step": lambda t: k.delta_rule_step(t(1, 64), t(1, 2), t(1, 2), t(2), t(2), t(1, 2, 16, 16)),
    "expand_rows": lambda t: k.expand_rows(t(2, 16), t.ints([3, 0, 1, 2]), 2, out=t(4, 16)),
    "expert_index": lambda t: k.expert_index(t.ints([[0, 1], [1, 2]]), 3),
    "expert_mlp": lambda t: k.expert_mlp(
        t(1, 16), t(2, 32, 16), t(2, 16, 16), t.ints([[1, 0]]), t(1, 2), up_bias=t(2, 32), down_bias=t(2, 16)
    ),
    "gated_rms_norm": lambda t: k.gated_rms_norm(t(2, 16), t(2, 16), t(16), 1e-6),
    "gather_weights": lambda t: k.gather_weights(t(2, 4, 16), t.ints([1]), out=t(1, 4, 16)),
    "grouped_matmul": lambda t: k.grouped_matmul(t(3, 16), t(2, 16, 16), t.ints([1, 2]), offsets=t.ints([0, 1])),
    "latent_decode": lambda t: k.latent_decode(
        t(1, 2, 16), t(2, 16, 16), t.ints([[1]]), t.ints([3]), latent_size=12, scale=1.0, lse=t(1, 2)
    ),
    "latent_prefill": lambda t: k.latent_prefill(
        t(2, 2, 16), t(2, 16, 16), t.ints([[1]]), t.ints([3]), t.ints([0, 2]), latent_size=12, scale=1.0
    ),
    "latent_rotary_and_cache": lambda t: k.latent_rotary_and_cache(
        t.ints([1]), t(1, 2, 4), t(1, 16), t(4, 4), t(2, 16, 16), t.ints([1]), weight=t(12), out=t(1, 2, 4)
    ),
    "linear": lambda t: k.linear(t(2, 16), t(16, 16), t(16), out=t(2, 16)),
    "pack_pages": lambda t: k.pack_pages([cache(t)], t.ints([1]), out=t(1, 1, 16, 1, 16)),
    "paged_decode": lambda t: k.paged_decode(
        t(1, 2, 16), cache(t), cache(t), t.ints([[1]]), t.ints([3]), gate=t(1, 2, 16), sinks=t(2), lse=t(1, 2)
    ),
    "paged_gather": lambda t: k.paged_gather(cache(t), cache(t), t.ints([1]), 3),
    "paged_prefill": lambda t: k.paged_prefill(
        t(2, 2, 16), cache(t), cache(t), t.ints([[1]]), t.ints([3]), t.ints([0, 2]), out=t(2, 2, 16)
    ),
    "qk_map": lambda t: k.qk_map(t(2, 1, 16), t(2, 1, 16), 2),
    "rms_norm": lambda t: k.rms_norm(t(2, 16), t(16), 1e-6, out=t(2, 16)),
    "rotary_and_cache": lambda t: k.rotary_and_cache(
        t.ints([1]), t(1, 2, 16), t(1, 1, 16), t(1, 1, 16), t(4, 16), cache(t), cache(t), t.ints([1]), q_weight=t(16)
    ),
    "rotary_embedding": lambda t: k.rotary_embedding(t.ints([1]), t(1, 2, 16), t(1, 1, 16), t(4, 16)),
    "route": lambda t: k.route(t(2, 16), t(4, 16), 2, bias=t(4), logit_bias=t(4)),
    "routed_experts": lambda t: k.routed_experts(t(1, 16), t(2, 32, 16), t(2, 16, 16), t.ints([[1, 0]]), t(1, 2)),
    "router_topk": lambda t: k.router_topk(t(1, 4), 2, out=(t(1, 2), t.ints([[0, 0]]))),
    "unpack_pages": lambda t: k.unpack_pages(t(1, 1, 16, 1, 16), [cache(t)], t.ints([1])),
    "Weight": lambda t: k.Weight(t.bytes(16, 32), t(16, 1), "int8", zeros=t.bytes(16, 1)).dequantize(),
    "Weight.quantize": lambda t: k.Weight.quantize(t(16, 32), "int4").dequantize(),
    "encode_fp8": lambda t: cr.decode_fp8(cr.encode_fp8(t(4), "e5m2")),
    "decode_fp8": lambda t: cr.decode_fp8(t(4).view(torch.uint8), "e4m3b15"),
}
GROUP_CALLS = {
    "all_gather": lambda t, g: cr.all_gather(t(4), g, out=t(8)),
    "all_gather_matmul": lambda t, g: cr.all_gather_matmul(t(2, 16), t(16, 16), g, out=t(4, 16)),
    "all_reduce": lambda t, g: cr.all_reduce(t(4), g),
    "all_reduce with out": lambda t, g: cr.all_reduce(t(4), g, out=t(4)),
    "all_reduce_rms_norm": lambda t, g: cr.all_reduce_rms_norm(t(2, 16), t(2, 16), t(16), 1e-6, g),
    "all_to_all": lambda t, g: cr.all_to_all(t(4), g, out=t(4)),
    "broadcast": lambda t, g: cr.broadcast(t(4), g, 0),
    "gather": lambda t, g: cr.gather(t(4), g, 0),
    "matmul_all_reduce": lambda t, g: cr.matmul_all_reduce(t(2, 16), t(16, 16), g, out=t(2, 16)),
    "matmul_reduce_scatter": lambda t, g: cr.matmul_reduce_scatter(t(2, 16), t(16, 16), g),
    "recv": lambda t, g: cr.recv(t(4), g, 0) if g.rank else cr.send(t(4), g, 1),
    "reduce": lambda t, g: cr.reduce(t(4), g, 0),
    "reduce_scatter": lambda t, g: cr.reduce_scatter(t(4), g, out=t(2)),
    "scatter": lambda t, g: cr.scatter(torch.ones(4, device=g.device), g, 0, out=t(2)),
    "sendrecv": lambda t, g: cr.sendrecv(t(4), t(4), g, 1 - g.rank, 1 - g.rank),
}


def try_every_kind(name, call, device, kinds=KINDS):
    for _ in range(3):  # after which the call is a repeat
        expected = call(maker := Maker(device))
    for number in range(maker.count):
        for kind, spoil in kinds.items():
            with pytest.raises((TypeError, ValueError)):
                call(Maker(device, number, spoil))
                pytest.fail(f"{name} took {kind} as tensor {number}")
        try:
            result = call(Maker(device, number, negated))
        except (TypeError, ValueError):
            continue
        torch.testing.assert_close(result, expected, msg=f"{name}, with a negated view as tensor {number}")


def test_no_public_function_is_left_out():
    functions = {name for name in cr.__all__ if inspect.isfunction(getattr(cr, name))}
    assert {*k.__all__, *functions} - {*LOCAL_CALLS, *GROUP_CALLS} == {
        "Activation",
        "barrier",
        "init",
        "launch",
        "send",
    }


@on_real_devices
@pytest.mark.parametrize("name", [name for name in LOCAL_CALLS if name != "decode_fp8"])
def test_functions_of_one_process(backend, name):
    try_every_kind(name, LOCAL_CALLS[name], backend.device)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_fp8(kind):
    with pytest.raises((TypeError, ValueError)):
        cr.decode_fp8(KINDS[kind](torch.ones(4, dtype=torch.uint8)), "e4m3b15")


def misuse_group(group):
    warnings.filterwarnings("ignore", ".*nested tensors")
    for name, call in GROUP_CALLS.items():
        try_every_kind(name, lambda t, call=call: call(t, group), group.device)
    for mode in "low_latency", "high_throughput":
        ep = cr.ExpertParallel(group, num_experts=2, hidden=16, top_k=1, max_tokens=2, mode=mode, dtype=torch.float32)

        def dispatch(t, ep=ep):
            batch = ep.dispatch(t(2, 16), t.ints([[0], [1]]), t(2, 1))
            return ep.combine(batch.tokens, batch)

        def combine(t, ep=ep):
            good = Maker(group.device)
            batch = ep.dispatch(good(2, 16), good.ints([[0], [1]]), good(2, 1))
            return ep.combine(t(*batch.tokens.shape), batch, out=t(2, 16))

        def layer(t, ep=ep):
            with torch.no_grad():
                return cr.ExpertParallelMoE(ep, t(2, 16), t(1, 32, 16), t(1, 16, 16))(t(2, 16))

        for call in dispatch, combine, layer:
            try_every_kind(call.__name__, call, group.device)
    assert cr.all_reduce(torch.ones(1, device=group.device), group) == 2


@on_real_devices
def test_functions_of_a_group(ranks):
    ranks(2, misuse_group)


def misuse_backend(rank, size, device):
    from torch.distributed.tensor import Replicate, distribute_tensor

    warnings.filterwarnings("ignore", ".*nested tensors")
    calls = {
        "all_reduce": lambda t: dist.all_reduce(t(4), dist.ReduceOp.MAX),
        "all_gather": lambda t: dist.all_gather([t(4), t(4)], t(4)),
        "reduce_scatter": lambda t: dist.reduce_scatter(t(2), [t(2), t(2)], async_op=True).wait(),
        "all_to_all": lambda t: dist.all_to_all([t(2), t(2)], [t(2), t(2)]),
        "send": lambda t: dist.recv(t(4), 0) if rank else dist.send(t(4), 1),
    }
    for name, call in calls.items():
        try_every_kind(name, call, device, {kind: spoil for kind, spoil in KINDS.items() if kind != "a list"})
    mesh = dist.device_mesh.init_device_mesh("cpu", (size,))
    x = distribute_tensor(torch.ones(2, 4), mesh, [Replicate()])
    with cr.Group.from_process_group(dist.group.WORLD, device="cpu") as group:
        for call in lambda: cr.all_reduce(x, group), lambda: k.act_and_mul(x), lambda: dist.all_reduce(x):
            with pytest.raises(TypeError, match="DTensor"):
                call()


@only_numba
def test_the_backend_and_a_real_dtensor(ranks):
    ranks(2, on_backend(misuse_backend))


def test_ex_engines_functions():
    modules = [getattr(ex_engine, name) for name in ex_engine.__all__]
    for function in [getattr(module, name) for module in modules for name in module.__all__]:
        for kind in KINDS.keys() - {"a list"}:
            with pytest.raises((TypeError, ValueError), match="argument 1"):
                function(KINDS[kind](torch.ones(2, 16)))


def test_a_compiled_kernel_checks_the_real_tensor():
    torch.compiler.reset()
    compiled = torch.compile(k.act_and_mul, fullgraph=True, backend="eager")
    compiled(torch.ones(2, 32))
    with pytest.raises(TypeError, match="freed"):
        compiled(KINDS["freed"](torch.ones(2, 32)))


def pass_a_parameter(group):
    for name, call in GROUP_CALLS.items():
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("error")
            for _ in range(3):
                call(Maker(group.device, 0, torch.nn.Parameter), group)
        with pytest.warns(UserWarning, match="record no gradient") as caught:
            call(Maker(group.device, 0, torch.nn.Parameter), group)
        assert caught[0].filename == call.__code__.co_filename, name
    torch.compiler.reset()
    compiled = torch.compile(lambda x: cr.all_reduce(x * 2, group), fullgraph=True, backend="eager")
    with pytest.warns(UserWarning, match="record no gradient"):
        compiled(torch.ones(2, device=group.device, requires_grad=True))


@on_real_devices
def test_a_tensor_that_requires_a_gradient_is_warned_of(backend, ranks):
    ranks(2, pass_a_parameter)
    with pytest.warns(UserWarning, match="x requires a gradient"):
        k.act_and_mul(torch.ones(2, 32, device=backend.device, requires_grad=True))
