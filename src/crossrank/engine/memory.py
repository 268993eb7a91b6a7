"""Fits the weights and the caches into the memory that is free."""

from typing import NamedTuple

import torch

from crossrank.engine.cache.window import pages_in_sight
from crossrank.engine.exchange import gather
from crossrank.engine.setup import Limits
from crossrank.models.batch import Capacity
from crossrank.models.layers.decoder import Decoder
from crossrank.runtime.group import Group
from crossrank.runtime.memory.heap import NoRoomError
from crossrank.runtime.resources import limits as process_limits

_CALL = "LLM()"
PAGE_SIZE = 64
GPU_SEATS = 256  # a step of a large MoE model reads every expert, whether for 64 sequences or for these
_CPU_SEATS = 32
_MOST_SNAPSHOTS = 128
_TOKENS_A_SEQUENCE = {"cpu": 2048, "cuda": 10240}  # what the cache allows for, unless one whole context is more
_GPU_STEP_BYTES = 16 << 30  # the most that is left for the steps' own tensors, with every graph's logits


class Room(NamedTuple):
    nbytes: int
    cause: str = ""  # for the end of an error: the limit that leaves no more


def find_room(group: Group) -> Room:
    """Collective, before anything is loaded: the least that any rank has to itself."""
    topology = group.internals.topology
    if group.device.type == "cuda":
        torch.cuda.empty_cache()
        num_sharing = sum(card.gpu == topology.cards[group.rank].gpu for card in topology.cards)
        room = Room(torch.cuda.mem_get_info(group.device)[0] // num_sharing)
    else:
        room = _host_room(group)
    addresses = Room(process_limits.free_addresses(), process_limits.address_note())  # a GPU's memory takes them too
    return min(Room(*theirs) for theirs in gather(group, min(room, addresses), _CALL))


def check_fits(what: str, num_bytes: int, free: Room) -> None:
    if num_bytes > free.nbytes:
        raise NoRoomError(
            f"each rank needs {num_bytes / 1e9:.2f} GB for {what}, and has {free.nbytes / 1e9:.2f} GB free{free.cause}"
        )


def choose_capacity(model: Decoder, context: int, limits: Limits, room: Room, device: torch.device) -> Capacity:
    """Unless `limits` say otherwise, the caches leave up to a third of the `room` for the steps' own tensors."""
    on_gpu, free = device.type == "cuda", room.nbytes
    page_bytes = PAGE_SIZE * sum(spec.token_bytes for spec in model.cache_specs if not spec.window)
    window_page_bytes = PAGE_SIZE * sum(spec.token_bytes for spec in model.cache_specs if spec.window)
    window = max(spec.window or 0 for spec in model.cache_specs)
    seat_bytes = sum(spec.sequence_bytes for spec in model.cache_specs)
    num_seats = limits.max_batch or max(1, min(GPU_SEATS if on_gpu else _CPU_SEATS, free // 3 // max(seat_bytes, 1)))
    num_snapshots = 0
    if limits.prefix_cache and seat_bytes:
        num_snapshots = max(2, min(max(16, 2 * num_seats), _MOST_SNAPSHOTS, free // 6 // seat_bytes))
    context_pages, prefill_chunk = -(-context // PAGE_SIZE), limits.prefill_chunk or (8192 if on_gpu else 1024)
    in_sight = most_window_pages = 0
    if window:
        # Each sequence's window and the step's chunks, and as much again for the windows of prefixes.
        in_sight = pages_in_sight(window, PAGE_SIZE)
        most_window_pages = (num_seats * (in_sight + 1) + -(-prefill_chunk // PAGE_SIZE)) * (1 + limits.prefix_cache)
    if limits.cache_tokens:
        num_pages = -(-limits.cache_tokens // PAGE_SIZE)
        num_window_pages = min(num_pages, most_window_pages)
    else:
        wanted = max(context_pages, num_seats * min(context_pages, _TOKENS_A_SEQUENCE[device.type] // PAGE_SIZE))
        spare = max(free * 2 // 3, free - _GPU_STEP_BYTES if on_gpu else 0) - (num_seats + num_snapshots) * seat_bytes
        num_pages = max(1, min(wanted, spare // max(page_bytes + window_page_bytes, 1)))
        num_window_pages = min(num_pages, most_window_pages)
        if num_window_pages >= in_sight:  # they serve any length, so the other layers get all the rest
            num_pages = max(
                num_pages, min(wanted, (spare - num_window_pages * window_page_bytes) // max(page_bytes, 1))
            )
    num_seats = min(num_seats, num_pages)  # each sequence takes a page
    cache_bytes = (
        (num_seats + num_snapshots) * seat_bytes + num_pages * page_bytes + num_window_pages * window_page_bytes
    )
    check_fits(f"a cache of {num_pages * PAGE_SIZE:,} tokens in {num_seats} sequences", cache_bytes, room)
    prefill_chunk, context = min(prefill_chunk, num_pages * PAGE_SIZE), min(context, num_pages * PAGE_SIZE)
    sizes = num_seats, num_pages, PAGE_SIZE, prefill_chunk, context
    return Capacity(*sizes, limits.prefix_cache, num_snapshots, window, num_window_pages)


def _host_room(group: Group) -> Room:
    """The host's ranks share its memory, and those in a cgroup share what is left of its limit."""
    host = next(host for host in group.internals.topology.hosts if group.rank in host)
    mine = process_limits.memory_limits(throttling=True)
    cgroups = gather(group, list(mine), _CALL)
    rooms = [Room(process_limits.available_memory() // len(host))]
    for key, (file, limit, free) in mine.items():
        rooms.append(Room(free // sum(key in cgroups[rank] for rank in host), f"; {file} allows {limit / 1e9:.2f} GB"))
    return min(rooms)
