"""`crossrank doctor`."""

import pytest
import torch
from support import disposable
from support.backends import only_numba
from support.layouts import NO_MEMORY

from crossrank import collectives
from crossrank.cli import doctor


def test_it_shows_versions_transports_with_reasons_and_advice(tmp_path):
    variables = {**NO_MEMORY, "CROSSRANK_CACHE_DIR": f"{__file__}/cache"}
    status, output = disposable.command("doctor", "--device", "cpu", env=variables)
    assert status == 0 and output.endswith("OK\n"), output
    for words in (
        f"torch {torch.__version__}",
        "0   - NET",
        "0-1  NET: on Gloo, from 127.0.0.1; not P2P: CROSSRANK_P2P_DISABLE=1 on rank 0; not SHM:",
        "Unset the settings",
        "Set CROSSRANK_CACHE_DIR",
        "sendrecv: 8 calls, right",
    ):
        assert words in output


def test_with_no_transport_it_says_what_to_do():
    status, output = disposable.command("doctor", "--device", "cpu", env={**NO_MEMORY, "NCCL_NET_DISABLE_INTRA": "1"})
    assert status == 1 and "No transport found for rank 0 -> rank 1" in output and "Unset one of" in output


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_stress_makes_every_kind_of_call(device):
    status, output = disposable.command("doctor", "--device", device, "-n", 3, "--stress", 0.5)
    assert status == 0, output
    for kind in ("all_reduce, packet", "all_to_all", "all_gather_matmul", "dispatch and combine, low_latency"):
        assert f"{kind}: " in output


def examine_with_a_fault(group):
    right = collectives.all_gather
    collectives.all_gather = lambda *arguments: right(*arguments) + (group.rank == 1)
    try:
        return doctor._examine(group, None, False)
    finally:
        collectives.all_gather = right


@only_numba
def test_a_wrong_result_on_any_rank_fails_the_self_test(ranks):
    assert ranks(4, examine_with_a_fault) == [1] * 4
