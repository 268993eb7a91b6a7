"""Hopper's warp-specialised kernels, which the interpreter can't run. On another GPU these test the plain ones."""

import re

import pytest
import torch
from support import workloads
from support.compiler import B200, H100, LOWERED_H100, compile_for
from support.sequences import Maker, assert_rounded

from crossrank import kernels
from crossrank.kernels.attention import reference

CUDA = torch.device("cuda")


@pytest.mark.slow
def test_the_products_stay_asynchronous():
    """If ptxas can't prove that safe, it waits after every matrix instruction, and only the speed would show it."""
    from triton.tools.disasm import get_sass

    compiled = [kernel for kernel in compile_for(H100, workloads.specialised) if kernel.name.endswith("_by_roles")]
    assert {kernel.name for kernel in compiled} == {"_multiply_by_roles", "_prefill_by_roles"}
    for kernel in compiled:
        code = get_sass(kernel.cubin)
        assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in code and "USETMAXREG" in code
        assert code.count("HGMMA") >= 2 * code.count("WARPGROUP.DEPBAR")
        assert kernel.ptx.count("mbarrier.try_wait") == 2 * kernel.ptx.count("trap;") > 0, "a wait has no limit"
        # A ring's barriers expect one arrival from each of the loader's threads, and no more.
        assert all(".noinc" in line for line in re.findall(r"cp\.async\.mbarrier\.arrive\S*", kernel.ptx))


@pytest.mark.slow
@pytest.mark.parametrize("card", [LOWERED_H100, B200])
def test_other_cards_get_the_plain_kernels(card):
    assert not any(kernel.name.endswith("_by_roles") for kernel in compile_for(card, workloads.specialised))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("heads", "kv_heads", "size", "page_size"), [(16, 2, 256, 64), (6, 2, 128, 5), (1, 1, 256, 1)])
@pytest.mark.parametrize("extras", [False, True])
def test_prefill(dtype, heads, kv_heads, size, page_size, extras):
    """A whole prompt, an idle sequence, a chunk after a context, a single token, and a short prompt."""
    make, counts = Maker(CUDA, dtype), [700, 0, 131, 1, 3]
    paged = *make.paged([700, 7, 1500, 64, 3], page_size, kv_heads, size), make.starts(counts)
    q, gate = make.normal(sum(counts), heads, 2, size).unbind(2)
    gate, sinks = (gate, make.normal(heads) * 3) if extras else (None, None)
    exact, exact_lse = make.nans(*q.shape, dtype=torch.float32), make.nans(*q.shape[:2], dtype=torch.float32)
    reference.paged_prefill(q, *paged, size**-0.5, gate, exact, exact_lse, 0, sinks)
    guarded, lse = make.nans(len(q), heads + 1, size), torch.full_like(exact_lse, torch.nan)
    out = kernels.paged_prefill(q, *paged, gate=gate, sinks=sinks, out=guarded[:, :heads], lse=lse)
    assert guarded[:, heads].isnan().all()
    assert_rounded(out, exact, roundings=2)
    assert_rounded(lse, exact_lse)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 256])
def test_prefill_ends_with_nan_for_bad_pages_and_lengths(size):
    make = Maker(CUDA, torch.bfloat16)
    k_cache, v_cache, table, lengths = make.paged([400] * 5, 16, 1, size)
    q, starts = make.normal(100, 8, size), make.starts([20] * 5)
    good = kernels.paged_prefill(q, k_cache, v_cache, table, lengths, starts)
    table[0, 3], table[1, 0], lengths[2], lengths[3] = -1, len(k_cache), 2**30, -5
    out = kernels.paged_prefill(q, k_cache, v_cache, table, lengths, starts)
    assert out[:60].isnan().all() and not out[60:80].any() and torch.equal(out[80:], good[80:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("width", "depth"), [(96, 64), (800, 448), (4096, 192)])
@pytest.mark.parametrize("swiglu", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_a_grouped_product_has_the_plain_kernels_bits(dtype, width, depth, swiglu, padded):
    """Experts end in either multiplier's rows and at their edges, and rows of no expert keep their NaN."""
    make, sizes = Maker(CUDA, dtype), torch.tensor([1, 0, 64, 65, 128, 129, 1000, 192, -3], device=CUDA)
    x = make.normal(*((len(sizes), 1024) if padded else (1700,)), depth)
    weight, bias = make.normal(len(sizes), width, depth) * depth**-0.5, make.normal(len(sizes), width)
    out, plain = make.nans(2, *x.shape[:-1], width // 2 if swiglu else width)
    for counts in torch.zeros_like(sizes), sizes:
        kernels.grouped_matmul(x, weight, counts, bias=bias, swiglu=swiglu, out=out)
        kernels.grouped_matmul(x, weight, counts, bias=bias, swiglu=swiglu, out=plain, invariant=True)
        torch.testing.assert_close(out, plain, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_routed_experts_have_the_plain_kernels_bits():
    make = Maker(CUDA, torch.bfloat16)
    x, w13, w2 = make.normal(3001, 512), make.normal(16, 768, 512) / 23, make.normal(16, 512, 384) / 20
    routing = torch.randint(-1, 16, (3001, 4), device=CUDA), torch.rand(3001, 4, device=CUDA)
    plain = kernels.routed_experts(x, w13, w2, *routing, invariant=True)
    assert torch.equal(kernels.routed_experts(x, w13, w2, *routing), plain)
