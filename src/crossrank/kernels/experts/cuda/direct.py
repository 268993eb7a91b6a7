"""Few tokens in two launches: each slot's gate and up rows with the activation; then the down rows with the sum."""

import triton
import triton.language as tl
from torch import Tensor

from crossrank.kernels.cuda import await_inputs, launch_options, silu
from crossrank.kernels.dense.cuda import vector_products
from crossrank.numerics.cuda import narrow, widen
from crossrank.toolchain.cuda.jit import device_function
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2


def direct_experts(
    x: Tensor, w13: Tensor, w2: Tensor, ids: Tensor, weights: Tensor, first_expert: int, out: Tensor
) -> None:
    (num_tokens, top_k), (num_experts, hidden, width) = ids.shape, w2.shape
    inner = x.new_empty(num_tokens * top_k, width)
    shape = {"E": num_experts, "H": hidden, "WIDTH": width, "TOP_K": top_k, **launch_options(x)}
    rows, block = _tile(hidden, 4096)
    # Left to itself, the assembler saves registers by issuing a program's loads in four rounds. Scalar loads need more.
    registers = None if hidden % 16 else 32 * x.itemsize
    _gate_and_up[(cdiv(width, rows) * len(inner),)](
        x, w13, ids, inner, x.stride(0), *w13.stride()[:2], ids.stride(0), first_expert,
        ROWS=rows, BLOCK=block, maxnreg=registers, **shape,
    )  # fmt: skip
    rows, block = _tile(width, 2048)
    num_early = min(top_k, 24 // x.itemsize) if width <= block else 0  # as many slots' rows as 96 registers hold
    _down_and_sum[(cdiv(hidden, rows) * num_tokens,)](
        inner, w2, ids, weights, out, *w2.stride()[:2], ids.stride(0), weights.stride(0), out.stride(0), first_expert,
        ROWS=rows, BLOCK=block, EARLY=num_early, **shape,
    )  # fmt: skip


def _tile(depth: int, size: int) -> tuple[int, int]:
    block = min(next_power_of_2(depth), size)
    return size // block, block


@device_function
def _load_expert(id_ptr, first_expert, E: tl.constexpr):
    expert = tl.load(id_ptr).to(tl.int64) - first_expert
    return expert, (expert >= 0) & (expert < E)


@triton.jit(do_not_specialize=["first_expert"])
def _gate_and_up(
    x_ptr, w13_ptr, ids_ptr, inner_ptr, x_stride, expert_stride, row_stride, ids_stride, first_expert,
    E: tl.constexpr, H: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    NUM_BLOCKS: tl.constexpr = (WIDTH + ROWS - 1) // ROWS
    slot, first = (tl.program_id(0) // NUM_BLOCKS).to(tl.int64), tl.program_id(0) % NUM_BLOCKS * ROWS
    # The next kernel reads ids and weights before its own wait, so it may start only once they are known to be there.
    await_inputs(HOLD_NEXT=True)
    expert, used = _load_expert(ids_ptr + slot // TOP_K * ids_stride + slot % TOP_K, first_expert, E)
    pair = tl.arange(0, 2 * ROWS)  # each gate row, then its up row
    row_ptrs = w13_ptr + expert * expert_stride + (first + pair // 2 + pair % 2 * WIDTH).to(tl.int64) * row_stride
    x_ptrs, live = x_ptr + slot // TOP_K * x_stride + tl.arange(0, 1), used & (first + pair // 2 < WIDTH)
    products = vector_products(x_ptrs, tl.full((1,), True, tl.int1), row_ptrs, live, H, BLOCK)
    gate, up = tl.split(tl.reshape(products, (ROWS, 2)))
    inner = narrow(tl.where(used, silu(gate) * up, 0.0), inner_ptr.dtype.element_ty)
    n = first + tl.arange(0, ROWS)
    tl.store(inner_ptr + slot * WIDTH + n, inner, n < WIDTH)


@triton.jit(do_not_specialize=["first_expert"])
def _down_and_sum(
    inner_ptr, w2_ptr, ids_ptr, weights_ptr, out_ptr,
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
        expert, used = _load_expert(ids_ptr + token * ids_stride + slot, first_expert, E)
        weight = tl.load(weights_ptr + token * weights_stride + slot)
        slots += ((w2_ptr + expert * expert_stride, used, tl.where(used, weight, 0.0)),)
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
    tl.store(out_ptr + token * out_stride + n, narrow(tl.sum(total, 1), out_ptr.dtype.element_ty), n < H)


@device_function
def _load_rows(slot, offsets, mask):
    expert_ptr, used, _ = slot
    return tl.load(expert_ptr + offsets, mask & used, 0.0, eviction_policy="evict_first")
