"""Ranks with a GPU each, faked: the proof of P2P, the links and P2P_LEVEL, and the device that a launch goes to."""

import contextlib
import io
import sys
import unittest
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support.backends import only_triton
from support.fake_gpus import on_own_gpus

import crossrank as cr
from crossrank.cli import doctor
from crossrank.runtime.connect import interconnect
from crossrank.runtime.connect.interconnect import Interconnect
from crossrank.runtime.cuda import link, probe


def sum_of_ranks(group):
    x = cr.all_reduce(torch.full((3000,), group.rank + 1.0, device=group.device), group, algorithm="fullmesh")
    group.synchronize()
    return x.unique().tolist()


def with_a_lossy_pair(world):
    logged = unittest.TestCase().assertLogs("crossrank", "WARNING") if world.rank == 0 else contextlib.nullcontext()
    with logged as logs, on_own_gpus(world, "PHB", lossy=[(2, 1)]) as group:
        return group.transport((world.rank + 1) % 3), sum_of_ranks(group), logs and logs.output[0]


@only_triton
def test_a_pair_that_maps_but_loses_writes_uses_shm_with_a_warning(ranks):
    results = ranks(3, with_a_lossy_pair)
    assert [result[:2] for result in results] == [("SHM", [6.0])] * 3
    assert "use SHM" in results[0][2]
    assert "maps, but rank 2's writes don't reach rank 1. " in results[0][2]


def with_a_lossy_pair_and_no_shm(world):
    with pytest.raises(cr.NoTransportError, match="rank 0's writes don't reach rank 1"):
        with on_own_gpus(world, "PHB", lossy=[(0, 1)], env={"NCCL_SHM_DISABLE": "1"}):
            pass


@only_triton
def test_without_shm_a_lossy_pair_is_an_error_on_every_rank(ranks):
    ranks(2, with_a_lossy_pair_and_no_shm)


def with_wrong_data_under_a_flag(world):
    right = probe._pattern
    with mock.patch.object(probe, "_pattern", lambda src, dst: right(src, dst) + world.rank):
        with on_own_gpus(world, "PHB") as group:
            return group.internals.topology.p2p_faults[0]


@only_triton
def test_a_flag_that_arrives_without_its_pattern_proves_nothing(ranks, backend):
    if not backend.interpreted:
        pytest.skip("only the interpreter runs a patched device function")
    assert "rank 1's writes don't reach rank 0" in ranks(2, with_wrong_data_under_a_flag)[0]


def by_level(world, cases):
    seen = []
    for path, env in cases:
        with on_own_gpus(world, path, env=env if world.rank else {}) as group:
            seen.append((group.transport(1 - world.rank), group.internals.island.link.interconnect))
    return seen


@only_triton
def test_p2p_level_rules_out_longer_paths(ranks):
    nvlink, pcie, shm = ("P2P", Interconnect.NVLINK), ("P2P", Interconnect.PCIE), ("SHM", Interconnect.PCIE)
    cases = [
        ("NVL", {}, nvlink),
        (None, {}, pcie),
        ("NVL", {"NCCL_P2P_LEVEL": "NVL"}, nvlink),
        ("PIX", {"NCCL_P2P_LEVEL": "NVL"}, shm),
        ("PXB", {"NCCL_P2P_LEVEL": "2"}, pcie),
        ("PHB", {"NCCL_P2P_LEVEL": "2"}, shm),
        ("NVL", {"NCCL_P2P_LEVEL": "LOC"}, shm),
        ("SYS", {"NCCL_P2P_LEVEL": "LOC", "CROSSRANK_P2P_LEVEL": "sys"}, pcie),
        ("SYS", {"NCCL_P2P_LEVEL": "WARP"}, pcie),
    ]
    assert ranks(2, by_level, [case[:2] for case in cases]) == [[case[2] for case in cases]] * 2


def test_our_own_p2p_level_must_be_known(monkeypatch):
    monkeypatch.setenv("CROSSRANK_P2P_LEVEL", "WARP")
    with pytest.raises(ValueError, match="CROSSRANK_P2P_LEVEL must be one of LOC, NVL"):
        interconnect.farthest_for_p2p()


def examine_mixed_links(world):
    with on_own_gpus(world, lambda src, dst: "NVL" if src + dst == 1 else "PXB") as group:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            doctor._section("", [*doctor._links(group), *doctor._group_advice(group)])
        return output.getvalue(), group.internals.topology.num_gpus(), group.internals.topology.shares_a_gpu()


@only_triton
def test_doctor_shows_each_pairs_link(ranks):
    output, num_gpus, shares = ranks(3, examine_mixed_links)[0]
    assert "0-1  NVLink (NVL)" in output and "0-2, 1-2  PCIe (PXB)" in output and "Add --tune" in output
    assert (num_gpus, shares) == (3, False)


def test_paths_follow_nvml(monkeypatch):
    import pynvml

    def handle(uuid):
        if uuid == "GPU-hidden":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return uuid.removeprefix("GPU-")

    def p2p_status(first, second, capability):
        if second == "SINGLE":
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        has_it = second == "nvlink" and capability == pynvml.NVML_P2P_CAPS_INDEX_NVLINK
        return pynvml.NVML_P2P_STATUS_OK if has_it else pynvml.NVML_P2P_STATUS_NOT_SUPPORTED

    fakes = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": handle,
        "nvmlDeviceGetP2PStatus": p2p_status,
        "nvmlDeviceGetTopologyCommonAncestor": lambda first, second: getattr(pynvml, f"NVML_TOPOLOGY_{second}"),
    }
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**vars(pynvml) | fakes))
    others = ["nvlink", "SINGLE", "MULTIPLE", "HOSTBRIDGE", "NODE", "SYSTEM", "hidden"]
    assert interconnect.paths_from("mine", others) == ["NVL", "PIX", "PXB", "PHB", "PHB", "SYS", None]


@pytest.mark.gpu
def test_nvml_knows_a_gpu_by_the_name_that_pytorch_gives_it():
    """NVML gives no path from a GPU to itself, so one GPU can show no more than this."""
    import pynvml

    gpu = torch.cuda.get_device_properties(0)
    pynvml.nvmlInit()
    assert pynvml.nvmlDeviceGetName(interconnect._handle(pynvml, str(gpu.uuid))) == gpu.name
    pynvml.nvmlShutdown()


def test_a_launch_goes_to_the_groups_device_and_leaves_the_threads_own(monkeypatch):
    current, seen = [0], []

    @contextlib.contextmanager
    def device(chosen):
        current.append(chosen.index)
        yield
        current.pop()

    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(link, "current_device", lambda: current[-1])
    rank = link.CudaLink.__new__(link.CudaLink)
    rank.device, rank._index, rank.arguments = torch.device("cuda", 1), 1, ()
    rank.order, rank._block, rank.noted = mock.Mock(), SimpleNamespace(words=[0] * 64), None
    launch = SimpleNamespace(**dict.fromkeys(("start", "load"), lambda *arguments: seen.append(current[-1])))
    rank.run(launch, 0)
    rank.start(0, launch, 0)
    rank.load(launch, 0)
    launch.bind = lambda *arguments: launch.start
    rank.bound(launch, 0)()
    rank.bind([(launch, 0)], [])([])
    assert (seen, current) == ([1] * 5, [0])
