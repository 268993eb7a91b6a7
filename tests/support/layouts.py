"""Ways to spread four local ranks over hosts and transports."""

import pytest

from support.backends import CPU, TRITON
from support.ranks import fresh_group

NO_P2P = {"CROSSRANK_P2P_DISABLE": "1"}
NO_MEMORY = {**NO_P2P, "CROSSRANK_SHM_DISABLE": "1"}

# A letter for each rank's host, and each rank's settings.
LAYOUTS = {
    "p2p": ("aaaa", [{}] * 4),
    "shm": ("aaaa", [NO_P2P] * 4),
    "net": ("aaaa", [NO_MEMORY] * 4),
    "one-rank-on-net": ("aaaa", [{}, NO_MEMORY, {}, {}]),
    "two-hosts": ("aabb", [{}] * 4),
    "uneven-hosts": ("abbb", [{}] * 4),
    "three-hosts-interleaved": ("abac", [NO_P2P] * 4),
    "two-hosts-net-within": ("aabb", [NO_MEMORY, NO_MEMORY, {}, {}]),
}
WITH_NETWORK = list(LAYOUTS)[2:]


def on_backends(numba, gpu=(), interpreter=(), names="layout", slow_in_interpreter=False):
    """Parametrises a test with cases for each backend: the network is mostly host code, and the interpreter slow."""
    cases = [(CPU, case) for case in numba] + [(TRITON, case) for case in (interpreter if TRITON.interpreted else gpu)]
    rows = [(backend, *case) if isinstance(case, tuple) else (backend, case) for backend, case in cases]
    ids = ["-".join([backend.name, *map(str, case)]) for backend, *case in rows]
    rows = [pytest.param(*row, marks=[pytest.mark.slow] * (slow_in_interpreter and row[0].interpreted)) for row in rows]
    return pytest.mark.parametrize(f"backend,{names}", rows, ids=ids, indirect=["backend"])


def laid_out(group, layout, *, timeout=None, env=None):
    """In a rank: a new group with one of the layouts."""
    hosts, settings = LAYOUTS[layout]
    variables = {"CROSSRANK_HOSTID": hosts[group.rank], **settings[group.rank], **(env or {})}
    return fresh_group(group, timeout=timeout, env=variables)


def hosts_of(layout):
    letters = LAYOUTS[layout][0]
    return [[rank for rank, letter in enumerate(letters) if letter == host] for host in dict.fromkeys(letters)]


def count_sent_bytes(group):
    """In a rank: a list that gets the bytes of each piece that it sends over Gloo from now on."""
    engine, sent = group.internals.network._engine, []
    post = engine.post
    engine.post = lambda transfer: (sent.extend(tensor.nbytes for _, tensor, _ in transfer.sends), post(transfer))[1]
    return sent
