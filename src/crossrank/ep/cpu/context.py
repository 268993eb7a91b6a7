"""The words that a lane's kernels start from, and the steps that dispatch and combine share."""

import ctypes
from typing import Any

from crossrank.ep.buffers import Lane
from crossrank.ep.routing import EXTENT, SERIAL
from crossrank.ep.settings import Settings
from crossrank.numerics.pointers import int32s, int64s
from crossrank.runtime.cpu import signals
from crossrank.toolchain.cpu.jit import jit

TURNS, VIEW, VIEW_SCALES, HALVES, HALF_BYTES, COUNTS, HEADS, EXPERTS = range(8)
POSITIONS, SLOT_VALUES, SCALES, PLACES, ROWS, MAX_TOKENS, WIDTH = range(8, len(Lane._fields))
LINK, PLACEMENT, NEXT_SERIAL, LOAD, RANK, SIZE, NUM_EXPERTS, NUM_LOCAL = range(15, 23)
HIDDEN, ROW_BYTES, NUM_SCALES, LOW_LATENCY, BY_EXPERT, ALIGNMENT = range(23, 29)
_HALF, _OWNER = range(2)  # a lane's turns

LANE_TAKEN = -1 << 32  # a status, beside the rows that a tensor needs (positive) and ~rank of one that disagrees


def words(lane: Lane, settings: Settings, *pointers: int) -> ctypes.Array:
    """`pointers` are those from LINK to LOAD. An alignment of 0 stands for the padded layout."""
    values = (
        *(*lane, *pointers, settings.rank, settings.size, settings.num_experts, settings.num_local),
        *(settings.hidden, settings.hidden * settings.dtype.itemsize, settings.num_scales),
        *(settings.low_latency, settings.by_expert, 0 if settings.layout == "padded" else settings.alignment),
    )
    return (ctypes.c_int64 * len(values))(*values)


@jit
def _turns(lane: Any) -> Any:
    return int32s(signals.window(lane[LINK], lane[RANK]) + lane[TURNS])


@jit
def owns_lane(lane: Any, header: Any) -> bool:
    signals.check(lane[LINK])
    return _turns(lane)[_OWNER] == header[SERIAL]


@jit
def half(lane: Any, peer: int) -> int:
    """The address of a rank's half for the lane's current exchange."""
    return signals.window(lane[LINK], peer) + lane[HALVES] + _turns(lane)[_HALF] * lane[HALF_BYTES]


@jit
def next_half(lane: Any, peer: int) -> int:
    first = signals.window(lane[LINK], peer) + lane[HALVES]
    return first + lane[HALF_BYTES] - (half(lane, peer) - first)


@jit
def take_turn(lane: Any, serial: int) -> None:
    """Begin an exchange. The check comes first, since a closed group's peers are no longer mapped."""
    signals.check(lane[LINK])
    turns = _turns(lane)
    turns[_HALF], turns[_OWNER] = turns[_HALF] ^ 1, serial
    for peer in range(lane[SIZE]):
        int32s(half(lane, peer))[lane[RANK]] = serial


@jit
def num_terms(lane: Any, num_slots: int) -> int:
    return num_slots if lane[LOW_LATENCY] else min(num_slots, lane[SIZE])


@jit
def post(lane_ptr: int, signature: int) -> None:
    link = int64s(lane_ptr)[LINK]
    signals.post(link, signals.begin(link), signature)


@jit
def meet_about(lane_ptr: int, header_ptr: int, limit: int) -> int:
    """Wait for an exchange about an earlier batch. Returns a status."""
    lane, header = int64s(lane_ptr), int32s(header_ptr)
    if not owns_lane(lane, header):
        return LANE_TAKEN
    signals.settle(lane[LINK])
    for peer in range(lane[SIZE]):
        if int32s(half(lane, lane[RANK]))[peer] != header[SERIAL]:
            return ~peer
    return header[EXTENT] if header[EXTENT] > limit else 0
