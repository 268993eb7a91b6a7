"""Two hosts of the same name, two ranks each: network namespaces joined by a veth pair."""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support import checkpoints, disposable
from support.backends import CPU
from support.generation import generate
from support.routing import LAYOUTS, Case, build

import crossrank as cr
from crossrank.cli.checked_calls import CheckedCalls

CLONE_NEWNET = 0x40000000


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def hosts():
    names = []
    try:
        try:
            for host in range(2):
                ip("netns", "add", name := f"crossrank-test-{os.getpid()}-{host}")
                names.append(name)
            # The first interface leads nowhere, as a container bridge might.
            ip("-n", names[0], "link", "add", "decoy", "type", "veth", "peer", "name", "decoy-end")
            ip("link", "add", "wire", "netns", names[0], "type", "veth", "peer", "name", "wire", "netns", names[1])
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"needs `ip netns` and veth, as root: {getattr(error, 'stderr', error)}")
        ip("-n", names[0], "address", "add", "198.51.100.1/24", "dev", "decoy")
        ip("-n", names[0], "link", "set", "decoy", "up")
        for host, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{host + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            ip("netns", "delete", name)


def join(world, hosts, timeout=120.0, **variables):
    with open(f"/var/run/netns/{hosts[world.rank // 2]}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
    os.environ.update(RANK=str(world.rank), WORLD_SIZE="4", MASTER_ADDR="192.0.2.1", **variables)
    return cr.init("cpu", timeout)


def succeed(function, *args):
    results, errors = disposable.attempt(CPU, 4, function, *args)
    for error in errors.values():
        raise error
    return [results[rank] for rank in range(4)]


def use_everything(world, hosts, folder, prompts):
    with join(world, hosts) as group:
        assert [group.transport(peer) == "NET" for peer in range(4)] == [p // 2 != group.rank // 2 for p in range(4)]
        calls = CheckedCalls(group, 1 << 20)
        for kind in list(calls.kinds) * 4:
            calls.make(kind)
        assert not any(calls.wrong().values())
        for layout in LAYOUTS:
            Case(build(group, layout)).round_trip(hosts=[[0, 1], [2, 3]])
        modes = [{"parallel": mode, "dtype": "float32"} for mode in ("tensor", "data")]
        across = [generate(group, folder, mode, prompts, {"max_new_tokens": 6, "ignore_eos": True}) for mode in modes]
    assert across == [generate(world, folder, modes[0], prompts, {"max_new_tokens": 6, "ignore_eos": True})] * 2


def test_collectives_dispatch_and_generation_are_right(hosts):
    succeed(use_everything, hosts, checkpoints.tiny_model("granitemoe").folder, checkpoints.random_prompts(5, 9, 1))


def choose_interfaces(world, hosts):
    """On its own host the master's name may resolve to a loopback address, as with Debian's /etc/hosts."""
    master = "127.0.1.1" if world.rank == 1 else "192.0.2.1"
    with join(world, hosts):
        os.environ["MASTER_ADDR"] = master
    for setting in ("", "WI", "^decoy,lo", "=wire"):
        os.environ["NCCL_SOCKET_IFNAME"] = setting
        with cr.init("cpu") as group:
            assert cr.all_reduce(torch.ones(1), group) == 4 and group.internals.control.interface.name == "wire"
    os.environ["CROSSRANK_SOCKET_IFNAME"] = "decoy,wire"
    with pytest.raises(cr.Error) as caught:
        cr.init("cpu", 1.5)
    return str(caught.value)


def test_the_interface_is_the_way_to_the_other_host_unless_one_is_named(hosts):
    assert "198.51.100.1. CROSSRANK_SOCKET_IFNAME chooses" in succeed(choose_interfaces, hosts)[2]


def cut_the_link(world, hosts, when):
    group, x = join(world, hosts, timeout=4), torch.zeros(1 << 22)
    cr.all_reduce(x, group)
    post = group.internals.network._engine.post

    def cut(*arguments):
        ip("-n", hosts[1], "link", "set", "wire", "down")
        return arguments and post(*arguments)

    world.internals.control.gather(None, "the first call")
    if group.rank == 3 and when == "between calls":
        cut()
    elif group.rank == 3:
        group.internals.network._engine.post = cut
    world.internals.control.gather(None, "the cut")
    start = time.monotonic()
    with pytest.raises(cr.PeerLostError, match="lost its connection") as caught:
        cr.all_reduce(x, group)
    group.close()
    assert time.monotonic() - start < 4
    return caught.value.rank // 2


@pytest.mark.fault
@pytest.mark.parametrize("when", ["between calls", "while data moves"])
def test_every_rank_raises_within_the_timeout_when_the_link_goes_down(hosts, when):
    assert succeed(cut_the_link, hosts, when) == [1, 1, 0, 0]


def regroup_across_a_cut(world, hosts, dead):
    group = join(world, hosts, timeout=3)
    world.internals.control.gather(None, "the set-up")
    if group.rank == 3:
        ip("-n", hosts[1], "link", "set", "wire", "down")
    world.internals.control.gather(None, "the cut")
    world.close()
    if group.rank in dead:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(cr.Error):
        cr.all_reduce(torch.ones(1), group)
    with group.regroup() as group:
        return group.previous_ranks, cr.all_reduce(torch.ones(1), group).item()


@pytest.mark.fault
@pytest.mark.parametrize("dead", [(), (3,)], ids=["all run", "one has died"])
def test_only_one_side_of_a_split_goes_on(hosts, dead):
    outcomes = disposable.outlast(CPU, 4, regroup_across_a_cut, hosts, dead)
    assert outcomes[:2] == [([0, 1], 2)] * 2
    assert isinstance(outcomes[2], cr.RegroupError) and "can't go on without ranks 0" in str(outcomes[2])


@pytest.mark.slow
def test_generate_under_torchrun(hosts):
    folder, script = checkpoints.tiny_model("granitemoe").folder, Path(__file__).parents[3] / "scripts/two_hosts.sh"
    words = [
        "generate",
        str(folder),
        *"--prompt-ids 5,17,2 --max-new-tokens 6 --device cpu --dtype float32 --json".split(),
    ]
    across = subprocess.check_output([script, "-m", "crossrank", *words], env={**os.environ, "PYTHON": sys.executable})
    alone = subprocess.check_output([sys.executable, "-m", "crossrank", *words])
    assert json.loads(across)["outputs"] == json.loads(alone)["outputs"]
