"""Moves a dispatch's tokens."""

from typing import Any

import numpy as np

from crossrank.ep.cpu import context as c
from crossrank.ep.routing import NUM_ENTRIES, TERM_PRESENT
from crossrank.kernels.grouped.reference import SCALE_GROUP
from crossrank.numerics.pointers import e4m3s, float32s, floats, int32s, int64s, load, store
from crossrank.runtime.cpu import signals
from crossrank.runtime.cpu.machine import copy
from crossrank.toolchain.cpu import simd
from crossrank.toolchain.cpu.jit import jit
from crossrank.toolchain.cpu.simd import LANES


@jit
def quantize_row(x: Any, hidden: int, round_scales: bool, codes_ptr: int, scales_ptr: int) -> None:
    for group in range((hidden + SCALE_GROUP - 1) // SCALE_GROUP):
        start, end = group * SCALE_GROUP, min(hidden, (group + 1) * SCALE_GROUP)
        largest, total = simd.splat(1e-4), simd.splat(0.0)
        for i in range(start, end, LANES):
            values = load(x, i, end)
            magnitudes = simd.maximum(values, 0.0 - values)
            largest, total = simd.maximum(largest, magnitudes), total + magnitudes
        scale, scales = simd.largest(largest) / np.float32(448), float32s(scales_ptr)
        scales[group] = scale
        if round_scales:
            int32s(scales_ptr)[group] = (int32s(scales_ptr)[group] + 0x7FFFFF) & 0x7F800000
        if np.isnan(simd.total(total)):  # `maximum` drops NaN
            scales[group] = np.nan
        scale = scales[group]
        for i in range(start, end, LANES):
            store(e4m3s(codes_ptr), i, end, load(x, i, end) / scale)


@jit
def _copy_row(lane: Any, dst: int, dst_scales: int, dst_row: int, src: int, src_scales: int, src_row: int) -> None:
    """With `src_scales` the rows are FP8."""
    row_bytes, scale_bytes = lane[c.HIDDEN] if src_scales else lane[c.ROW_BYTES], 4 * lane[c.NUM_SCALES]
    copy(dst + dst_row * row_bytes, src + src_row * row_bytes, row_bytes)
    if src_scales:
        copy(dst_scales + dst_row * scale_bytes, src_scales + src_row * scale_bytes, scale_bytes)


@jit
def stage(
    part: int,
    num_parts: int,
    lane_ptr: int,
    x_ptr: int,
    scales_ptr: int,
    num_tokens: int,
    num_slots: int,
    sent_ptr: int,
) -> None:
    """A token without an expert is left out: most of a relay's batch may be padding."""
    lane = int64s(lane_ptr)
    half = c.half(lane, lane[c.RANK])
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        for slot in range(token * num_slots, (token + 1) * num_slots):
            if int32s(sent_ptr)[slot]:
                _copy_row(lane, half + lane[c.ROWS], half + lane[c.SCALES], token, x_ptr, scales_ptr, token)
                break


@jit
def stage_as_fp8(part: int, num_parts: int, lane_ptr: int, x_ptr: int, num_tokens: int, round_scales: bool) -> None:
    lane = int64s(lane_ptr)
    half, hidden = c.half(lane, lane[c.RANK]), lane[c.HIDDEN]
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        codes, scales = half + lane[c.ROWS] + token * hidden, half + lane[c.SCALES] + token * 4 * lane[c.NUM_SCALES]
        quantize_row(floats(x_ptr) + token * hidden, hidden, round_scales, codes, scales)


@jit
def deliver(
    part: int, num_parts: int, lane_ptr: int,
    x_ptr: int, scales_ptr: int, num_tokens: int, sent_ptr: int, num_slots: int,
) -> None:  # fmt: skip
    """Write each token straight into its receivers' views. Without x, the tokens are those staged as FP8."""
    lane = int64s(lane_ptr)
    half, num_terms = c.half(lane, lane[c.RANK]), c.num_terms(lane, num_slots)
    places = int64s(c.next_half(lane, lane[c.RANK]) + lane[c.PLACES])
    src, src_scales = (x_ptr, scales_ptr) if x_ptr else (half + lane[c.ROWS], half + lane[c.SCALES])
    for token in range(num_tokens * part // num_parts, num_tokens * (part + 1) // num_parts):
        for term in range(num_terms):
            if int32s(sent_ptr)[token * num_slots + term] & TERM_PRESENT:
                place = places[token * num_terms + term]
                window = signals.window(lane[c.LINK], place & 63)
                _copy_row(lane, window + lane[c.VIEW], window + lane[c.VIEW_SCALES], place >> 6, src, src_scales, token)


@jit
def fetch(
    part: int, num_parts: int, lane_ptr: int, header_ptr: int, origins_ptr: int, spots_ptr: int, num_slots: int,
    tokens_ptr: int, scales_ptr: int,
) -> None:  # fmt: skip
    """Copy each entry from its source's half to its rows. Only the first copy misses the cache."""
    lane, num_entries = int64s(lane_ptr), int32s(header_ptr)[NUM_ENTRIES]
    for entry in range(num_entries * part // num_parts, num_entries * (part + 1) // num_parts):
        origin = int32s(origins_ptr)[entry]
        token, half = origin >> 6, c.half(lane, origin & 63)
        src_scales = half + lane[c.SCALES] if scales_ptr else 0
        for slot in range(num_slots if lane[c.BY_EXPERT] else 1):
            row = int32s(spots_ptr)[entry * num_slots + slot] if lane[c.BY_EXPERT] else entry
            if row >= 0:
                _copy_row(lane, tokens_ptr, scales_ptr, row, half + lane[c.ROWS], src_scales, token)
