"""A token or two times a quantised weight, with multiply-adds. Activations are never rounded here."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, gated, launch_options, prefetch_rows
from crossrank.kernels.weight.cuda import tiles
from crossrank.kernels.weight.cuda.decoders import code_ptrs, columns_of, load_scales, numbers, scale_of, unpack
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv


class Choices(NamedTuple):
    """Each token's experts [T, k], and their weights."""

    ids: Tensor
    shares: Tensor
    first_expert: int


def linear(x: Tensor, weight: Storage, bias: Tensor | None, out: Tensor) -> None:
    pointers, form = unpack(weight)
    rows, size, num_warps, each = tiles.for_vectors(form.row_bytes, form.planes, False)
    _linear[(cdiv(form.height, rows), len(x))](
        x, pointers, bias, out, x.stride(0), out.stride(0), tiles.PREFETCHED_BYTES // max(rows * form.row_bytes, 1),
        form, rows, size, each, num_warps=num_warps, **launch_options(x),
    )  # fmt: skip


def gate_and_up(
    x: Tensor, weight: Storage, bias: Tensor | None, choices: Choices, gating: Sequence[float], inner: Tensor
) -> None:
    """A row of `inner` for each slot."""
    (pointers, form), ids = unpack(weight), choices.ids
    rows, size, num_warps, each = tiles.for_vectors(form.row_bytes, form.planes, False)
    _gate_and_up[(cdiv(form.height, rows) * len(inner),)](
        x, pointers, Strided.of(bias), ids, inner, x.stride(0), ids.stride(0), choices.first_expert,
        form, weight.shape[0], ids.shape[1], tuple(gating), rows // 2, size, each,
        num_warps=num_warps, **launch_options(x),
    )  # fmt: skip


def down_and_sum(inner: Tensor, weight: Storage, bias: Tensor | None, choices: Choices, out: Tensor) -> None:
    """This must follow a kernel that holds it back until the choices are there, as `gate_and_up` does."""
    (pointers, form), (ids, shares, first_expert) = unpack(weight), choices
    rows, size, num_warps, each = tiles.for_vectors(form.row_bytes, form.planes, True)
    num_early = min(ids.shape[1], 12) if form.row_bytes <= size else 0
    _down_and_sum[(cdiv(form.height, rows) * len(out),)](
        inner, pointers, Strided.of(bias), ids, shares, out, ids.stride(0), shares.stride(0), out.stride(0),
        first_expert, form, weight.shape[0], ids.shape[1], num_early, rows, size, each,
        num_warps=num_warps, **launch_options(out),
    )  # fmt: skip


