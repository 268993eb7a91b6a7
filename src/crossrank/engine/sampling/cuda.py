"""A greedy choice takes each block's maximum first. A sample is one program a row, which passes over it in L2."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from crossrank.engine import sampling
from crossrank.kernels.cuda import await_inputs, launch_options
from crossrank.toolchain.cuda.sizes import cdiv, next_power_of_2

_MASS_OF_BEST = tl.constexpr(sampling.MASS_OF_BEST)
_NUM_DRAWS = tl.constexpr(1 << sampling.DRAW_BITS)
_REDRAW_FACTOR, _REDRAW_TERM = tl.constexpr(sampling.REDRAW_FACTOR), tl.constexpr(sampling.REDRAW_TERM)


def choose_best(logits: Tensor, seats: Tensor, tokens: Tensor) -> None:
    (num_rows, size), options = logits.shape, _tile(logits) | launch_options(logits)
    maxima = logits.new_empty(num_rows, cdiv(size, options["BLOCK"]))
    with torch.cuda.device(logits.get_device()):
        _find_maxima[maxima.shape](logits, logits.stride(0), size, maxima, **options)
        _choose_best[(num_rows,)](logits, logits.stride(0), size, maxima, seats, tokens, **options)


def sample(logits: Tensor, settings: Tensor, draws: Tensor, seats: Tensor, tokens: Tensor) -> None:
    with torch.cuda.device(logits.get_device()):
        _sample[(len(logits),)](
            logits, logits.stride(0), logits.shape[1], settings, draws, seats, tokens,
            enable_fp_fusion=True, **_tile(logits),
        )  # fmt: skip


def _tile(logits: Tensor) -> dict[str, int]:
    block = min(8192, next_power_of_2(logits.shape[1]))
    return {"BLOCK": block, "num_warps": max(1, block // 512)}


@triton.jit
def _find_maxima(logits_ptr, stride, size, maxima_ptr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    await_inputs()
    logits = _load_logits(logits_ptr + row * stride, block * BLOCK, size, BLOCK)
    tl.store(maxima_ptr + row * tl.num_programs(1) + block, tl.max(logits))


@triton.jit
def _choose_best(logits_ptr, stride, size, maxima_ptr, seats_ptr, tokens_ptr, BLOCK: tl.constexpr):
    row, num_blocks = tl.program_id(0).to(tl.int64), (size + BLOCK - 1) // BLOCK
    await_inputs()
    best, block = _find_best(maxima_ptr + row * num_blocks, num_blocks, 64)
    start = tl.maximum(block, 0) * BLOCK
    logits = _load_logits(logits_ptr + row * stride, start, size, BLOCK)
    token = start + tl.min(tl.where(logits == best, tl.arange(0, BLOCK), BLOCK))
    tl.store(tokens_ptr + tl.load(seats_ptr + row), tl.where(block < 0, -1, token))


@triton.jit
def _sample(logits_ptr, stride, size, settings_ptr, draws_ptr, seats_ptr, tokens_ptr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    row_ptr, draw = logits_ptr + row * stride, tl.load(draws_ptr + row).to(tl.int64)
    sharpness, top_p = tl.load(settings_ptr + 2 * row), tl.load(settings_ptr + 2 * row + 1)
    best, token = _find_best(row_ptr, size, BLOCK)
    if (token >= 0) & (sharpness > 0):
        least = 0  # only heavier tokens can still be picked
        total = _total(row_ptr, size, best, sharpness, least, BLOCK)
        enough = total.to(tl.float64) * top_p
        # Each round leaves fewer tokens, and nothing is heavier than the best one.
        while total.to(tl.float64) >= enough:
            target = (total.to(tl.float64) * (draw.to(tl.float64) / _NUM_DRAWS)).to(tl.int64)
            token, least = _token_at(row_ptr, size, best, sharpness, least, target, BLOCK)
            total = tl.zeros_like(total)
            if top_p < 1:
                total = _total(row_ptr, size, best, sharpness, least, BLOCK)
            draw = (draw * _REDRAW_FACTOR + _REDRAW_TERM) % _NUM_DRAWS
    tl.store(tokens_ptr + tl.load(seats_ptr + row), token)


@triton.jit
def _find_best(row_ptr, size, BLOCK: tl.constexpr):
    """The largest logit and its first token, which is -1 if that logit is infinite or any is NaN."""
    lanes = tl.arange(0, BLOCK)
    bests, starts = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in tl.range(0, size, BLOCK, num_stages=3):
        logits = _load_logits(row_ptr, start, size, BLOCK)
        starts = tl.where(logits > bests, start, starts)
        bests = tl.maximum(bests, logits)
    best = tl.max(bests)
    token = tl.min(tl.where(bests == best, starts + lanes, size))
    return best, tl.where(tl.abs(best) < float("inf"), token, -1)


@triton.jit
def _load_logits(row_ptr, start, size, BLOCK: tl.constexpr):
    """NaN reads as infinity."""
    tokens = start + tl.arange(0, BLOCK)
    logits = tl.load(row_ptr + tokens, tokens < size, float("-inf"))
    return tl.where(logits == logits, logits, float("inf"))


@triton.jit
def _masses(row_ptr, start, size, best, sharpness, least, BLOCK: tl.constexpr):
    tokens = start + tl.arange(0, BLOCK)
    logits = tl.load(row_ptr + tokens, tokens < size, float("-inf"))
    masses = (tl.exp((logits - best) * sharpness) * _MASS_OF_BEST).to(tl.int32)
    return tl.where(masses > least, masses, 0).to(tl.int64)


@triton.jit
def _total(row_ptr, size, best, sharpness, least, BLOCK: tl.constexpr):
    totals = tl.zeros([BLOCK], tl.int64)
    for start in tl.range(0, size, BLOCK, num_stages=3):
        totals += _masses(row_ptr, start, size, best, sharpness, least, BLOCK)
    return tl.sum(totals)


@triton.jit
def _token_at(row_ptr, size, best, sharpness, least, target, BLOCK: tl.constexpr):
    """The first token at which the running total passes `target`, and its mass."""
    found, within = 0, target
    for start in tl.range(0, size, BLOCK, num_stages=3):
        found, within = tl.where(target >= 0, start, found), tl.where(target >= 0, target, within)
        target -= tl.sum(_masses(row_ptr, start, size, best, sharpness, least, BLOCK))
    masses = _masses(row_ptr, found, size, best, sharpness, least, BLOCK)
    lane = tl.sum((tl.cumsum(masses) <= within).to(tl.int32))
    return found + lane, tl.sum(tl.where(tl.arange(0, BLOCK) == lane, masses, 0)).to(tl.int32)
