"""A Weight keeps its values through slicing and stacking, and every product with it gives those values' result."""

import pytest
import torch
from support.backends import on_real_devices, only_triton
from support.quantized import Kind, draw
from support.tensors import Tensors, assert_rounded, padded

from crossrank import kernels
from crossrank.kernels import Activation, Weight
from crossrank.kernels.experts import reference as experts
from crossrank.kernels.gating import SWIGLU, gating_of
from crossrank.kernels.grouped import reference as grouped
from crossrank.kernels.lookup import look_up

FP8, MXFP4 = Kind("fp8", (128, 128)), Kind("mxfp4", (1, 32))
INT4, INT8 = Kind("int4", (1, 64), torch.float16, True), Kind("int8", (1, 0), torch.bfloat16)
OTHERS = [
    *(Kind("fp8", block) for block in [(1, 0), (0, 0), (1, 128), (48, 32)]),
    Kind("int4", (1, 128), torch.bfloat16),
    Kind("int8", (1, 32), torch.float16, True),
]
each_format = pytest.mark.parametrize("kind", [FP8, MXFP4, INT4, INT8], ids=str)
each_kind = pytest.mark.parametrize("kind", [FP8, MXFP4, INT4, INT8, *OTHERS], ids=str)
CLAMPED = Activation(alpha=1.702, limit=1.5, up_offset=1.0)


def made(make, kind, *shape, **options):
    drawn = draw(kind, shape, max(shape[-1], 1) ** -0.5, make.generator)
    return drawn.weight(make.device, **options), drawn.values.to(make.device)


