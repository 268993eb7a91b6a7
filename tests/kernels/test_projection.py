"""One token's joined launch gives what the separate kernels give."""

import pytest
import torch
from support.backends import only_triton
from support.tensors import Tensors, assert_rounded, each_dtype

from crossrank import kernels
from crossrank.kernels.projection import AddedNorm, can_project, project

pytestmark = only_triton


@each_dtype
@pytest.mark.parametrize("invariant", [False, True])
def test_the_sum_and_its_norm_come_first(backend, dtype, invariant):
    make = Tensors(backend, dtype)
    shapes = [(5, 72), (257, 2048), (2200, 2880), (2048, 4096), (2200, 1000), (1500, 2200)]
    for height, depth in shapes[:1] if backend.interpreted else shapes:
        x, residual, factor = make.normal(1, depth), make.normal(1, depth), make.normal(depth)
        weight, bias = make.normal(height, depth, scale=depth**-0.5), make.normal(height)
        total, normed = make.nans(2, 1, depth, dtype=dtype)
        norm, upcoming = AddedNorm(residual, factor, 1e-6, 1.0, total, normed), make.normal(1000, 1000)
        if not can_project(x, weight, invariant):
            assert invariant and (dtype == torch.float32 or depth > 2048 or height > 2048)
            continue
        y = project(x, weight, bias, norm=norm, upcoming=upcoming, out_dtype=torch.float32, invariant=invariant)
        apart = kernels.add_rms_norm(x, residual, factor, 1e-6, offset=1.0)
        assert torch.equal(total, residual)
        assert_rounded(normed, kernels.rms_norm(total.float(), factor, 1e-6, offset=1.0))
        assert_rounded(y, normed.float() @ weight.float().T + bias, 2e-5)
        if invariant:
            assert torch.equal(normed, apart)
            assert torch.equal(y, kernels.linear(apart, weight, bias, out_dtype=torch.float32, invariant=True))
            assert torch.equal(y, project(apart, weight, bias, out_dtype=torch.float32, invariant=True))


def test_it_refuses_what_it_cannot_do(backend):
    make = Tensors(backend)
    x, weight = make.normal(2, 64), make.normal(8, 64)
    assert can_project(x[:1], weight) and not can_project(x[:1], kernels.Weight.quantize(weight, "int8"))
    assert not can_project(x[:1], weight[:1].expand(1 << 20, -1), invariant=True)
    with pytest.raises(ValueError, match="one token"):
        project(x, weight, norm=AddedNorm(x, x[0], 1e-6, 0.0, x, x))
