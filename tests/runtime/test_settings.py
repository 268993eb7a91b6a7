"""NCCL's variables never raise, whatever they hold, and ours are strict."""

import logging

import pytest
import torch
from support import disposable
from support.backends import CPU
from support.ranks import environment, fresh_group

import crossrank as cr
from crossrank.runtime import logs, settings
from crossrank.runtime.connect import addresses

TWINS = "DEBUG DEBUG_FILE DEBUG_SUBSYS NET_DISABLE_INTRA P2P_DISABLE P2P_LEVEL SHM_DISABLE SOCKET_IFNAME".split()


@pytest.fixture(autouse=True)
def fresh_logs():
    settings._warn_once.cache_clear()
    yield
    logs.configure(1)


def sum_under(world, variables):
    with fresh_group(world, env=variables) as group:
        return cr.all_reduce(torch.ones(1), group).item(), group.transport(1 - group.rank)


@pytest.mark.parametrize(
    "variables",
    [
        {"NCCL_DEBUG": "ERROR"},
        {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,ALLOC_HOST"},
        {f"NCCL_{name}": "/no/such, value" for name in [*TWINS, "HOSTID"]} | {"NCCL_DEBUG": "WARN"},
        {f"NCCL_{name}": "^" for name in TWINS},
        {f"NCCL_{name}": "/no/\udcff" for name in [*TWINS, "HOSTID"]} | {"NCCL_DEBUG": "INFO"},
    ],
)
def test_no_value_of_nccls_stops_a_group(variables):
    assert disposable.attempt(CPU, 2, sum_under, variables) == (dict.fromkeys(range(2), (2, "P2P")), {})


@pytest.mark.parametrize(
    ("value", "on"),
    [("01", True), ("0x1", True), ("1 # why", True), ("+1", True), ("2", False), ("10", False), ("0x1f", False)],
)
def test_nccls_flags_are_read_as_nccl_reads_them(caplog, value, on):
    with environment({"NCCL_SHM_DISABLE": value}):
        assert [bool(settings.flag("SHM_DISABLE")) for _ in range(2)] == [on, on]
    assert caplog.text.count("NCCL_SHM_DISABLE") == (not on)
    with environment({"CROSSRANK_SHM_DISABLE": value}), pytest.raises(ValueError, match="CROSSRANK_SHM_DISABLE"):
        settings.flag("SHM_DISABLE")


@pytest.mark.parametrize(("value", "shown"), [("ERROR", False), ("3", False), ("abort", True)])
def test_only_nccls_level_may_be_unknown(capsys, value, shown):
    with environment({"NCCL_DEBUG": value}):
        logs.configure(1)
    assert ("NCCL_DEBUG set by environment" in capsys.readouterr().out) == shown
    with environment({"CROSSRANK_DEBUG": value}), pytest.raises(ValueError, match="CROSSRANK_DEBUG"):
        logs.configure(1)


def test_known_subsystems_count_beside_unknown_ones(capsys):
    with environment({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "FUTURE,NET"}):
        logs.configure(1)
    logs.info("NET", "chosen")
    logs.info("SHM", "left out")
    logs.warning("%s", "always")
    assert [line.split()[2:] for line in capsys.readouterr().out.splitlines()] == [
        ["INFO", "chosen"],
        ["WARN", "always"],
    ]


def test_a_file_or_an_interface_that_is_absent_is_warned_of(caplog, tmp_path):
    with environment({"NCCL_SOCKET_IFNAME": "absent,lo:1234"}):
        assert addresses.named() == addresses.LOOPBACK
    with environment({"NCCL_SOCKET_IFNAME": "absent", "NCCL_DEBUG": "WARN", "NCCL_DEBUG_FILE": f"{tmp_path}/no/log"}):
        assert addresses.named() is None
        logs.configure(1)
    named = [text.replace("=", " ").split()[0] for _, level, text in caplog.record_tuples if level == logging.WARNING]
    assert named == ["NCCL_SOCKET_IFNAME", "NCCL_DEBUG_FILE"]


def test_the_settings_in_force():
    ours = "ONE_SHOT_BYTES PACKET_BYTES FUSED_PACKET_BYTES RING_BYTES MAX_SHARED_MEMORY".split()
    counted = {f"CROSSRANK_{name}": "4096" for name in ours} | {"NCCL_P2P_LEVEL": "NVL"}
    with environment(counted | {"NCCL_RING_BYTES": "1"}):
        assert counted.items() <= dict(settings.in_force()).items()
        assert "NCCL_RING_BYTES" not in dict(settings.in_force())
    with environment({"NCCL_P2P_LEVEL": "NVL", "CROSSRANK_P2P_LEVEL": "SYS"}):
        assert settings.lookup("P2P_LEVEL") == ("CROSSRANK_P2P_LEVEL", "SYS")
