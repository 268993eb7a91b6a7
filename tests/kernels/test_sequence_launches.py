"""The rotary, cache, attention, conv and delta-rule operations when compiled, replayed, and far into a large tensor."""

import pytest
import torch
from support.backends import only_numba, only_triton
from support.compiler import H100, compile_for
from support.sequences import Maker, assert_same

from crossrank import kernels
from crossrank.toolchain.cpu.tape import Tape


def attention_inputs(make, num_tokens, heads=4, size=16, num_pages=4):
    qkv, caches = make.normal(num_tokens, 2 * heads + 4, size), make.normal(2, num_pages, 64, 2, size)
    table = make.ints([[num_pages - 1, 0]] * num_tokens)
    positions = torch.arange(num_tokens, device=make.device)
    tables = (
        make.normal(num_tokens, size // 4, dtype=torch.float32),
        make.normal(size),
        table,
        make.starts([num_tokens]),
    )
    return qkv, *caches, positions, positions + (num_pages - 1) * 64, *tables


def attention_layer(qkv, k_cache, v_cache, positions, slots, cos_sin, weight, table, starts):
    (q, gate), k, v = qkv[:, :-4].chunk(2, 1), qkv[:, -4:-2], qkv[:, -2:]
    kernels.rotary_embedding(positions, q, k, cos_sin)
    kernels.cache_write(k, v, k_cache, v_cache, slots)
    kernels.rotary_and_cache(positions, q, k, v, cos_sin, k_cache, v_cache, slots, q_weight=weight, k_weight=weight)
    kernels.block_copy([k_cache, v_cache], table[0, :1], table[0, 1:])
    return (
        kernels.paged_decode(q, k_cache, v_cache, table, positions.int() + 1, gate=gate),
        kernels.paged_prefill(q, k_cache, v_cache, table[:1], starts[1:], starts, gate=gate),
        *kernels.paged_gather(k_cache, v_cache, table[0], 70),
        kernels.unpack_pages(kernels.pack_pages([k_cache, v_cache], table[0]), [v_cache, k_cache], table[0])[0][0],
    )


def latent_inputs(make, num_tokens):
    qkv, k_cache, _, positions, slots, _, weight, table, starts = attention_inputs(make, num_tokens)
    cos_sin = make.normal(num_tokens, 4, dtype=torch.float32)
    return qkv, k_cache[:, :, 0], k_cache.clone(), positions, slots, cos_sin, weight, table, starts


def latent_and_windowed_layer(qkv, cache, k_cache, positions, slots, cos_sin, weight, table, starts):
    q, sight = qkv[:, 1:5], {"window": 2, "sinks": weight[:4]}
    return (
        kernels.latent_rotary_and_cache(positions, q[..., 12:], qkv[:, 0], cos_sin, cache, slots, weight=weight[:12]),
        kernels.latent_decode(q, cache, table, positions.int() + 1, latent_size=12, scale=0.3),
        kernels.latent_prefill(q, cache, table[:1], starts[1:], starts, latent_size=12, scale=0.3),
        kernels.paged_decode(q, k_cache, k_cache, table, positions.int() + 1, **sight),
        kernels.paged_prefill(q, k_cache, k_cache, table[:1], starts[1:], starts, **sight),
    )


def delta_inputs(make, num_tokens, heads=2, size=16, num_slots=None):
    num_slots, channels = num_slots or num_tokens, 2 * heads * size
    states = make.normal(num_slots, 3, channels).transpose(1, 2), make.normal(num_slots, heads, size, size).float()
    slots = num_slots - 1 - torch.arange(num_tokens, device=make.device).int()
    weights = make.normal(channels, 4), make.normal(heads), make.normal(heads)
    return make.normal(num_tokens, channels + 2 * heads), *states, slots, *weights, make.starts([num_tokens])


def delta_layer(projected, conv_state, state, slots, weight, a_log, dt_bias, starts):
    _, heads, size, _ = state.shape
    x, b, a = projected.split([len(weight), heads, heads], 1)
    qkv = kernels.causal_conv(x, weight, conv_state, starts, slots=slots[:1])
    q, k, v = qkv.unflatten(1, (-1, size)).split([heads // 2, heads // 2, heads], 1)
    beta, log_alpha = kernels.delta_gates(b, a, a_log, dt_bias, log=True)
    whole = kernels.delta_rule(q, k, v, beta, log_alpha, state, starts, slots=slots[:1])
    qkv = kernels.causal_conv_step(x, weight, conv_state, slots=slots)
    return whole, kernels.delta_rule_step(qkv, b, a, a_log, dt_bias, state, slots=slots), kernels.qk_map(q, k, heads)


layers = pytest.mark.parametrize(
    ("layer", "make_inputs"),
    [(attention_layer, attention_inputs), (latent_and_windowed_layer, latent_inputs), (delta_layer, delta_inputs)],
    ids=["attention", "latent", "delta"],
)
native = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def copies(tensors):
    return [tensor.clone() for tensor in tensors]


@layers
@native
def test_torch_compile_gives_the_same_bits(device, layer, make_inputs):
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs = copies(make_inputs(Maker(device, torch.bfloat16), 3))
    expected_inputs = copies(inputs)
    assert_same(compiled(*inputs), layer(*expected_inputs))
    assert_same(inputs, expected_inputs)


def check_replay(make, layer, make_inputs, record):
    inputs = make_inputs(make, 3)
    replay, results = record(lambda: layer(*inputs))
    new_inputs = make_inputs(make, 3)
    for old, new in zip(inputs, new_inputs, strict=True):
        old.copy_(new)
    replay()
    assert_same(results, layer(*new_inputs))
    assert_same(inputs, new_inputs)


@layers
@only_numba
def test_a_tape_replays_with_new_inputs(backend, layer, make_inputs):
    def record(step):
        with Tape().record() as tape:
            return tape.replay, step()

    check_replay(Maker("cpu", torch.bfloat16), layer, make_inputs, record)


@layers
@pytest.mark.gpu
def test_a_cuda_graph_replays_with_new_inputs(layer, make_inputs):
    def record(step):
        step()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            return graph.replay, step()

    check_replay(Maker("cuda", torch.bfloat16), layer, make_inputs, record)


def far_apart(tensor):
    """The same values, with the last row more than 2^31 elements after the first. The gaps are never touched."""
    stride = (2**31 // (len(tensor) - 1) // 16 + 1) * 16
    row = tensor[0].clone()
    storage = tensor.new_empty(stride * (len(tensor) - 1) + row.numel())
    return storage.as_strided(tensor.shape, (stride, *row.stride())).copy_(tensor)


@layers
@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1, 2], ids=["tokens", "first state", "second state"])
def test_offsets_past_two_to_the_31(backend, layer, make_inputs, index):
    inputs = make_inputs(Maker(backend.device, torch.bfloat16), 3)
    spread_out = copies(inputs)
    spread_out[index] = far_apart(inputs[index])
    assert_same(layer(*spread_out), layer(*inputs))
    assert_same(spread_out, inputs)


@only_triton
def test_real_shapes_compile_for_sm90_once_for_all_token_counts(backend):
    def launch():
        make = Maker("cpu", torch.bfloat16)
        for num_tokens in (1, 16, 37):
            attention_layer(*attention_inputs(make, num_tokens, heads=16, size=256, num_pages=num_tokens + 1))
            delta_layer(*delta_inputs(make, num_tokens, heads=32, size=128))

    compiled = compile_for(H100, launch)
    names = [kernel.name for kernel in compiled if kernel.name != "_copy_pages"]
    assert len(set(names)) == 12
    assert sorted(names) == sorted([*set(names), "_conv"])  # the step and the ragged form
    for kernel in compiled:
        assert ("wgmma" in kernel.ptx) == (kernel.name in ("_prefill_by_roles", "_prepare", "_scan"))
        assert ("cp.async" in kernel.ptx) >= (kernel.name in ("_prefill_by_roles", "_decode_parts", "_scan"))
