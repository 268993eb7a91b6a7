"""The collectives compile for Hopper, and their PTX orders memory as the protocol needs."""

import re

import pytest
from support.compiler import H100, compile_for, polls


def compile_each_kernel():
    from crossrank.collectives import cuda
    from crossrank.toolchain.cuda.launch import Launch

    rule, pieces = {"SIZE": 4, "RULE": "sum_bfloat16_float32_bfloat16"}, ((0, 0),) * 4
    for kernel, arguments, constants in [
        (cuda.allpair_packet, [0] * 4, {**rule, "BLOCK": 256}),
        (cuda.nvls_packet, [0] * 5, {**rule, "BLOCK": 256}),
        (cuda.packet, [0] * 4, {**rule, "BLOCK": 256}),
        (cuda.fullmesh, [0] * 4, {**rule, "PULL": False, "BLOCK": 1024}),
        (cuda.rsag_zero_copy, [0] * 6, {**rule, "OVER_LINKS": True, "PULL": True, "BLOCK": 1024}),
        (cuda.exchange, [0, 0, 0, pieces, pieces, 0, 0, 0], {"RULE": None, "UNEVEN": True, "BLOCK": 1024}),
        (cuda.transfer, [0, 0, 0, (0, 0, 0), (0, 0, 0)], {"CELL": 1 << 17, "BLOCK": 1024}),
    ]:
        Launch(kernel, 1, 8, GRAIN=16, **constants).compile((0,) * 5, 0, *arguments)


@pytest.fixture(scope="module")
def kernels():
    return {kernel.name: kernel for kernel in compile_for(H100, compile_each_kernel)}


@pytest.fixture
def ptx(kernels):
    return {name: kernel.ptx for name, kernel in kernels.items()}


def test_a_poll_loads_all_ranks_packets_in_one_round_trip(kernels):
    assert [polls(kernels[name]) for name in ("allpair_packet", "nvls_packet", "packet")] == [[4], [4], [4, 4]]


def test_every_ordered_access_has_system_scope(ptx):
    assert len(ptx) == 7
    for name, code in ptx.items():
        assert set(re.findall(r"\.(?:acquire|release|relaxed|acq_rel)\.(\w+)", code)) == {"sys"}, name
        assert not re.search(r"\b(atom|red)\.|\.volatile", code.replace("bar.red", "")), name


def test_a_barrier_stands_between_the_data_and_each_release(ptx):
    for name, code in ptx.items():
        accesses = re.findall(r"bar\.sync|st\.release|st\.global|st\.relaxed|ld\.global\.cg", code)
        before = [earlier for earlier, access in zip(accesses, accesses[1:], strict=False) if access == "st.release"]
        assert set(before) == {"bar.sync"}, name


def test_a_barrier_stands_between_each_acquire_and_the_data(ptx):
    for name, code in ptx.items():
        accesses = re.findall(r"bar\.sync|ld\.acquire|ld\.global\.cg", code)
        after = [later for access, later in zip(accesses, accesses[1:], strict=False) if access == "ld.acquire"]
        assert "bar.sync" in after and "ld.global.cg" not in after, name


def test_between_gpus_a_fence_makes_a_release_of_the_header_that_lets_peers_read_a_tensor(ptx):
    accesses = re.findall(r"griddepcontrol\.wait|fence\.acq_rel\.sys|ld\.global", ptx["rsag_zero_copy"])
    assert accesses[:3] == ["griddepcontrol.wait", "fence.acq_rel.sys", "ld.global"]


def test_every_wait_looks_at_the_clock(ptx):
    assert all("%globaltimer" in code for code in ptx.values())


def test_bulk_data_moves_in_vectors_and_sums_are_not_fused(ptx):
    for name in ("fullmesh", "rsag_zero_copy", "exchange", "transfer"):
        assert "ld.global.cg.v2.b64" in ptx[name] and "st.global.v2.b64" in ptx[name], name
    assert not any("fma." in code for code in ptx.values())


def test_nvls_stores_by_multicast_and_sums_locally(ptx):
    assert set(re.findall(r"multimem\.[\w.]+", ptx["nvls_packet"])) == {"multimem.st.relaxed.sys.global.b64"}
    assert ptx["nvls_packet"].count("add.rn.f32") == ptx["allpair_packet"].count("add.rn.f32") > 0
