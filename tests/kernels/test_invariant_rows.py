"""A token's bits don't depend on the other tokens and heads in a call, on strides, or on where a sequence is cut."""

import itertools

import pytest
import torch
from support.backends import only_numba, only_triton
from support.compiler import H100, compile_for, launched_by
from support.sequences import Maker, assert_rounded, assert_same

from crossrank import kernels
from crossrank.kernels.delta import reference

# float32 shows the differences that rounding to bfloat16 mostly hides.
both_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)


def sized(backend, small, real):
    return real if backend.device == "cuda" else small


def misaligned(x):
    """A copy with odd strides, from an odd element on."""
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 1 + x.shape[-1] % 2)[..., 1 : 1 + x.shape[-1]].copy_(x)


def copied(x):
    return x.clone(memory_format=torch.contiguous_format)


def check_tokens(function, *inputs):
    """`function` returns tensors with a row for each token, and may change its inputs."""
    count, whole = len(inputs[0]), function(*map(copied, inputs))
    assert all(result.isfinite().all() for result in whole)
    for span, layout in [
        (slice(count - 1, count), copied),
        (slice(1, 3), copied),
        (slice(count // 2, count), copied),
        (slice(0, count), misaligned),
    ]:
        assert_same(function(*(layout(x[span]) for x in inputs)), [result[span] for result in whole])
    return whole


@both_dtypes
def test_norms(backend, dtype):
    make = Maker(backend.device, dtype)
    for width in sized(backend, [46, 1030], [1024, 2880, 20000]):
        (x, residual), weight = make.normal(2, sized(backend, 5, 2051), width), make.normal(width)

        def add_and_norm(x, residual, weight=weight):
            return kernels.add_rms_norm(x, residual, weight, 1e-6), residual

        normed, total = check_tokens(add_and_norm, x, residual)
        assert_same(kernels.rms_norm(total, weight, 1e-6), normed)
        assert_same(kernels.rms_norm(misaligned(total), misaligned(weight), 1e-6), normed)


@both_dtypes
def test_gated_norm(backend, dtype):
    make, shape = Maker(backend.device, dtype), sized(backend, (5, 6, 46), (2051, 32, 128))
    (x, gate), weight = make.normal(2, *shape), make.normal(shape[2])
    (whole,) = check_tokens(lambda x, gate: [kernels.gated_rms_norm(x, gate, weight, 1e-6)], x, gate)
    for heads in slice(1, 2), slice(3, 6):
        assert_same(kernels.gated_rms_norm(copied(x[:, heads]), gate[:, heads], weight, 1e-6), whole[:, heads])


@both_dtypes
@pytest.mark.parametrize("neox", [True, False])
def test_rotary_and_cache(backend, dtype, neox):
    make, (count, num_heads) = Maker(backend.device, dtype), sized(backend, (4, 4), (2051, 32))
    size, rotated = sized(backend, (46, 20), (128, 128) if neox else (256, 64))
    q, (k, v), weights = make.normal(count, num_heads, size), make.normal(2, count, 4, size), make.normal(2, size)
    options = {"q_weight": weights[0], "k_weight": weights[1], "offset": 1.0, "neox": neox}

    def rotate(q, k, v, cos_sin):
        caches, places = make.nans(2, len(q), 1, *k.shape[1:]), torch.arange(len(q), device=q.device)
        return kernels.rotary_and_cache(places, q, k, v, cos_sin, *caches, places, **options), *caches[:, :, 0]

    cos_sin = make.normal(count, rotated, dtype=torch.float32)
    whole = check_tokens(rotate, q, k, v, cos_sin)
    for q_heads, kv_heads in (slice(3, 4), slice(1, 2)), (slice(2, 4), slice(2, 4)):
        part = rotate(copied(q[:, q_heads]), copied(k[:, kv_heads]), copied(v[:, kv_heads]), cos_sin)
        assert_same(part, [whole[0][:, q_heads], whole[1][:, kv_heads], whole[2][:, kv_heads]])


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh"])
def test_act_and_mul(backend, activation):
    x = Maker(backend.device).normal(sized(backend, 5, 2051), 2, sized(backend, 70, 1536))
    (whole,) = check_tokens(lambda x: [kernels.act_and_mul(x, activation)], x.flatten(1))
    assert_same(kernels.act_and_mul(x[..., 7:42].flatten(1), activation), whole[:, 7:42])


@pytest.mark.parametrize(
    ("width", "options"),
    [(128, {"renormalize": True}), (257, {"num_shared": 1}), (160, {"scoring": "sigmoid", "groups": (8, 3)})],
)
def test_router_topk(backend, width, options):
    make = Maker(backend.device)
    bias = make.normal(width) / 8 if "groups" in options else None
    logits = make.normal(sized(backend, 37, 4099), width)
    check_tokens(lambda logits: kernels.router_topk(logits, 8, bias=bias, scale=2.5, **options), logits)


def test_combine_rows(backend):
    make, (count, width) = Maker(backend.device), sized(backend, (5, 70), (2051, 2048))
    rows, weights = make.normal(count, 8, width), make.normal(count, 8)
    (whole,) = check_tokens(
        lambda rows, weights: [kernels.combine_rows(rows.flatten(0, 1), None, weights)], rows, weights
    )
    order = make.permutation(8 * count)
    assert_same(
        kernels.combine_rows(rows.flatten(0, 1)[order, 7:42], order.argsort().view(-1, 8), weights), whole[:, 7:42]
    )


def check_cuts(make, run, inputs, state):
    """One fresh sequence: whole, and in pieces that share their calls with another sequence and with padding.

    `run(*inputs, state, starts, slots=, fresh=)` takes one token of each sequence where `starts` is None.
    """
    count, whole_state, cut_state = len(inputs[0]), state.clone(), state.clone()
    whole = run(*inputs, whole_state, make.starts([count]), slots=make.ints([0]), fresh=make.ints([1], torch.bool))
    assert whole.isfinite().all()
    cuts = itertools.pairwise([0, 1, 3, 4, count - 2, count - 1, count])
    for (start, end), layout in zip(cuts, itertools.cycle([copied, misaligned]), strict=False):
        rows = [layout(torch.cat([x[-1:], x[start:end], x[:1]])) for x in inputs]
        starts = None if end == start + 1 and end < count else make.starts([1, end - start, 1])
        fresh = make.ints([0, start == 0, 0], torch.bool)
        assert_same(run(*rows, cut_state, starts, slots=make.ints([0, 1, -1]), fresh=fresh)[1:-1], whole[start:end])
    assert_same(cut_state[1], whole_state[0])
    return whole


@both_dtypes
def test_conv(backend, dtype):
    make, (count, width) = Maker(backend.device, dtype), sized(backend, (17, 70), (2051, 8192))
    x, weight, state = make.normal(count, width), make.normal(width, 4), make.normal(2, 3, width).transpose(1, 2)

    def run(x, state, starts, **options):
        if starts is None:
            return kernels.causal_conv_step(x, weight, state, **options)
        return kernels.causal_conv(x, weight, state, starts, **options)

    whole, own = check_cuts(make, run, [x], state), slice(7, 42)
    part = kernels.causal_conv(x[:, own], weight[own], state.new_zeros(1, 35, 3), make.starts([count]))
    assert_same(part, whole[:, own])


def rule_inputs(make, count, key_heads, heads, key_size, value_size):
    qkv = make.normal(count, 2 * key_heads * key_size + heads * value_size) + 0.5
    a_log = make.normal(heads, dtype=torch.float32) / 2 - 3
    return qkv, *make.normal(2, count, heads), a_log, make.normal(heads)


@both_dtypes
def test_delta_rule(backend, dtype):
    make, shape = Maker(backend.device, dtype), sized(backend, (8, 2, 2, 20, 6), (2051, 16, 32, 128, 128))
    *inputs, a_log, dt_bias = rule_inputs(make, *shape)
    state = make.normal(2, *shape[2:], dtype=torch.float32)

    def run(qkv, b, a, state, starts, heads=slice(None), **options):
        gates = b[:, heads], a[:, heads], a_log[heads], dt_bias[heads]
        return kernels.delta_rule_step(qkv, *gates, state, starts=starts, invariant=True, **options)

    whole = check_cuts(make, run, inputs, state)
    last = torch.cat([x[:, -1] for x in reference.split_packed(inputs[0], state)], 1)
    part = run(last, *inputs[1:], torch.zeros_like(state[:1, :1]), make.starts(shape[:1]), slice(-1, None))
    assert_same(part, whole[:, -1:])


@both_dtypes
@pytest.mark.parametrize("counts", [None, [3, 1, 0, 2]], ids=["one token", "ragged"])
def test_the_invariant_delta_rule_follows_its_definition(backend, dtype, counts):
    make, shape = Maker(backend.device, dtype), sized(backend, (1, 2, 18, 35), (2, 4, 128, 128))
    counts = counts and [count * sized(backend, 1, 20) for count in counts]
    inputs, starts = rule_inputs(make, sum(counts) if counts else 4, *shape), counts and make.starts(counts)
    state = make.normal(4, *shape[1:], dtype=torch.float32)
    slots, fresh = make.ints([2, -1, 1, 0]), make.ints([0, 0, 0, 1], torch.bool)
    state[0] = torch.nan
    exact, exact_state = make.nans(len(inputs[0]), shape[1], shape[3], dtype=torch.float32), state.clone()
    reference.delta_rule_walk(*inputs, exact_state, slots, starts, fresh, exact)

    options = {"slots": slots, "fresh": fresh, "out": make.nans(*exact.shape), "invariant": starts is None}
    assert_rounded(kernels.delta_rule_step(*inputs, state, starts=starts, **options), exact)
    assert_rounded(state, exact_state)
    assert exact.isfinite().all() and state.isfinite().all()


def token_path(make, count, hidden=2048, heads=32, size=128):
    x, q, weight = make.normal(count, hidden), make.normal(count, heads, size), make.normal(size)
    caches, places = make.normal(2, count, 1, heads, size), torch.arange(count)
    weights, _ = kernels.router_topk(x[:, :128], 8, renormalize=True)
    inputs, starts = rule_inputs(make, count, heads // 2, heads, size, size), make.starts([count])
    return [
        kernels.add_rms_norm(x, x.clone(), x[0], 1e-6),
        kernels.rotary_and_cache(places, q.clone(), q, q, x[:, :size], *caches, places, q_weight=weight),
        kernels.act_and_mul(x),
        kernels.combine_rows(x, places[:, None].expand(-1, 8), weights),
        kernels.causal_conv(x, make.normal(hidden, 4), make.normal(1, hidden, 3), starts),
        kernels.delta_rule_step(*inputs, torch.zeros(1, heads, size, size), starts=starts),
    ]


@only_numba
def test_any_number_of_threads(backend):
    results, before = [], torch.get_num_threads()
    try:
        for num_threads in 1, 3:
            torch.set_num_threads(num_threads)
            results.append(token_path(Maker("cpu"), 131))
    finally:
        torch.set_num_threads(before)
    assert_same(*results)


@only_triton
def test_no_product_is_fused_at_the_compilers_choice(backend):
    launches = launched_by(lambda: token_path(Maker("cpu", torch.bfloat16), 2))
    assert len(launches) == 8 and {fuses for _, fuses in launches} == {False}


@only_triton
def test_written_orders_compile_to_little_work(backend):
    """A layout that gave each thread a whole row, or each level of a sum a barrier, would be right but slow."""
    compiled = {k.name: k.ptx for k in compile_for(H100, lambda: token_path(Maker("cpu", torch.bfloat16), 2))}
    assert compiled["_norm"].count("bar.sync") <= 2
    assert 0 < compiled["_walk"].count("fma.rn.f32") < 128
