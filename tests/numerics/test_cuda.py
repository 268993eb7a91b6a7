"""The Triton device functions."""

import pytest
import torch
import triton
import triton.language as tl
from support.backends import only_triton
from support.compiler import H100, compile_for
from support.numbers import RULES, assert_same_bits, awkward, overflow_is_expected
from support.word_fold import fold_words

from crossrank.numerics import reference
from crossrank.numerics.cuda import dot, narrow, widen
from crossrank.numerics.fold import fold
from crossrank.numerics.formats import BFLOAT16, E4M3FN, FLOAT16, FLOAT32, FORMATS, rule_for

pytestmark = [only_triton, overflow_is_expected]


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_every_rule_on_packed_words(backend, format):
    rows = awkward(format, 5 * 16384, seed=0).view(5, -1)
    for rule in (rule for rule in RULES if rule.src is format):
        for count in (2, 5):
            result = fold_words(rows[:count].to(backend.device), rule, 4096 if backend.interpreted else 256)
            assert_same_bits(result, reference.fold(list(rows[:count]), rule), format, rule.code)


@triton.jit
def convert(src_ptr, dst_ptr):
    index = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(dst_ptr + index, narrow(widen(tl.load(src_ptr + index)), dst_ptr.dtype.element_ty))


@pytest.mark.parametrize("format", [FLOAT16, BFLOAT16, E4M3FN], ids=str)
def test_widen_and_narrow(backend, format):
    for src, dst in (format, FLOAT32), (FLOAT32, format):
        x, out = awkward(src, 8192, seed=1), torch.empty(8192, dtype=dst.dtype, device=backend.device)
        convert[(2,)](x.to(backend.device), out)
        assert_same_bits(out, reference.encode(reference.decode(x, src), dst), dst)


@triton.jit
def square(src_ptr, dst_ptr):
    index = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(src_ptr + index)
    tl.store(dst_ptr + index, dot(x, x, widen(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_dot_accumulates_in_float32(backend, dtype):
    x = torch.randn(32, 32, generator=torch.Generator().manual_seed(0)).to(backend.device, dtype)
    out = torch.empty(32, 32, device=backend.device)
    square[(1,)](x, out)
    torch.testing.assert_close(out.double(), x.double() @ x.double() + x.double(), rtol=0, atol=2e-5)


def test_sm90_uses_the_hardware_conversions(backend):
    expected = {
        torch.bfloat16: "cvt.rn.bf16x2.f32",
        torch.float16: "cvt.rn.f16x2.f32",
        torch.float8_e4m3fn: "cvt.rn.satfinite.e4m3x2.f32",
        torch.float8_e5m2: "cvt.rn.satfinite.e5m2x2.f32",
    }

    def launch():
        for dtype in expected:
            fold_words(torch.empty(2, 1024, dtype=dtype), rule_for(dtype, "avg"), 256)
        x = torch.empty(64, dtype=torch.bfloat16)
        fold([x, x], torch.empty(64), rule_for(x.dtype, "sum").partial())

    *on_words, on_elements = compile_for(H100, launch)
    for kernel, instruction in zip(on_words, expected.values(), strict=True):
        assert instruction in kernel.ptx and "div.rn.f32" in kernel.ptx
        assert ".ftz" not in kernel.ptx and "fma." not in kernel.ptx
    assert "ld.global.v4" in on_elements.ptx or "ld.global.v2" in on_elements.ptx