def on_a_grid(make, *shape):
    """Rows that rounding to int8 or FP8 leaves as they are: the largest in each chunk, its negative and zeros."""
    signs = make.integers(-1, 2, *shape).float()
    signs[..., ::32] = 1
    sizes = 2.0 ** make.integers(-2, 2, *shape[:-1], -(-shape[-1] // 32)).repeat_interleave(32, -1)[..., : shape[-1]]
    return (signs * sizes).to(make.dtype)


def assert_within_weights_rounding(out, x, values):
    """A GPU rounds each decoded weight to x's dtype, and sums FP8 products to 14 bits."""
    exact, bound = x.float() @ values.T, (x.float().square() @ values.square().T).sqrt()
    assert ((out - exact).abs() <= 2 * torch.finfo(torch.bfloat16).eps * bound + 1e-6).all()


@each_kind
def test_slices_and_stacks_keep_their_values(backend, kind):
    weight, values = made(Tensors(backend), kind, 3, 150, 201)
    assert weight.shape == (3, 150, 201) and weight.format == kind.format
    every = slice(None)
    indices = [every, 1, -1, slice(0, 3, 2), (2, slice(100, 140)), (every, slice(1, None, 2), slice(96, 171))]
    for index in [*indices, (0, slice(0), every), (0, every, slice(160, 160)), (1, slice(128, None), slice(128, None))]:
        assert torch.equal(weight[index].dequantize(), values[index]), index
    stack = Weight.stack([weight[2, 5:25, 64:128], weight[0, 120:140, 96:160]])
    assert torch.equal(stack.dequantize(), torch.stack([values[2, 5:25, 64:128], values[0, 120:140, 96:160]]))
    joined = Weight.cat([weight[:, :7], weight[:, 100:], weight])
    assert torch.equal(joined.dequantize(), torch.cat([values[:, :7], values[:, 100:], values], 1))
    assert torch.equal(weight.to("cpu").dequantize(), values.cpu())


@each_kind
@pytest.mark.parametrize("num_tokens", [2, 7])
def test_float32_activations_are_never_rounded(backend, kind, num_tokens):
    make = Tensors(backend, torch.float32)
    (weight, values), x, bias = made(make, kind, 141, 171), make.normal(num_tokens, 171), make.normal(141)
    with make.guarded(num_tokens, 141) as out:
        kernels.linear(padded(x), weight, bias, out=out)
    assert_rounded(out, x @ values.T + bias)


@each_kind
@pytest.mark.parametrize("num_tokens", [1, 13, 70])
def test_the_fast_paths_are_exact_for_activations_that_fit_8_bits(backend, kind, num_tokens):
    make = Tensors(backend)
    (weight, values), x = made(make, kind, 256, 288), on_a_grid(make, num_tokens, 288)
    out = kernels.linear(x, weight, out_dtype=torch.float32)
    assert_within_weights_rounding(out, x, values)
    if backend.name == "numba":
        assert_rounded(out, x.float() @ values.T)


@each_format
def test_rounding_activations_costs_little_and_can_be_turned_off(backend, kind):
    make = Tensors(backend, torch.float16)
    drawn, x = draw(kind, (48, 256), 1 / 16, make.generator), make.normal(9, 256)
    values = drawn.values.to(make.device)
    exact, rounded = x.float() @ values.T, kernels.linear(x, drawn.weight(make.device), out_dtype=torch.float32)
    assert (rounded - exact).norm() <= (0.03 if kind is FP8 else 0.007) * exact.norm()  # 4 bits of precision, or 8
    unrounded = kernels.linear(x, drawn.weight(make.device, quantize_activations=False), out_dtype=torch.float32)
    assert (unrounded - exact).norm() <= torch.finfo(x.dtype).eps / 2 * exact.norm()


@each_format
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_activation_that_is_not_finite_spoils_only_its_token(backend, kind):
    make = Tensors(backend)
    (weight, _), x = made(make, kind, 32, 128), make.normal(5, 128)
    x[1, 40], x[2, 127], x[3] = torch.nan, torch.inf, 0
    out = kernels.linear(x, weight)
    assert not out[1:3].isfinite().any() and out[[0, 4]].isfinite().all() and not out[3].any()


@each_format
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_grouped_products_with_a_bias_and_a_clamp(backend, kind, layout):
    make = Tensors(backend, torch.float32)
    (weight, values), bias = made(make, kind, 3, 2 * 41, 96), make.normal(3, 2 * 41)
    x, sizes = (
        make.normal(*((30,) if layout == "packed" else (3, 20)), 96),
        torch.tensor([19, 0, 5], device=make.device),
    )
    grouped.grouped_matmul(
        x, values, sizes, None, None, bias, gating_of(CLAMPED), False, exact := make.nans(*x.shape[:-1], 41)
    )
    for each in weight, values:
        with make.guarded(*exact.shape) as out:
            kernels.grouped_matmul(x, each, sizes, bias=bias, activation=CLAMPED, out=out)
        assert_rounded(out, exact, 2e-5)


@pytest.mark.parametrize("kind", [FP8, INT4], ids=str)
@pytest.mark.parametrize(
    ("shape", "sizes"), [((20,), [3, 9]), ((100,), [70, 9]), ((300,), [9, 200]), ((2, 40), [33, 2])]
)
@pytest.mark.parametrize("arrive_as_fp8", [False, True])
def test_grouped_fast_paths(backend, kind, shape, sizes, arrive_as_fp8):
    make = Tensors(backend)
    (weight, values), x = made(make, kind, 2, 256, 256), on_a_grid(make, *shape, 256)
    sizes, exact = torch.tensor(sizes, device=make.device), make.nans(*shape, 128)
    grouped.grouped_matmul(x, values, sizes, None, None, None, SWIGLU, False, exact)
    scales = 2.0 ** make.integers(-1, 2, *shape, 2) if arrive_as_fp8 else None
    if arrive_as_fp8:
        x = (x / scales.repeat_interleave(128, -1)).to(torch.float8_e4m3fn)
    out = kernels.grouped_matmul(
        x, weight, sizes, scales=scales, swiglu=True, out=make.nans(*exact.shape, dtype=make.dtype)
    )
    torch.testing.assert_close(out.float(), exact, rtol=2**-6, atol=2**-5, equal_nan=True)


@pytest.mark.parametrize(
    "kinds",
    [(FP8, FP8), (MXFP4, MXFP4), (INT4, INT8), (None, INT4), (None, None)],
    ids=lambda kinds: "+".join(map(str, kinds)),
)
@pytest.mark.parametrize(
    ("num_tokens", "dtype"),
    [(1, torch.float32), (9, torch.float32), (1, torch.bfloat16), (40, torch.bfloat16)],
    ids=str,
)
def test_routed_experts_with_biases_and_a_clamp(backend, kinds, num_tokens, dtype):
    make, weights, values = Tensors(backend, dtype), [], []
    for kind, shape in zip(kinds, [(4, 2 * 72, 160), (4, 160, 72)], strict=True):
        weight, exact = made(make, kind, *shape) if kind else [make.normal(*shape, scale=0.1)] * 2
        weights.append(weight), values.append(exact)
    x, ids = make.normal(num_tokens, 160), make.integers(1, 6, num_tokens, 3)
    shares, biases = (
        make.normal(num_tokens, 3, dtype=torch.float32).softmax(1),
        (make.normal(4, 144), make.normal(4, 160)),
    )
    ids[0, 0] = -1
    experts.routed_experts(x, *values, ids, shares, 2, *biases, gating_of(CLAMPED), False, exact := make.nans(*x.shape))
    with make.guarded(*x.shape) as out:
        options = {"up_bias": biases[0], "down_bias": biases[1], "activation": CLAMPED}
        kernels.routed_experts(x, *weights, ids, shares, first_expert=2, out=out, **options)
    bound = 1e-6 if dtype == torch.float32 else 0.04 if FP8 in kinds else 0.01
    assert (out - exact).norm() <= bound * exact.norm()


@each_format
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_a_weight_without_columns_gives_the_bias(backend, kind, num_tokens):
    make = Tensors(backend)
    weight, bias = made(make, kind, 24, 64)[0][:, 64:], make.normal(24)
    assert torch.equal(kernels.linear(make.normal(num_tokens, 0), weight, bias), bias.expand(num_tokens, 24))


@each_format
def test_looking_up_rows(backend, kind):
    make = Tensors(backend, torch.float32)
    (table, values), ids = made(make, kind, 140, 75), torch.tensor([139, 0, -1, 140, 17], device=make.device)
    expected = values[ids.clamp(0, 139)] * ((ids >= 0) & (ids < 140))[:, None] * 3
    assert torch.equal(look_up(ids, table, 3.0, torch.float32), expected)


@pytest.mark.parametrize(
    ("format", "bits", "error"),
    [("int8", 8.5, 0.006), ("fp8", 8.25, 0.028), ("int4", 4.75, 0.081), ("mxfp4", 4.25, 0.12)],
)
def test_quantising(backend, format, bits, error):
    tensor = Tensors(backend).normal(2, 256, 512, scale=0.02)
    tensor[1, 7] = 0
    weight = Weight.quantize(tensor, format)
    assert (weight.dequantize() - tensor).norm() <= error * tensor.float().norm()
    assert weight.nbytes * 8 <= bits * tensor.numel() and not weight[1, 7:8].dequantize().any()
    tensor[0, 3, 40] = torch.nan
    assert Weight.quantize(tensor[0, :9, :77], format).dequantize()[3, 40].isnan()


@on_real_devices
def test_compiled_code_takes_a_weight(backend):
    make = Tensors(backend)
    (weight, _), x = made(make, INT4, 32, 64), make.normal(3, 64)
    compiled = torch.compile(lambda x, weight: kernels.linear(x, weight) + 1, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, weight), kernels.linear(x, weight) + 1)


def test_what_is_refused():
    data, scales, x = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2), torch.ones(1, 64)
    weight = Weight(data, scales, "int4")
    for call, error, message in [
        (lambda: Weight(data, scales, "nf4"), ValueError, "format must be one of"),
        (lambda: Weight(data.char(), scales, "int4"), TypeError, "data must be torch.uint8"),
        (lambda: Weight(data, scales, "int8"), ValueError, r"scales must have shape \[4, 1\]"),
        (lambda: Weight(data, scales, "mxfp4"), TypeError, "scales must be torch.uint8"),
        (lambda: Weight(data, scales, "int8", block=(1, 16)), ValueError, "multiple of 32"),
        (lambda: Weight(data, scales, "int4", columns=62), ValueError, "31 bytes a row"),
        (lambda: Weight(data, scales[:1, :1], "fp8", zeros=data[:1, :1]), ValueError, "zeros go with integers"),
        (lambda: weight[:, 16:], ValueError, "multiple of 32"),
        (lambda: weight[0], IndexError, "ascending slices"),
        (lambda: Weight.cat([weight, Weight(data, scales.half(), "int4")]), ValueError, "differ in"),
        (lambda: kernels.linear(x[:, :32], weight), ValueError, r"weight must have shape \[\*, 32\]"),
        (
            lambda: kernels.grouped_matmul(
                x, Weight.stack([weight]), torch.ones(1).int(), activation=Activation("gelu")
            ),
            ValueError,
            "expert_mlp takes",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@only_triton
def test_many_rows_that_go_to_the_library(backend):
    """It takes rows by fours, and writes some columns of a wider tensor."""
    make = Tensors(backend)
    (weight, values), x, out = (
        made(make, FP8, 256, 512),
        on_a_grid(make, 515, 512),
        make.nans(515, 272, dtype=make.dtype),
    )
    kernels.linear(x, weight, out=out[:, :256])
    torch.testing.assert_close(out[:, :256].float(), x.float() @ values.T, rtol=2**-8, atol=2**-7)
    assert out[:, 256:].isnan().all()
