"""The choice of transport, its settings and log lines, and what a group leaves behind."""

import contextlib
import ctypes
import io
import os
import platform
import re
import socket
import struct
from pathlib import Path

import pytest
import torch
from support import disposable
from support.backends import CPU, only_numba
from support.layouts import LAYOUTS, NO_MEMORY, laid_out, on_backends
from support.ranks import fresh_group

import crossrank as cr
from crossrank.runtime import logs
from crossrank.runtime.connect import mesh
from crossrank.runtime.connect.control import Control


def rank_0s_view(world):
    seen = {}
    for layout in LAYOUTS:
        with laid_out(world, layout) as group:
            seen[layout] = " ".join(map(group.transport, (1, 2, 3)))
    with fresh_group(
        world, env={"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "TRUE", "CROSSRANK_SHM_DISABLE": "0"}
    ) as group:
        seen["ours overrides NCCL's"] = group.transport(1)
    return seen


@only_numba
def test_the_first_transport_that_both_ranks_can_use_wins(ranks):
    assert ranks(4, rank_0s_view)[0] == {
        "p2p": "P2P P2P P2P",
        "shm": "SHM SHM SHM",
        "net": "NET NET NET",
        "one-rank-on-net": "NET P2P P2P",
        "two-hosts": "P2P NET NET",
        "uneven-hosts": "NET NET NET",
        "three-hosts-interleaved": "NET SHM NET",
        "two-hosts-net-within": "NET NET NET",
        "ours overrides NCCL's": "SHM",
    }


def find_no_transport(world):
    with pytest.raises(cr.NoTransportError) as caught:
        fresh_group(world, env={**NO_MEMORY, "NCCL_NET_DISABLE_INTRA": "1"} if world.rank == 1 else {})
    return str(caught.value).splitlines()


@only_numba
def test_with_nothing_left_every_rank_says_why(ranks):
    reasons = ["P2P: CROSSRANK_P2P_DISABLE=1", "SHM: CROSSRANK_SHM_DISABLE=1", "NET: NCCL_NET_DISABLE_INTRA=1"]
    lines = ["No transport found for rank 0 -> rank 1", *(f"  {reason} on rank 1" for reason in reasons)]
    assert ranks(4, find_no_transport) == [lines] * 4


def refuse_settings(world):
    for name in (f"CROSSRANK_{name}" for name in "P2P_DISABLE DEBUG DEBUG_SUBSYS SOCKET_IFNAME DEBUG_FILE".split()):
        with pytest.raises(ValueError, match=name):
            fresh_group(world, env={"CROSSRANK_DEBUG": "warn", name: "/nonexistent/value"})
    logs.configure(1)


@only_numba
def test_a_bad_setting_is_refused_by_name(ranks):
    ranks(4, refuse_settings)


def logged(world, layout, variables):
    with contextlib.redirect_stdout(io.StringIO()) as output, laid_out(world, layout, env=variables) as group:
        x = torch.ones(64, device=group.device)
        for count in (64, 32):
            cr.all_reduce(x[:count], group)
            cr.sendrecv(x[:count], x[:count].clone(), group, (group.rank + 1) % 4, (group.rank - 1) % 4)
    logs.configure(1)
    return [re.sub(r"^\S+:\d+ crossrank |\[\d+\]", "", line) for line in output.getvalue().splitlines()]


@on_backends(["two-hosts"], gpu=["two-hosts"])
def test_each_connection_is_reported_once_on_first_use(ranks, backend, layout):
    p2p = "P2P/CUMEM" if backend.device == "cuda" else "P2P/MEMFD"
    lines = ranks(4, logged, layout, {"NCCL_DEBUG": "info", "NCCL_DEBUG_SUBSYS": "p2p,shm,net"})[0]
    assert lines[0].startswith("VERSION crossrank version")
    assert sorted(line.removeprefix("INFO Channel ") for line in lines if "Channel" in line) == [
        f"00/0 : 0 -> 1 via {p2p}",
        "00/0 : 0 -> 2 [send] via NET/Gloo",
        "00/0 : 2 -> 0 [receive] via NET/Gloo",
        f"00/1 : 0 -> 1 via {p2p}",
        "00/1 : 3 -> 0 [receive] via NET/Gloo",
    ]
    assert "INFO Channel 00 : 2 -> 3 via SHM/direct" in ranks(4, logged, "shm", {"CROSSRANK_DEBUG": "INFO"})[2]


@only_numba
@pytest.mark.parametrize(
    ("level", "subsystems", "shown"),
    [
        ("", "", ""),
        ("VERSION", "", "version"),
        ("WARN", "ALL", "version"),
        ("INFO", "ENV", "version environment"),
        ("INFO", "INIT,GRAPH", "version COMPLETE Channel"),
        ("INFO", "^P2P,ENV", "version COMPLETE"),
        ("TRACE", "coll", "version prepares"),
    ],
)
def test_the_level_and_the_subsystems_choose_the_lines(ranks, level, subsystems, shown):
    text = " ".join(ranks(4, logged, "p2p", {"CROSSRANK_DEBUG": level, "CROSSRANK_DEBUG_SUBSYS": subsystems})[0])
    assert [word for word in "version environment COMPLETE Channel prepares".split() if word in text] == shown.split()


@only_numba
def test_debug_file_takes_the_lines(ranks, tmp_path):
    assert ranks(4, logged, "net", {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": f"{tmp_path}/%h.%p"}) == [[]] * 4
    for pid in ranks(4, lambda group: os.getpid()):
        assert "[send] via NET/Gloo" in (tmp_path / f"{socket.gethostname()}.{pid}").read_text()


def own_sockets(table):
    inodes = {os.readlink(path)[8:-1] for path in Path("/proc/self/fd").iterdir() if path.exists()}
    rows = map(str.split, Path("/proc/self/net", table).read_text().splitlines()[1:])
    return [row for row in rows if row[6 if table == "unix" else 9] in inodes]


def listeners(world):
    with laid_out(world, "two-hosts"):
        named = [row for row in own_sockets("unix") if row[3] == "00010000"]
        return named, {row[1].partition(":")[0] for table in ("tcp", "tcp6") for row in own_sockets(table)}


@only_numba
def test_a_local_launch_uses_the_loopback_alone_and_leaves_no_local_listener(ranks):
    assert ranks(4, listeners) == [([], {"0100007F"})] * 4


def knock(name, hello):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(10)
    connection.connect(f"\0{name}")
    connection.sendall(hello)
    return connection


def is_turned_away(connection):
    with connection, contextlib.suppress(ConnectionError):
        return socket.recv_fds(connection, 100, 1)[:2] == (b"", [])
    return True


def test_a_process_that_is_no_rank_of_the_job_gets_nothing_from_the_local_socket():
    name, token, host, guest = f"crossrank-test-{os.getpid()}", "t" * 32, Control(0, 2, 10), Control(1, 2, 10)
    with mesh.listen_locally(name) as listener:
        hellos = b"", b"short", struct.pack("32sI", b"x" * 32, 1), struct.pack("32sI", token.encode(), 7)
        strangers = [knock(name, hello) for hello in hellos]
        if os.geteuid() == 0:  # another user, who knows the token
            os.seteuid(65534)
            try:
                strangers.append(knock(name, struct.pack("32sI", token.encode(), 1)))
            finally:
                os.seteuid(0)
        mesh.call(guest, 0, f"\0{name}", token)
        mesh.admit(host, listener, token, {1})
    host.send(1, "memory", descriptor=(memory := os.memfd_create("test")))
    assert guest.receive([0], "the test") == {0: "memory"}
    assert all(map(is_turned_away, strangers))
    os.close(memory), host.close(), guest.close()


def held(device):
    counts = disposable.held()
    resident, virtual = (int(pages) << 12 for pages in Path("/proc/self/statm").read_text().split()[1::-1])
    return counts, resident, virtual, torch.cuda.memory_allocated() if device.type == "cuda" else 0


def create_and_close(world, layout, rounds):
    for number in range(rounds + 5):
        if number == 5:
            before = held(world.device)
        with laid_out(world, layout) as group:
            assert cr.all_reduce(group.empty(1000).fill_(1), group)[-1] == 4
        del group
    counts, resident, virtual, on_gpu = held(world.device)
    assert (counts, on_gpu) == (before[0], before[3])
    assert resident - before[1] < 16 << 20 and virtual - before[2] < 1 << 30


@on_backends(["p2p", "two-hosts"], gpu=["p2p", "shm", "two-hosts"])
def test_creating_and_closing_groups_leaks_nothing(ranks, backend, layout):
    ranks(4, create_and_close, layout, 200 if (backend, layout) == (CPU, "p2p") else 20)


def forbid_process_vm_readv():
    """A seccomp filter on this process, as a container runtime would install."""
    number = {"x86_64": 310, "aarch64": 270}[platform.machine()]
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, number), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, zero = ctypes.CDLL(None), ctypes.c_ulong(0)
    assert libc.prctl(38, ctypes.c_ulong(1), zero, zero, zero) == 0  # PR_SET_NO_NEW_PRIVS
    assert libc.prctl(22, ctypes.c_ulong(2), struct.pack("HP", len(steps), ctypes.addressof(code)), zero, zero) == 0


def work_in_a_container(world):
    if world.rank == 1:
        forbid_process_vm_readv()
    with fresh_group(world) as group:
        assert group.transport(1 - group.rank) == "P2P"
        x = group.empty(80 << 20, torch.int8).fill_(1)
        assert cr.all_reduce(x, group)[-1] == 2 and "/dev/shm" not in Path("/proc/self/maps").read_text()
        x = torch.full((1 << 20,), group.rank)
        assert cr.all_gather(x, group).sum() == cr.all_reduce(x.clone(), group).sum() == 1 << 20
        assert (cr.sendrecv(x, torch.empty_like(x), group, 1 - group.rank, 1 - group.rank) != x).all()


def test_neither_dev_shm_nor_process_vm_readv_is_needed():
    assert disposable.attempt(CPU, 2, work_in_a_container) == ({0: None, 1: None}, {})
