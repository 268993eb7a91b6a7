"""A group from a unique id, which holds a random job name and, where an interface is named, the address of a store."""

import datetime
import secrets
import socket

import torch.distributed as dist

from crossrank.compat.nccl_ep._types import ncclUniqueId
from crossrank.runtime.connect import addresses, rendezvous
from crossrank.runtime.group import Group, check_settings, form
from crossrank.runtime.memory.bare import current_device

_TIMEOUT = 600.0
_servers: dict[str, dist.Store] = {}  # by job, in the process that made the id


def new_id() -> ncclUniqueId:
    job = text = secrets.token_hex(16)
    if interface := addresses.named():
        family = addresses.family_of(interface.address)
        listener = socket.create_server((interface.address, 0), family=family)
        text = f"{job} {interface.address} {listener.getsockname()[1]}"
        _servers[job] = rendezvous.serve_store_on(listener, _TIMEOUT)
    return ncclUniqueId.from_buffer_copy(text.encode().ljust(128, b"\0"))


def join(size: int, unique_id: ncclUniqueId, rank: int) -> Group:
    """On the current GPU, or without one on the CPU."""
    check_settings(size, _TIMEOUT)
    if not 0 <= rank < size:
        raise ValueError(f"rank must be from 0 to {size - 1}, not {rank}")
    words = bytes(unique_id).rstrip(b"\0").decode(errors="replace").split()
    if len(words) not in (1, 3):
        raise ValueError("this unique id didn't come from ncclGetUniqueId")
    if len(words) == 1:
        meeting = rendezvous.on_this_host(words[0], rank, size, _TIMEOUT)
    else:
        store = dist.TCPStore(words[1], int(words[2]), timeout=datetime.timedelta(seconds=_TIMEOUT))
        meeting = rendezvous.through_store(dist.PrefixStore(words[0], store), rank, size, _TIMEOUT)
    with meeting as meet:
        return form(rank, size, current_device(), _TIMEOUT, meet)
