"""Few tokens in two launches: each slot's gate and up rows with the activation; then the down rows with the sum."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, gated, launch_options
from crossrank.kernels.dense.cuda import vector_products
from crossrank.kernels.weight.cuda import vectors
from crossrank.kernels.weight.cuda.vectors import Choices, load_expert
from crossrank.kernels.weight.storage import Storage
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import Strided, device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def direct_experts(
    x: Tensor, w13: Tensor | Storage, w2: Tensor | Storage, ids: Tensor, weights: Tensor, first_expert: int,
    b13: Tensor | None, b2: Tensor | None, gating: Sequence[float], out: Tensor,
) -> None:  # fmt: skip
    inner, choices = x.new_empty(ids.numel(), w2.shape[2]), Choices(ids, weights, first_expert)
    if isinstance(w13, Storage):
        vectors.gate_and_up(x, w13, b13, choices, gating, inner)
    else:
        _launch_gate_and_up(x, w13, b13, choices, gating, inner)
    if isinstance(w2, Storage):
        vectors.down_and_sum(inner, w2, b2, choices, out)
    else:
        _launch_down_and_sum(inner, w2, b2, choices, out)


def _launch_gate_and_up(
    x: Tensor, w13: Tensor, bias: Tensor | None, choices: Choices, gating: Sequence[float], inner: Tensor
) -> None:
    (ids, _, first_expert), hidden, width = choices, x.shape[1], inner.shape[1]
    rows, block = _tile(hidden, 4096)
    # Left to itself, the assembler saves registers by issuing a program's loads in four rounds. Scalar loads need more.
    registers = None if hidden % 16 else 32 * x.itemsize
    _gate_and_up[(cdiv(width, rows) * len(inner),)](
        x, w13, Strided.of(bias), ids, inner, x.stride(0), *w13.stride()[:2], ids.stride(0), first_expert,
        E=len(w13), H=hidden, WIDTH=width, TOP_K=ids.shape[1], GATING=tuple(gating), ROWS=rows, BLOCK=block,
        maxnreg=registers, **launch_options(x),
    )  # fmt: skip


def _launch_down_and_sum(inner: Tensor, w2: Tensor, bias: Tensor | None, choices: Choices, out: Tensor) -> None:
    (ids, weights, first_expert), (num_experts, hidden, width) = choices, w2.shape
    rows, block = _tile(width, 2048)
    # More than 32 registers of early rows take the multiprocessors' room from the kernel that is still running.
    num_early = min(ids.shape[1], 8 // out.itemsize) if width <= block else 0
    _down_and_sum[(cdiv(hidden, rows) * len(out),)](
        inner, w2, Strided.of(bias), ids, weights, out, *w2.stride()[:2], ids.stride(0), weights.stride(0),
        out.stride(0), first_expert, E=num_experts, H=hidden, WIDTH=width, TOP_K=ids.shape[1],
        ROWS=rows, BLOCK=block, EARLY=num_early, **launch_options(out),
    )  # fmt: skip


def _tile(depth: int, size: int) -> tuple[int, int]:
    block = min(next_power_of_2(max(depth, 1)), size)
    return size // block, block


@triton.jit(do_not_specialize=["first_expert"])
def _gate_and_up(
    x_ptr, w13_ptr, bias, ids_ptr, inner_ptr, x_stride, expert_stride, row_stride, ids_stride, first_expert,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, GATING: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    NUM_BLOCKS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    slot, first = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), tl.program_id(0) % NUM_BLOCKS * ROWS
    # The next kernel reads ids and weights before its own wait, so it may start only once they are known to be there.
    await_inputs(HOLD_NEXT=True)
    expert, used = load_expert(ids_ptr + slot // TOP_K * ids_stride + slot % TOP_K, first_expert, E)
    pair = tl.arange(0, 2 * ROWS)  # each gate row, then its up row
    row = first + pair // 2 + pair % 2 * WIDTH
    row_ptrs = w13_ptr + expert * expert_stride + row.to(tl.int64) * row_stride
    x_ptrs, live = x_ptr + slot // TOP_K * x_stride + tl.arange(0, 1), used & (first + pair // 2 < WIDTH)
    products = vector_products(x_ptrs, tl.full((1,), True, tl.int1), row_ptrs, live, H, BLOCK)
    if bias.ptr is not None:
        products += widen(tl.load(bias.ptr + expert * bias.strides[0] + row, live, 0.0))[None, :]
    gate, up = tl.split(tl.reshape(products, (ROWS, 2)))
    inner = narrow(tl.where(used, gated(gate, up, GATING), 0.0), inner_ptr.dtype.element_ty)
    n = first + tl.arange(0, ROWS)
    tl.store(inner_ptr + slot * WIDTH + n, inner, n < WIDTH)


@triton.jit(do_not_specialize=["first_expert"])
def _down_and_sum(
    inner_ptr, w2_ptr, bias, ids_ptr, weights_ptr, out_ptr,
    expert_stride, row_stride, ids_stride, weights_stride, out_stride, first_expert,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
):  # fmt: skip
    """The first EARLY slots' rows are loaded while the kernel ahead still runs."""
    NUM_BLOCKS: tl.constexpr = (H + ROWS - 1) // ROWS
    token, first = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), (tl.program_id(0) % NUM_BLOCKS).to(tl.int64) * ROWS
    n, k = first + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    slots = ()  # type: tuple
    for slot in tl.static_range(TOP_K):
        expert, used = load_expert(ids_ptr + token * ids_stride + slot, first_expert, E)
        weight = tl.load(weights_ptr + token * weights_stride + slot)
        slots += ((w2_ptr + expert * expert_stride, used, tl.where(used, weight, 0.0), expert),)
    early = ()  # type: tuple
    for slot in tl.static_range(EARLY):
        early += (_load_rows(slots[slot], n[:, None] * row_stride + k, (n[:, None] < H) & (k < WIDTH)),)
    # Loaded once for each row, the input arrives in the weights' layout instead of passing through shared memory.
    inner_ptrs = inner_ptr + token * TOP_K * WIDTH + tl.broadcast_to(k, (ROWS, BLOCK))
    await_inputs()
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for start in range(0, WIDTH, BLOCK):
        mask = (n[:, None] < H) & (start + k < WIDTH)
        for slot in tl.static_range(TOP_K):
            if slot < EARLY:
                rows = early[slot]
            else:
                rows = _load_rows(slots[slot], n[:, None] * row_stride + start + k, mask)
            total += widen(rows) * (slots[slot][2] * widen(tl.load(inner_ptrs + slot * WIDTH + start, mask, 0.0)))
    result = tl.sum(total, 1)
    if bias.ptr is not None:
        for slot in tl.static_range(TOP_K):
            _, used, weight, expert = slots[slot]
            result += widen(tl.load(bias.ptr + expert * bias.strides[0] + n, used & (n < H), 0.0)) * weight
    tl.store(out_ptr + token * out_stride + n, narrow(result, out_ptr.dtype.element_ty), n < H)


@device_function
def _load_rows(slot, offsets, mask):
    expert_ptr, used, _, _ = slot
    return tl.load(expert_ptr + offsets, mask & used, 0.0, eviction_policy="evict_first")
