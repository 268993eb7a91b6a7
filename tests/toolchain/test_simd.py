import ctypes
import mmap

import pytest
import torch
import torch.nn.functional as F

from crossrank.numerics.pointers import float32s, floats, load, load_all, store, store_all, tagged
from crossrank.toolchain.cpu import simd
from crossrank.toolchain.cpu.jit import jit

DTYPES = torch.bfloat16, torch.float16, torch.float32


@jit
def convert(dst, src, count):
    for i in range(0, count, simd.LANES):
        store(floats(dst), i, count, load(floats(src), i, count))


@jit
def functions(out_ptr, x_ptr, count):
    for i in range(0, count, simd.LANES):
        x, out = load_all(float32s(x_ptr), i), float32s(out_ptr) + i
        store_all(out, 0, simd.exp(x))
        store_all(out, count, simd.sigmoid(x))
        store_all(out, 2 * count, simd.silu(x))
        store_all(out, 3 * count, simd.gelu(x))
        store_all(out, 4 * count, simd.gelu_tanh(x))


def apply_functions(x):
    out = torch.empty(5, len(x))
    functions(out.data_ptr(), x.data_ptr(), len(x))
    return out


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_16_bit_value_and_every_tie_converts_as_in_pytorch(dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    wide = torch.empty(len(values))
    convert(tagged(wide), tagged(values), len(values))
    torch.testing.assert_close(wide, values.float(), rtol=0, atol=0, equal_nan=True)
    ties = wide[1:] / 2 + wide[:-1] / 2
    wide = torch.cat([wide, ties, ties.nextafter(wide[1:]), ties.nextafter(wide[:-1])])
    narrow = torch.empty_like(wide, dtype=dtype)
    convert(tagged(narrow), tagged(wide), len(wide))
    torch.testing.assert_close(narrow, wide.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_tail_touches_nothing_past_its_end(dtype):
    page = torch.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), dtype=dtype).chunk(2)[0]
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.data_ptr() + mmap.PAGESIZE), mmap.PAGESIZE, 0) == 0
    for count in range(1, 35):
        x, back = torch.arange(count, dtype=torch.float32), torch.full((count + 16,), -1.0)
        convert(tagged(page[-count:]), tagged(x), count)
        convert(tagged(back), tagged(page[-count:]), count)
        assert back.tolist() == x.tolist() + [-1] * 16


def test_functions_are_accurate():
    x = torch.cat([torch.linspace(-87, 88.7, 1 << 16), torch.linspace(-9, 9, 1 << 16)])
    exp, sigmoid, silu, gelu, gelu_tanh = apply_functions(x).double()
    x = x.double()
    torch.testing.assert_close(exp, x.exp(), rtol=2**-22, atol=0)
    torch.testing.assert_close(sigmoid, x.sigmoid(), rtol=2**-21, atol=0)
    torch.testing.assert_close(silu, F.silu(x), rtol=2**-21, atol=0)
    torch.testing.assert_close(gelu, F.gelu(x), rtol=2**-20, atol=1e-7)
    torch.testing.assert_close(gelu_tanh, F.gelu(x, approximate="tanh"), rtol=2**-20, atol=1e-7)


@jit
def powers(x_ptr, count):
    for i in range(0, count, simd.LANES):
        store(float32s(x_ptr), i, count, simd.exp2_up_to_0(load(float32s(x_ptr), i, count)))


def test_powers_of_two_up_to_one():
    x, ends = torch.linspace(-126, 0, 1 << 18), torch.tensor([-torch.inf, -3e38, -127, -126.6, -3, 0, torch.nan])
    exact = x.double().exp2()
    powers(x.data_ptr(), len(x)), powers(ends.data_ptr(), len(ends))
    torch.testing.assert_close(x.double(), exact, rtol=2**-22, atol=0)
    assert ends[:-1].tolist() == [0, 0, 0, 0, 0.125, 1] and ends[-1].isnan()


def test_functions_at_the_ends_of_their_range():
    x = torch.tensor([-torch.inf, -3e38, -200, 0, 200, 3e38, torch.inf, torch.nan]).repeat(2)
    exp, sigmoid, *activations = apply_functions(x)
    torch.testing.assert_close(exp, x.exp(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(sigmoid, x.sigmoid(), rtol=0, atol=0, equal_nan=True)
    for result in activations:
        torch.testing.assert_close(result, x * x.sigmoid(), rtol=0, atol=0, equal_nan=True)
