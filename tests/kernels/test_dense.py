import pytest
import torch
from support.tensors import Tensors, assert_rounded, each_dtype, padded, transposed

from crossrank import kernels
from crossrank.kernels.dense import reference


def expected(make, x, weight, bias=None):
    exact = make.nans(*x.shape[:-1], len(weight))
    reference.linear(x, weight, bias, False, exact)
    return exact


@each_dtype
@pytest.mark.parametrize("num_tokens", [1, 2, 17, 130])
def test_linear_at_odd_sizes(backend, dtype, num_tokens):
    make = Tensors(backend, dtype)
    x, weight, bias = make.normal(num_tokens, 301), make.normal(67, 301, scale=0.05), make.normal(67)
    with make.guarded(num_tokens, 67) as out:
        kernels.linear(padded(x), padded(weight, 2), bias, out=out)
    assert_rounded(out, expected(make, x, weight, bias))


@pytest.mark.parametrize(
    ("num_tokens", "width", "depth"), [(1, 9, 9000), (15, 9, 2048), (16, 33, 301), (70, 33, 301), (1100, 70, 64)]
)
def test_float32_output_is_unrounded(backend, num_tokens, width, depth):
    make = Tensors(backend)
    x, weight = make.normal(num_tokens, depth), make.normal(width, depth, scale=depth**-0.5)
    bias = make.normal(width)
    out = kernels.linear(x, weight, bias, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_rounded(out, expected(make, x, weight, bias))


@pytest.mark.parametrize("shape", [(0, 32), (32,), (2, 3, 32), (1, 0), (3, 0), (70, 32)])
def test_any_shape_with_a_transposed_parameter(backend, shape):
    make = Tensors(backend)
    x, weight, bias = make.normal(*shape), make.normal(5, shape[-1]), make.normal(5)
    assert_rounded(kernels.linear(x, torch.nn.Parameter(transposed(weight)), bias), expected(make, x, weight, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("num_tokens", [1, 2, 64])
@pytest.mark.parametrize(("width", "depth"), [(12352, 2048), (2048, 4096), (49155, 1024)])
def test_model_shapes(num_tokens, width, depth):
    torch.manual_seed(0)
    x = torch.randn(num_tokens, depth, dtype=torch.bfloat16, device="cuda")
    weight = torch.randn(width, depth, dtype=torch.bfloat16, device="cuda") / 64
    assert_rounded(kernels.linear(x, weight), (x.double() @ weight.double().T).float(), atol=5e-5)
