"""The fused kernels compile for Hopper at a model's shapes, to the instructions that their speed and protocol need."""

import contextlib
import re
from types import SimpleNamespace

import pytest
import torch
from support.compiler import H100, compile_for, polls


def compile_each_kernel():
    from crossrank.fused import cuda
    from crossrank.fused.calls import Gathering, Norm, Reduction
    from crossrank.runtime.connect.interconnect import Interconnect

    def compile_only(launch, *arguments):
        launch.compile((0,) * 5, *arguments)

    health = SimpleNamespace(guard=contextlib.nullcontext)
    link = SimpleNamespace(size=4, multiprocessors=33, device=torch.device("cpu"), run=compile_only, health=health)
    link.shared_memory = H100.shared_memory
    link.interconnect, link.threshold_settings = Interconnect.SAME_GPU, {}
    dtype = torch.bfloat16
    x = torch.empty(2048, 2048, dtype=dtype)
    for m in 16, 2048:
        cuda.prepare_reduction(link, 0, Reduction(dtype, m, 2048, "fused", torch.float32, False))(x[:m], x.T, x)
        cuda.prepare_norm(link, 0, Norm(dtype, (m, 2048), "fused"))(x, x, x[0], 1e-5, 0.0, x, x)
    cuda.prepare_gathering(link, 0, Gathering(dtype, 2048, 2048, "fused"))(x, x, x)


@pytest.fixture(scope="module")
def kernels():
    kernels = {kernel.name: kernel for kernel in compile_for(H100, compile_each_kernel)}
    assert len(kernels) == 5
    return kernels


@pytest.fixture
def ptx(kernels):
    return {name: kernel.ptx for name, kernel in kernels.items()}


def test_a_poll_loads_all_packets_in_one_round_trip(kernels):
    assert [len(polls(kernels[name])) for name in ("product_in_packets", "norm_in_packets")] == [1, 1]


def test_products_use_the_matrix_units_and_copy_ahead(ptx):
    for name in "product_in_packets", "product_in_stripes", "product_in_ring":
        assert "wgmma.mma_async" in ptx[name] and "cp.async.cg" in ptx[name], name


def test_stages_are_read_in_vectors_and_past_the_first_cache(ptx):
    for name in "product_in_stripes", "norm_in_stripes", "product_in_ring":
        assert set(re.findall(r"ld\.global\.cg[.\w]*", ptx[name])) == {"ld.global.cg.v4.b32"}, name


def test_every_ordered_access_has_system_scope_and_each_release_follows_a_barrier(ptx):
    for name, code in ptx.items():
        assert set(re.findall(r"\.(?:acquire|release|relaxed|acq_rel)\.(\w+)", code)) == {"sys"}, name
        assert not re.search(r"st\.global\.v4(?:(?!bar\.sync).)*st\.release", code, re.DOTALL), name
