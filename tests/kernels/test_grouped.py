import pytest
import torch
from support.backends import only_triton
from support.compiler import A100
from support.tensors import Tensors, assert_rounded, each_dtype, padded

from crossrank import kernels
from crossrank.kernels.gating import SWIGLU
from crossrank.kernels.grouped import reference
from crossrank.toolchain.cuda import cards


def check(make, x, weight, sizes, offsets=None, scales=None, swiglu=False, atol=2e-5):
    """Rows of no expert stay NaN in both results."""
    sizes, offsets = (None if v is None else torch.tensor(v, device=make.device) for v in (sizes, offsets))
    exact = make.nans(*x.shape[:-1], weight.shape[1] // (2 if swiglu else 1))
    reference.grouped_matmul(
        x,
        weight,
        sizes,
        None if offsets is None else offsets[: len(sizes)],
        scales,
        None,
        SWIGLU * swiglu,
        False,
        exact,
    )
    with make.guarded(*exact.shape) as out:
        kernels.grouped_matmul(x, weight, sizes, offsets=offsets, scales=scales, swiglu=swiglu, out=out)
    assert_rounded(out, exact, atol)


@each_dtype
@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("sizes", [[3, 0, 17, 1], [0, 65, 30, 2], [129, 200, 0, 5]], ids=["few", "some", "many"])
def test_rows_in_expert_order(backend, dtype, swiglu, sizes):
    make = Tensors(backend, dtype)
    x, weight = make.normal(sum(sizes) + 2, 141), make.normal(4, 150, 141, scale=0.08)
    check(make, padded(x), padded(weight, 2), sizes, swiglu=swiglu)


@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("sizes", [[3, 17], [65, 30], [129, 250]], ids=["few", "some", "many"])
@pytest.mark.parametrize("depth", [80, 1088])
def test_aligned_rows(backend, swiglu, sizes, depth):
    make = Tensors(backend)
    check(make, make.normal(sum(sizes), depth), make.normal(2, 272, depth, scale=depth**-0.5), sizes, swiglu=swiglu)


@pytest.mark.parametrize(("shape", "fp8"), [((2, 1000, 144), False), ((2, 1000, 144), True), ((150, 144), True)])
def test_large_tiles_in_the_other_layouts(backend, shape, fp8):
    make = Tensors(backend)
    x, scales = make.normal(*shape), 2.0 ** make.integers(-2, 1, *shape[:-1], 2) if fp8 else None
    x = x.to(torch.float8_e4m3fn) if fp8 else x
    check(make, x, make.normal(4, 48, 144, scale=0.1)[::2], [130, 9], scales=scales, swiglu=True)


@pytest.mark.parametrize("swiglu", [False, True])
def test_padded_layout(backend, swiglu):
    make = Tensors(backend)
    x = make.normal(3, 40, 96)
    x[0, 7:], x[1] = torch.nan, torch.nan
    check(make, padded(x), make.normal(3, 46, 96, scale=0.1), [7, 0, 40], swiglu=swiglu)


def test_offsets_leave_gaps(backend):
    make = Tensors(backend)
    check(make, make.normal(30, 96), make.normal(3, 46, 96, scale=0.1), [3, 0, 9], offsets=[0, 8, 16, 30])


@pytest.mark.parametrize(
    ("shape", "sizes", "offsets"),
    [
        ((20, 96), [-4, 15, 2**31 - 1], None),
        ((20, 96), [5, 5, 9], [-3, 100, 16]),
        ((3, 8, 96), [9, -1, 2**31 - 1], None),
        ((0, 96), [0, 0, 0], None),
    ],
)
def test_wrong_sizes_stay_inside_the_tensors(backend, shape, sizes, offsets):
    make = Tensors(backend)
    check(make, make.normal(*shape), make.normal(3, 46, 96, scale=0.1), sizes, offsets)


@each_dtype
@pytest.mark.parametrize("shape", [(2, 19, 300), (30, 300)], ids=["padded", "packed"])
def test_fp8_rows(backend, dtype, shape):
    make = Tensors(backend, dtype)
    x = make.normal(*shape, scale=100).clamp(-448, 448).to(torch.float8_e4m3fn)
    # Scaling by a power of two is exact in every dtype.
    scales = 2.0 ** make.integers(-9, -5, *shape[:-1], 3)
    check(make, x, make.normal(2, 46, 300, scale=0.05), [19, 6], scales=padded(scales))


@only_triton
def test_every_fp8_code_on_a_card_without_fp8(backend, monkeypatch):
    monkeypatch.setattr(cards, "pretended", A100)
    monkeypatch.setattr(cards, "_ask_driver", lambda index: A100)
    codes = torch.arange(256).to(torch.uint8)[:, None].repeat(1, 128).view(torch.float8_e4m3fn)
    inputs = codes, torch.eye(128, dtype=torch.bfloat16)[None], torch.tensor([256]), torch.full((256, 1), 0.3)
    x, weight, sizes, scales = (tensor.to(backend.device) for tensor in inputs)
    out = kernels.grouped_matmul(x, weight, sizes, scales=scales)
    torch.testing.assert_close(out.cpu(), (codes.float() * 0.3).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_hundreds_of_experts(backend):
    make = Tensors(backend)
    sizes = [0] * 530
    sizes[3], sizes[511], sizes[512], sizes[529] = 2, 18, 1, 3
    check(make, make.normal(24, 16), make.normal(530, 16, 16), sizes)