@device_function
def _load(weight, expert, n, live, start, F: tl.constexpr, BYTES: tl.constexpr):
    byte, unit = start + tl.arange(0, BYTES)[None, :], start + 16 * tl.arange(0, BYTES // 16)[None, :]
    mask = live[:, None] & ((byte < F.row_bytes) | (F.row_bytes % BYTES == 0))
    codes = tl.load(code_ptrs(weight, expert, n, F)[:, None] + byte, mask, 0.0, eviction_policy="evict_first")
    scales, zeros = load_scales(weight, expert, n[:, None], unit, live[:, None], F)
    return codes, scales, zeros


@device_function
def _unit_sums(tile, x_ptr, start, F: tl.constexpr, EACH_ROW: tl.constexpr):
    """[rows, units]"""
    codes, scales, zeros = tile
    ROWS: tl.constexpr = codes.shape[0]
    BYTES: tl.constexpr = codes.shape[1]
    X_ROWS: tl.constexpr = ROWS if EACH_ROW else 1
    units = tl.reshape(codes, (ROWS, BYTES // 16, 16))
    sums = tl.full((ROWS, BYTES // 16), 0.0, tl.float32)
    for plane in tl.static_range(F.planes + tl.constexpr(0)):
        k = tl.broadcast_to(columns_of(start + tl.arange(0, BYTES)[None, :], plane, F), (X_ROWS, BYTES))
        x = widen(tl.load(x_ptr + k, (k < F.depth) | (tl.constexpr(F.depth) % (BYTES * F.planes) == 0), 0.0))
        sums += tl.sum(numbers(units, zeros[:, :, None], plane, F) * tl.reshape(x, (X_ROWS, BYTES // 16, 16)), 2)
    return sums * scale_of(scales)


@device_function
def _row_sums(x_ptr, weight, expert, n, live, F: tl.constexpr, BYTES: tl.constexpr, EACH_ROW: tl.constexpr):
    total = tl.full((n.shape[0], BYTES // 16), 0.0, tl.float32)
    for start in tl.range(0, F.row_bytes, BYTES, loop_unroll_factor=4):
        total += _unit_sums(_load(weight, expert, n, live, start, F, BYTES), x_ptr, start, F, EACH_ROW)
    return total


@device_function
def load_expert(id_ptr, first_expert, E: tl.constexpr):
    expert = tl.load(id_ptr).to(tl.int64) - first_expert
    return expert, (expert >= 0) & (expert < E)


@triton.jit(do_not_specialize=["num_prefetching"])
def _linear(
    x_ptr, weight, bias_ptr, out_ptr, x_stride, out_stride, num_prefetching,
    F: tl.constexpr, ROWS: tl.constexpr, BYTES: tl.constexpr, EACH_ROW: tl.constexpr,
):  # fmt: skip
    first, token, expert = tl.program_id(0) * ROWS, tl.program_id(1).to(tl.int64), tl.full((), 0, tl.int32)
    n = first + tl.arange(0, ROWS)
    live = (n < F.height) | (F.height % ROWS == 0)
    if tl.program_id(0) < num_prefetching:
        prefetch_rows(code_ptrs(weight, expert, first, F), F.row_bytes, tl.minimum(F.height - first, ROWS), F.row_bytes)
    await_inputs()
    total = tl.sum(_row_sums(x_ptr + token * x_stride, weight, expert, n, live, F, BYTES, EACH_ROW), 1)
    if bias_ptr is not None:
        total += widen(tl.load(bias_ptr + n, live))
    tl.store(out_ptr + token * out_stride + n, narrow(total, out_ptr.dtype.element_ty), live)


@triton.jit(do_not_specialize=["first_expert"])
def _gate_and_up(
    x_ptr, weight, bias, ids_ptr, inner_ptr, x_stride, ids_stride, first_expert,
    F: tl.constexpr, E: tl.constexpr, TOP_K: tl.constexpr, GATING: tl.constexpr,
    ROWS: tl.constexpr, BYTES: tl.constexpr, EACH_ROW: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = F.height // 2
    NUM_BLOCKS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    slot, first = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), tl.program_id(0) % NUM_BLOCKS * ROWS
    await_inputs(HOLD_NEXT=True)
    expert, used = load_expert(ids_ptr + slot // TOP_K * ids_stride + slot % TOP_K, first_expert, E)
    pair = tl.arange(0, 2 * ROWS)  # each gate row, then its up row
    n, live = first + pair // 2 + pair % 2 * WIDTH, used & (first + pair // 2 < WIDTH)
    total = tl.sum(_row_sums(x_ptr + slot // TOP_K * x_stride, weight, expert, n, live, F, BYTES, EACH_ROW), 1)
    if bias.ptr is not None:
        total += widen(tl.load(bias.ptr + expert * bias.strides[0] + n, live, 0.0))
    gate, up = tl.split(tl.reshape(total, (ROWS, 2)))
    inner = narrow(tl.where(used, gated(gate, up, GATING), 0.0), inner_ptr.dtype.element_ty)
    column = first + tl.arange(0, ROWS)
    tl.store(inner_ptr + slot * WIDTH + column, inner, column < WIDTH)


@triton.jit(do_not_specialize=["first_expert"])
def _down_and_sum(
    inner_ptr, weight, bias, ids_ptr, shares_ptr, out_ptr, ids_stride, shares_stride, out_stride, first_expert,
    F: tl.constexpr, E: tl.constexpr, TOP_K: tl.constexpr, EARLY: tl.constexpr,
    ROWS: tl.constexpr, BYTES: tl.constexpr, EACH_ROW: tl.constexpr,
):  # fmt: skip
    """The first EARLY slots' rows are loaded while the kernel ahead still runs."""
    NUM_BLOCKS: tl.constexpr = (F.height + ROWS - 1) // ROWS
    token, n = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), tl.program_id(0) % NUM_BLOCKS * ROWS + tl.arange(0, ROWS)
    slots = ()  # type: tuple
    for slot in tl.static_range(TOP_K):
        expert, used = load_expert(ids_ptr + token * ids_stride + slot, first_expert, E)
        share = tl.where(used, tl.load(shares_ptr + token * shares_stride + slot), 0.0)
        slots += ((expert, used & (n < F.height), share),)
    early = ()  # type: tuple
    for slot in tl.static_range(EARLY):
        early += (_load(weight, slots[slot][0], n, slots[slot][1], 0, F, BYTES),)
    await_inputs()
    total = tl.full((ROWS, BYTES // 16), 0.0, tl.float32)
    for slot in tl.static_range(TOP_K):
        x_ptr = inner_ptr + (token * TOP_K + slot) * F.depth
        if slot < EARLY:
            sums = _unit_sums(early[slot], x_ptr, 0, F, EACH_ROW)
        else:
            sums = _row_sums(x_ptr, weight, slots[slot][0], n, slots[slot][1], F, BYTES, EACH_ROW)
        total += sums * slots[slot][2]
    result = tl.sum(total, 1)
    if bias.ptr is not None:
        for slot in tl.static_range(TOP_K):
            result += (
                widen(tl.load(bias.ptr + slots[slot][0] * bias.strides[0] + n, slots[slot][1], 0.0)) * slots[slot][2]
            )
    tl.store(out_ptr + token * out_stride + n, narrow(result, out_ptr.dtype.element_ty), n < F.height)
