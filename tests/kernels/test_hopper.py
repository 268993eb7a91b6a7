"""Hopper's warp-specialised attention, which the interpreter can't run. On another GPU these test the plain kernel."""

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
    assert {kernel.name for kernel in compiled} == {"_prefill_by_roles"}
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
