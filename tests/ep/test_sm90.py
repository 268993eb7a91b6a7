"""Dispatch and combine compile for Hopper at real shapes, with vector accesses and unfused sums."""

import re

import pytest
from support import workloads
from support.compiler import H100, compile_for

from crossrank.runtime.group import form


def compile_each_kernel():
    import torch

    from crossrank.ep import ExpertParallel

    group = form(0, 1, torch.device("cpu"), 60, lambda value: [value])
    group.internals.island.link.num_blocks = 33
    shape = {"num_experts": 8, "hidden": 7168, "top_k": 8}
    x, ids, weights = torch.zeros(300, 7168, dtype=torch.bfloat16), torch.zeros(300, 8).long(), torch.zeros(300, 8)

    ep = ExpertParallel(group, max_tokens=1, **shape)
    batch = ep.dispatch(x[:1], ids[:1], weights[:1], zero_copy=True)
    ep.combine(batch.tokens.clone(), batch)
    ep = ExpertParallel(group, max_tokens=300, mode="high_throughput", **shape)
    batch = ep.dispatch(x, ids, weights, zero_copy=True, fp8=True)
    ep.dispatch(x, like=batch, wait=False).wait()


@pytest.fixture(scope="module")
def kernels():
    return compile_for(H100, compile_each_kernel)


def test_rows_move_in_vectors(kernels):
    wide = [k.name for k in kernels if "ld.global.v4.b32" in k.ptx and re.search(r"st\.global\.v[24]\.b32", k.ptx)]
    # The direct delivery's announcement has no rows to move.
    expected = ["add", "announce", "announce", "deliver", "fetch", "fetch", "send"]
    assert sorted(wide) == [f"{name}_kernel" for name in expected]


def test_products_and_quotients_are_rounded_as_on_the_cpu(kernels):
    assert not any(re.search(r"fma\.|div\.(full|approx)", kernel.ptx) for kernel in kernels)


def test_every_wait_is_bounded_and_has_system_scope(kernels):
    waiting = [kernel for kernel in kernels if "ld.acquire" in kernel.ptx]
    assert {"number_kernel", "add_kernel", "meet_kernel"} <= {kernel.name for kernel in waiting}
    for kernel in waiting:
        assert "%globaltimer" in kernel.ptx and set(re.findall(r"ld\.acquire\.(\w+)", kernel.ptx)) == {"sys"}


@pytest.mark.slow
def test_fused_products_stream_their_rows_and_wait_for_no_peer():
    products = [kernel for kernel in compile_for(H100, workloads.fused_experts) if kernel.name == "product_kernel"]
    assert len(products) == 6
    for kernel in products:
        assert set(re.findall(r"cp\.async\.c[ag]\.shared\.global.*?, (0x\w+)", kernel.ptx)) == {"0x10"}
        assert not re.search(r"ld\.acquire|st\.global\.b16", kernel.ptx)
